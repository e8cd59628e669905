// Overlap-save FFT convolution: the passes around cuFFT's complex transforms, all in float64.
//
// Two real tiles, a pair, are the real and imaginary parts of one transform. A chunk of spectra is
// laid out as [pair][channel][point].
//
// The guard: a transform spreads the rounding error of a pair's largest input over all its outputs.
// An output is computed directly if its window holds no input within `max_ratio` of that maximum,
// or if it holds an outlier: a huge or non-finite input, which is left out of the transform.
// Bitmaps of the inputs let a thread search its window 32 inputs at a time. When too many outputs
// need direct computation, `condition` is set, and a tuned kernel repeats the whole call.

#include "tiles.cu"

using Spectrum = Complex<double>;

constexpr int THREADS = 128;
constexpr double MAX_INPUT = sizeof(Value) == 4 ? 0x1p64 : MAX_MAGNITUDE<double>;

struct Chunk {
  // `point_blocks` blocks of threads cover the `points` of a transform.
  Divisor points, point_blocks;
  Index max_ratio, max_direct_outputs;
};

// One point of one transform. A block never spans two transforms.
struct Task {
  Index point_index, channel, group, pair;
  Point point;
  bool exists;

  INLINE Task(const Geometry& g, const Tiling& tiling, const Chunk& chunk,
              const Divisor& channels) {
    Index flat = blockIdx.x;
    Index rest = point_index = pop_digit(flat, chunk.point_blocks) * THREADS + threadIdx.x;
    point = tiling.pop_point(rest, &TileAxis::inputs);
    exists = rest == 0;
    channel = pop_digit(flat, channels), group = pop_digit(flat, g.groups), pair = flat;
  }
  INLINE Index get_offset(const Chunk& chunk) const {
    return chunk.point_blocks.divide(blockIdx.x) * chunk.points + point_index;
  }
};

enum Bitmap { NONZERO, OUTLIER };

// The guard of one group of one pair: the key of its largest input, whether it has outliers, and
// for every 32 points a word of each bitmap of each tile. A bit is set if any channel sets it.
template <class Word>
struct Guard {
  Word* words;

  INLINE Guard(Word* guards, const Geometry& g, const Chunk& chunk, const Task& task)
      : words(guards +
              (task.pair * g.groups + task.group) * (2 + chunk.point_blocks * (THREADS / 8))) {}
  INLINE Word& get_maximum_key() const { return words[0]; }
  INLINE Word& has_outliers() const { return words[1]; }
  INLINE Word& get_bits(Bitmap bitmap, int part, Index point_index) const {
    return words[2 + unsigned(point_index) / WARP * 4 + 2 * bitmap + part];
  }
};

// Sets `output` to the task's position in one tile of its pair, if that is an output.
INLINE bool locate_output(const Geometry& g, const Tiling& tiling, const Task& task, Tile tile,
                          Point& output) {
  bool exists = tile.sample < g.batch;
#pragma unroll
  for (int d = 0; d < RANK; ++d) {
    output.indices[d] = tile.origin.indices[d] + task.point.indices[d];
    exists &=
        task.point.indices[d] < tiling.axes[d].outputs && output.indices[d] < g.axes[d].outputs;
  }
  return exists;
}

// Reads through the L1 cache, since a stale value only wastes work that the fallback overwrites.
INLINE bool is_fallback_known(volatile int* condition) { return *const_cast<int*>(condition); }

// The window of one output, whose first input is the task's point in the tile `part`.
struct Window {
  const Element* x;
  const Geometry& g;
  const Tiling& tiling;
  const Task& task;
  const Guard<const int>& guard;
  int part;
  Index sample;
  Point output;

  // Calls `test(magnitude)` on the inputs that `bitmap` marks, until it returns true.
  template <class Test>
  INLINE bool find_input(Bitmap bitmap, Test test) const {
    // This many consecutive taps are consecutive points.
    const Index row_taps =
        tiling.axes[RANK - 1].inputs == 1 ? g.axes[RANK - 2].taps : g.axes[RANK - 1].taps;
    for (Index first_tap = 0;; first_tap += row_taps) {
      Index overflow = first_tap, shift = 0;
      const Point first = g.pop_point(overflow, &Axis::taps);
      if (overflow) return false;
#pragma unroll
      for (int d = 0; d < RANK; ++d) shift = shift * tiling.axes[d].inputs + first.indices[d];
      for (Index i = 0; i < row_taps;) {
        const Index point = task.point_index + shift + i, bit = unsigned(point) % WARP;
        const unsigned bits = unsigned(guard.get_bits(bitmap, part, point)) >> bit;
        i += bits ? __ffs(bits) : WARP - bit;
        if (!bits || i > row_taps) continue;
        Index flat_tap = first_tap + i - 1;
        Offsets offsets = g.get_plane_offsets(sample, task.group, 0, 0);
        g.locate_product(offsets, output, g.pop_point(flat_tap, &Axis::taps));
        for (Index channel = 0; channel < g.group_inputs; ++channel)
          if (test(fabs(double(Value(x[offsets.x + channel * g.x_channel]))))) return true;
      }
    }
  }

  enum Kind { TRANSFORMED, ZERO, NON_FINITE, DIRECT };

  // Ordinary data ends the search at its first input.
  INLINE Kind classify(double maximum, Index max_ratio) const {
    Kind kind = ZERO;
    const auto is_non_finite = [&](double magnitude) { return kind = DIRECT, magnitude * 0 != 0; };
    const auto is_large = [&](double magnitude) {
      return kind = DIRECT, magnitude * max_ratio >= maximum;
    };
    if (guard.has_outliers() && find_input(OUTLIER, is_non_finite)) return NON_FINITE;
    return kind == ZERO && maximum != 0 && find_input(NONZERO, is_large) ? TRANSFORMED : kind;
  }
};

// An outlier sets `condition`, if there is one.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gather_inputs(const Element* __restrict__ x, Spectrum* __restrict__ spectra,
                  volatile int* guards, volatile int* condition, const Geometry g,
                  const Tiling tiling, const Chunk chunk) {
  const Task task(g, tiling, chunk, g.group_inputs);
  const Guard<volatile int> guard(guards, g, chunk, task);
  const bool is_first_lane = threadIdx.x % WARP == 0;
  double values[2] = {};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const Tile tile = tiling.locate_tile(2 * task.pair + part);
    Offset offset = g.get_plane_offsets(tile.sample, task.group, task.channel, 0).x;
    bool exists = task.exists && tile.sample < g.batch;
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      const Offset step = locate_input(g.axes[d], tile.origin.indices[d], task.point.indices[d]);
      exists &= step != NO_OFFSET, offset += step;
    }
    if (exists) values[part] = Value(x[offset]);
    const bool is_outlier = !(fabs(values[part]) <= MAX_INPUT);
    if (is_outlier) values[part] = 0, guard.has_outliers() = 1;
    if (is_outlier && condition) *condition = 1;
    const auto mark_inputs = [&](Bitmap bitmap, bool is_marked) {
      const unsigned bits = __ballot_sync(0xffffffff, is_marked);
      if (bits && is_first_lane)
        atomicOr(const_cast<int*>(&guard.get_bits(bitmap, part, task.point_index)), bits);
    };
    mark_inputs(NONZERO, values[part] != 0);
    mark_inputs(OUTLIER, is_outlier);
  }
  if (task.exists) spectra[task.get_offset(chunk)] = {values[0], values[1]};
  int key = get_maximum(get_key(values[0]), get_key(values[1]));
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    key = get_maximum(key, shuffle_xor(key, distance));
  // All blocks of a pair contend for one address, so each accesses it once.
  __shared__ int warp_keys[THREADS / WARP];
  if (is_first_lane) warp_keys[threadIdx.x / WARP] = key;
  __syncthreads();
  if (threadIdx.x) return;
#pragma unroll
  for (const int warp_key : warp_keys) key = get_maximum(key, warp_key);
  raise_key(&guard.get_maximum_key(), key);
}

// The kernels' spectra are laid out as [group][output][input][point].
// Returns the offset in w of this thread's point, or NO_OFFSET past the kernel.
INLINE Offset locate_weight(const Geometry& g, const Tiling& tiling) {
  Index flat = get_task_index();
  const Point tap = tiling.pop_point(flat, &TileAxis::inputs);
  const Index input = pop_digit(flat, g.group_inputs), output = pop_digit(flat, g.group_outputs);
  bool exists = flat < g.groups;
#pragma unroll
  for (int d = 0; d < RANK; ++d) exists &= tap.indices[d] < g.axes[d].taps;
  return exists
             ? g.get_plane_offsets(0, flat, input, output).w + g.get_offset(tap, &Axis::tap_stride)
             : NO_OFFSET;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gather_weights(const Element* __restrict__ w, Spectrum* __restrict__ spectra, const Geometry g,
                   const Tiling tiling, const Chunk chunk) {
  const Offset offset = locate_weight(g, tiling);
  if (get_task_index() < g.groups * g.group_outputs * g.group_inputs * chunk.points)
    spectra[get_task_index()] = {offset != NO_OFFSET ? double(Value(w[offset])) : 0, 0};
}

// An operand of `multiply_spectra`: the strides of its group and of its two matrix axes.
struct Strides {
  Index group, first, second;
};

struct Product {
  Divisor points, row_blocks, column_blocks;
  Index groups, rows, columns, terms, accumulates;
  Strides lhs, rhs, out;
};

// For each group and point, out[row, column] = sum over terms of conj(lhs[row, term]) * rhs[term,
// column]. A thread computes ROWS x COLUMNS results.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    multiply_spectra(const Spectrum* __restrict__ lhs, const Spectrum* __restrict__ rhs,
                     Spectrum* __restrict__ out, const Product p) {
  Index flat = get_task_index();
  const Index point = pop_digit(flat, p.points), row = pop_digit(flat, p.row_blocks) * ROWS;
  const Index column = pop_digit(flat, p.column_blocks) * COLUMNS, group = flat;
  if (group >= p.groups) return;
  lhs += group * p.lhs.group + point, rhs += group * p.rhs.group + point;
  Spectrum sums[ROWS][COLUMNS] = {};
#pragma unroll 2
  for (Index term = 0; term < p.terms; ++term)
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const Spectrum a = lhs[get_minimum(row + i, p.rows - 1) * p.lhs.first + term * p.lhs.second];
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j)
        sums[i][j] +=
            Spectrum{a.real, -a.imag} *
            rhs[term * p.rhs.first + get_minimum(column + j, p.columns - 1) * p.rhs.second];
    }
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) {
      if (row + i >= p.rows || column + j >= p.columns) continue;
      Spectrum& result =
          out[group * p.out.group + (row + i) * p.out.first + (column + j) * p.out.second + point];
      result = p.accumulates ? result + sums[i][j] : sums[i][j];
    }
}

// `condition[1]` counts the outputs that are computed directly.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    scatter_outputs(const Spectrum* __restrict__ results, const int* __restrict__ guards,
                    const int* __restrict__ weight_keys, const Element* __restrict__ x,
                    const Element* __restrict__ w, const Element* __restrict__ bias,
                    Element* __restrict__ y, volatile int* condition, const Geometry g,
                    const Tiling tiling, const Chunk chunk) {
  const Task task(g, tiling, chunk, g.group_outputs);
  if (!task.exists || is_fallback_known(condition)) return;
  const Guard<const int> guard(guards, g, chunk, task);
  const Index channel = task.group * g.group_outputs + task.channel;
  const double maximum = get_magnitude<double>(guard.get_maximum_key());
  const double weight = get_magnitude<Value>(weight_keys[channel]);
  const bool is_in_limits = weight <= MAX_MAGNITUDE<double> && !may_underflow(maximum, weight);
  const Spectrum result = results[task.get_offset(chunk)] * Spectrum{1.0 / chunk.points, 0};
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    const Tile tile = tiling.locate_tile(2 * task.pair + part);
    Point output;
    if (!locate_output(g, tiling, task, tile, output)) continue;
    const Window window = {x, g, tiling, task, guard, part, tile.sample, output};
    const auto kind = is_in_limits ? window.classify(maximum, chunk.max_ratio) : Window::DIRECT;
    Value total = kind == Window::TRANSFORMED ? (part ? result.imag : result.real) : 0;
    if (kind == Window::NON_FINITE) total = __uint_as_float(0x7fffffff);
    if (kind == Window::DIRECT) {
      if (atomicAdd(const_cast<int*>(condition + 1), 1) >= chunk.max_direct_outputs) *condition = 1;
      else total = g.sum_window(x, w, tile.sample, task.group, task.channel, output);
    }
    y[g.get_plane_offsets(tile.sample, task.group, 0, task.channel).y +
      g.get_offset(output, &Axis::y_stride)] = total + (bias ? Value(bias[channel]) : 0);
  }
}

// Sets `condition` if a nonzero gradient is out of limits, or its window is too small.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gather_gradients(const Element* __restrict__ y, const Element* __restrict__ x,
                     const int* __restrict__ guards, Spectrum* __restrict__ spectra,
                     volatile int* condition, const Geometry g, const Tiling tiling,
                     const Chunk chunk) {
  const Task task(g, tiling, chunk, g.group_outputs);
  if (!task.exists || is_fallback_known(condition)) return;
  const Guard<const int> guard(guards, g, chunk, task);
  const double maximum = get_magnitude<double>(guard.get_maximum_key());
  double values[2] = {};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const Tile tile = tiling.locate_tile(2 * task.pair + part);
    Point output;
    if (!locate_output(g, tiling, task, tile, output)) continue;
    values[part] = Value(y[g.get_plane_offsets(tile.sample, task.group, 0, task.channel).y +
                           g.get_offset(output, &Axis::y_stride)]);
    const double magnitude = fabs(values[part]);
    if (magnitude == 0) continue;
    const Window window = {x, g, tiling, task, guard, part, tile.sample, output};
    if (!(magnitude <= MAX_MAGNITUDE<double>) || may_underflow(maximum, magnitude) ||
        (maximum != 0 && window.classify(maximum, chunk.max_ratio) != Window::TRANSFORMED))
      *condition = 1;
  }
  spectra[task.get_offset(chunk)] = {values[0], values[1]};
}

// The real part of a pair's correlation is the sum of its two tiles' correlations.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    scatter_kernel_gradient(const Spectrum* __restrict__ results, Element* __restrict__ w,
                            const Geometry g, const Tiling tiling, const Chunk chunk) {
  const Offset offset = locate_weight(g, tiling);
  if (offset != NO_OFFSET) w[offset] = Value(results[get_task_index()].real / chunk.points);
}
