// Implicit GEMM: each operation as matrix products, one for each group and phase:
//
//     out[row, column] = sum over terms of matrix[row, term] * image[term, column]
//
//                  matrix  image  row             column               term
//     Forward      w       x      output channel  sample, position     input channel, tap
//     InputGrad    w       y      input channel   sample, position     output channel, tap
//     KernelGrad   y       x      output channel  input channel, tap   sample, position
//
// A phase is a set of positions with the same weights, so tiled and local kernels and strided
// input gradients multiply no zeros. `image[term, column]` is never built: its address and its
// coordinates are a term's plus a column's, and a block tabulates both in shared memory.
//
// With CHANNELS_FASTEST, for channels-last images, a tap's channels are adjacent terms.
//
// With HAS_COLUMN_LIST, `condition` is a count followed by the only columns to compute.
//
// A block computes ROWS x COLUMNS results, THREAD_ROWS x THREAD_COLUMNS in each thread's
// registers. It stages DEPTH terms in shared memory while the next DEPTH are being loaded.

#include "geometry.cu"

constexpr int ROW_THREADS = ROWS / THREAD_ROWS, COLUMN_THREADS = COLUMNS / THREAD_COLUMNS;
constexpr int THREADS = ROW_THREADS * COLUMN_THREADS;
constexpr int TABLE_TERMS = 256;  // terms tabulated at a time, and summed in one accumulator
constexpr Index OUTSIDE_IMAGE = -Index(NO_OFFSET / 4) - 1;

// A term's or a column's part of an image element's address and coordinates.
struct alignas(16) PartialAddress {
  Offset offset;
  Point point;
#if RANK == 2
  Index padding;  // an address is loaded as 16 bytes, so all of them are set
#endif
};

// `paired_offset` is a term's offset in the matrix or a column's in the result; NO_OFFSET if there
// is none.
struct Entry {
  PartialAddress address;
  Offset paired_offset;
};

// The product that a block works on.
struct Product {
  Point phase;
  Index group;
};

struct Forward {
  static constexpr bool SUMS_POSITIONS = false;
  const Geometry& g;
  const Product product;

  INLINE Index count_rows() const { return g.group_outputs; }
  INLINE Index count_terms(Index max_count) const { return max_count; }
  INLINE Offset get_matrix_row_stride() const { return g.w_output; }
  INLINE Offset get_out_row_stride() const { return g.y_channel; }
  INLINE Index get_image_size(int d) const { return g.axes[d].inputs; }

  INLINE Entry locate_column(Index flat) const {
    const Point output = g.get_position(product.phase, g.pop_point(flat, &Axis::repeats));
    const Offsets planes = g.get_plane_offsets(flat, product.group, 0, 0);
    bool exists = flat < g.batch;
    Point corner;
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      corner.indices[d] = g.axes[d].get_input(output.indices[d], 0);
      exists &= output.indices[d] < g.axes[d].outputs;
    }
    return {{planes.x + g.get_offset(corner, &Axis::x_stride), corner},
            exists ? planes.y + g.get_offset(output, &Axis::y_stride) : NO_OFFSET};
  }

  // The result does not exist if `flat` is past the last term.
  INLINE Entry locate_term(Index flat) const {
    Index channel = CHANNELS_FASTEST ? pop_digit(flat, g.group_inputs) : 0;
    const Point tap = g.pop_point(flat, &Axis::taps);
    if (!CHANNELS_FASTEST) channel = pop_digit(flat, g.group_inputs);
    Point shift;
#pragma unroll
    for (int d = 0; d < RANK; ++d) shift.indices[d] = tap.indices[d] * g.axes[d].dilation;
    return {{channel * g.x_channel + g.get_offset(shift, &Axis::x_stride), shift},
            flat ? NO_OFFSET
                 : g.get_plane_offsets(0, product.group, channel, 0).w +
                       g.get_weight_offset(tap, product.phase)};
  }
};

// The forward product with columns and terms exchanged.
struct KernelGrad {
  static constexpr bool SUMS_POSITIONS = true;
  const Geometry& g;
  const Product product;

  INLINE Index count_rows() const { return g.group_outputs; }
  INLINE Index count_terms(Index max_count) const { return max_count; }
  INLINE Offset get_matrix_row_stride() const { return g.y_channel; }
  INLINE Offset get_out_row_stride() const { return g.w_output; }
  INLINE Index get_image_size(int d) const { return g.axes[d].inputs; }

  INLINE Entry locate_column(Index flat) const { return Forward{g, product}.locate_term(flat); }

  INLINE Entry locate_term(Index flat) const { return Forward{g, product}.locate_column(flat); }
};

struct InputGrad {
  static constexpr bool SUMS_POSITIONS = false;
  const Geometry& g;
  const Product product;

  INLINE Index count_rows() const { return g.group_inputs; }
  INLINE Offset get_matrix_row_stride() const { return g.w_input; }
  INLINE Offset get_out_row_stride() const { return g.x_channel; }
  INLINE Index get_image_size(int d) const { return g.axes[d].outputs; }

  // How many taps reach this phase: under a stride, that differs from one phase to the next.
  INLINE Index count_taps(int d) const {
    const Axis& axis = g.axes[d];
    return axis.tap_step.divide(axis.taps - axis.find_first_tap(product.phase.indices[d]) +
                                axis.tap_step - 1);
  }

  INLINE Index count_terms(Index) const {
    Index count = g.group_outputs;
#pragma unroll
    for (int d = 0; d < RANK; ++d) count *= count_taps(d);
    return count;
  }

  INLINE Entry locate_column(Index flat) const {
    Point shift = g.pop_point(flat, &Axis::repeats);
    const Point input = g.get_position(product.phase, shift);
    const Offsets planes = g.get_plane_offsets(flat, product.group, 0, 0);
    bool exists = flat < g.batch;
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      shift.indices[d] *= g.axes[d].period;
      exists &= input.indices[d] < g.axes[d].inputs;
    }
    return {{planes.y + g.get_offset(shift, &Axis::y_stride), shift},
            exists ? planes.x + g.get_offset(input, &Axis::x_stride) : NO_OFFSET};
  }

  INLINE Entry locate_term(Index flat) const {
    const Index fastest_channel = CHANNELS_FASTEST ? pop_digit(flat, g.group_outputs) : 0;
    Offsets offsets = {};
    Point output;
    bool is_read = true;
#pragma unroll
    for (int d = RANK - 1; d >= 0; --d) {
      const Axis& axis = g.axes[d];
      const Index tap =
          axis.find_first_tap(product.phase.indices[d]) + flat % count_taps(d) * axis.tap_step;
      flat /= count_taps(d);
      output.indices[d] = axis.get_output(product.phase.indices[d], tap);
      offsets = g.advance_offsets(offsets, d, 0, output.indices[d], tap);
      is_read &=
          output.indices[d] < axis.outputs && output.indices[d] >= (1 - axis.repeats) * axis.period;
    }
    const Index channel = CHANNELS_FASTEST ? fastest_channel : flat;
    return {{offsets.y + channel * g.y_channel, output},
            is_read ? offsets.w + g.get_plane_offsets(0, product.group, 0, channel).w : NO_OFFSET};
  }
};

// Entries of all columns, or of a range of terms. One that does not exist lies outside any image.
template <int SIZE>
struct Table {
  PartialAddress addresses[SIZE];
  Offset paired_offsets[SIZE];

  template <class Describe>
  INLINE void fill(Describe describe) {
    for (int i = threadIdx.x; i < SIZE; i += THREADS) {
      Entry entry = describe(i);
      if (entry.paired_offset == NO_OFFSET) entry.address.point.indices[0] = OUTSIDE_IMAGE;
      addresses[i] = entry.address, paired_offsets[i] = entry.paired_offset;
    }
  }
};

struct alignas(16) Vector4 {
  Value values[4];
};

// DEPTH terms of LINES rows or columns. The padding vector spreads the terms over the memory banks.
template <int LINES>
using Stage = Vector4[DEPTH][LINES / 4 + 1];

// A thread's part of a stage, prefetched into registers. Adjacent threads take the
// elements that are adjacent in global memory.
template <int LINES, bool ALONG_TERMS>
struct StageFragment {
  static constexpr int SIZE = LINES * DEPTH / THREADS;
  static constexpr int FAST = ALONG_TERMS ? DEPTH : LINES;
  static_assert(SIZE * THREADS == LINES * DEPTH && THREADS % FAST == 0);
  Element values[SIZE];

  template <class Visit>
  INLINE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
      const int fast = threadIdx.x % FAST, slow = threadIdx.x / FAST + i * (THREADS / FAST);
      visit(values[i], ALONG_TERMS ? fast : slow, ALONG_TERMS ? slow : fast);
    }
  }
  INLINE void store(Stage<LINES>& stage) {
    for_each(
        [&](Value value, int term, int line) { stage[term][line / 4].values[line % 4] = value; });
  }
};

// A thread's lines come four at a time, so that it reads them from a stage as whole vectors.
INLINE int get_line_index(int thread, int threads, int i) {
  return (i / 4 * threads + thread) * 4 + i % 4;
}

INLINE void multiply(const Stage<ROWS>& matrix, const Stage<COLUMNS>& image, int row_thread,
                     int column_thread, Value (&sums)[THREAD_ROWS * THREAD_COLUMNS]) {
#pragma unroll
  for (int term = 0; term < DEPTH; ++term) {
    Vector4 lhs[THREAD_ROWS / 4], rhs[THREAD_COLUMNS / 4];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS / 4; ++i) lhs[i] = matrix[term][i * ROW_THREADS + row_thread];
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS / 4; ++j)
      rhs[j] = image[term][j * COLUMN_THREADS + column_thread];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
      for (int j = 0; j < THREAD_COLUMNS; ++j)
        sums[i * THREAD_COLUMNS + j] += lhs[i / 4].values[i % 4] * rhs[j / 4].values[j % 4];
  }
}

struct TileCounts {
  Divisor rows, columns;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    multiply_tiles(const Element* __restrict__ a, const Element* __restrict__ b,
                   const Element* __restrict__ bias, Result* __restrict__ out, const int* condition,
                   const Geometry g, const Splits splits, const TileCounts tiles) {
  if (is_skipped(condition)) return;
  const Element* const matrix = OPERATION::SUMS_POSITIONS ? a : b;
  const Element* const image = OPERATION::SUMS_POSITIONS ? b : a;
  __shared__ Table<COLUMNS> columns;
  __shared__ Table<TABLE_TERMS> terms;
  __shared__ Stage<ROWS> matrix_stages[2];
  __shared__ Stage<COLUMNS> image_stages[2];

  Index flat = blockIdx.x;
  const Index first_row = pop_digit(flat, tiles.rows) * ROWS;
  const Point phase = g.pop_point(flat, &Axis::phases);
  const Index first_column = pop_digit(flat, tiles.columns) * COLUMNS,
              group = pop_digit(flat, g.groups);
  const Index split = flat;
  if (HAS_COLUMN_LIST && first_column >= *condition) return;
  const OPERATION view = {g, {phase, group}};
  // Computed after the first barrier, this would make NVRTC 13.2 spill registers.
  const Index stop = get_minimum(splits.get_stop(split), view.count_terms(splits.terms));
  const int row_thread = threadIdx.x / COLUMN_THREADS, column_thread = threadIdx.x % COLUMN_THREADS;

  StageFragment<ROWS, !(CHANNELS_FASTEST && OPERATION::SUMS_POSITIONS)> matrix_fragment;
  StageFragment<COLUMNS, CHANNELS_FASTEST != OPERATION::SUMS_POSITIONS> image_fragment;
  const auto fetch = [&](int first_term) {
    matrix_fragment.for_each([&](Element& value, int term, int row) {
      const Offset offset = terms.paired_offsets[first_term + term];
      const bool exists = offset != NO_OFFSET && first_row + row < view.count_rows();
      value =
          exists ? matrix[offset + (first_row + row) * view.get_matrix_row_stride()] : Element{};
    });
    image_fragment.for_each([&](Element& value, int term, int column) {
      const PartialAddress shift = terms.addresses[first_term + term],
                           base = columns.addresses[column];
      Offset offset = base.offset + shift.offset;
      bool inside = true;
#pragma unroll
      for (int d = 0; d < RANK; ++d)
        inside &=
            is_in_range(base.point.indices[d] + shift.point.indices[d], view.get_image_size(d));
      if (PADDING != ZEROS && !inside && base.point.indices[0] != OUTSIDE_IMAGE &&
          shift.point.indices[0] != OUTSIDE_IMAGE) {
        inside = true;
#pragma unroll
        for (int d = 0; d < RANK; ++d) {
          const Index input = base.point.indices[d] + shift.point.indices[d];
          offset += (g.axes[d].get_source(input) - input) * g.axes[d].x_stride;
        }
      }
      value = inside ? image[offset] : Element{};
    });
  };

  columns.fill([&](int i) {
    if (!HAS_COLUMN_LIST) return view.locate_column(first_column + i);
    return first_column + i < *condition ? view.locate_column(condition[1 + first_column + i])
                                         : Entry{{}, NO_OFFSET};
  });
  __syncthreads();

  BlockedSums<THREAD_ROWS * THREAD_COLUMNS, 1> sums;
  for (Index start = splits.get_start(split); start < stop; start += TABLE_TERMS) {
    const int count = get_minimum(stop - start, TABLE_TERMS);
    terms.fill(
        [&](int i) { return i < count ? view.locate_term(start + i) : Entry{{}, NO_OFFSET}; });
    __syncthreads();
    fetch(0);
    // Stages alternate, so one barrier a step keeps a stage's writers from its last readers.
#pragma unroll 1
    for (int term = 0, stage = 0; term < count; term += DEPTH, stage ^= 1) {
      matrix_fragment.store(matrix_stages[stage]);
      image_fragment.store(image_stages[stage]);
      __syncthreads();
      if (term + DEPTH < count) fetch(term + DEPTH);
      multiply(matrix_stages[stage], image_stages[stage], row_thread, column_thread, sums.inner);
    }
    sums.count_step();
  }

#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    const Index row = first_row + get_line_index(row_thread, ROW_THREADS, i);
    if (row >= view.count_rows()) continue;
    const Value bias_value = bias && split == 0 ? Value(bias[group * view.count_rows() + row]) : 0;
    const Offset row_offset = split * g.out_size + row * view.get_out_row_stride();
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; ++j) {
      const Offset offset =
          columns.paired_offsets[get_line_index(column_thread, COLUMN_THREADS, j)];
      if (offset != NO_OFFSET)
        out[row_offset + offset] = sums.outer[i * THREAD_COLUMNS + j] + bias_value;
    }
  }
}
