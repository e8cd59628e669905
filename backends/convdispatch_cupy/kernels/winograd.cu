// Winograd's minimal filtering on two axes: the transforms around cuBLAS's batched product.
//
//     y  = OUTPUT' (sum over channels of (TAP w TAP') * (INPUT x INPUT')) OUTPUT
//     dw = TAP' (sum over tiles of (OUTPUT grad OUTPUT') * (INPUT x INPUT')) TAP
//
// The host defines the three matrices of each axis.
//
// The guard: a transform spreads the rounding error of a tile's largest input over all its outputs.
// `maxima[output in tile][tile]` holds the largest input of each window, over all channels, and its
// last row that of the tile. Outputs whose window is too small are listed for `gemm.cu`.

#include "tiles.cu"

constexpr int THREADS = 128;
constexpr int OUTPUTS_0 = POINTS_0 - TAPS_0 + 1, OUTPUTS_1 = POINTS_1 - TAPS_1 + 1;
constexpr int OUTPUTS = OUTPUTS_0 * OUTPUTS_1;

template <int ROWS, int COLUMNS>
struct Matrix {
  Value values[ROWS][COLUMNS];

  INLINE Matrix<COLUMNS, ROWS> transpose() const {
    Matrix<COLUMNS, ROWS> result;
    for_each([&](int i, int j) { result.values[j][i] = values[i][j]; });
    return result;
  }

  // `this` is a constant, so its zeros cost nothing.
  template <int N>
  INLINE Matrix<ROWS, N> operator*(const Matrix<COLUMNS, N>& other) const {
    Matrix<ROWS, N> result = {};
    result.for_each([&](int i, int j) {
#pragma unroll
      for (int k = 0; k < COLUMNS; ++k)
        if (values[i][k] != 0) result.values[i][j] += values[i][k] * other.values[k][j];
    });
    return result;
  }

  template <class Visit>
  static INLINE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j) visit(i, j);
  }
};

using Points = Matrix<POINTS_0, POINTS_1>;
using Taps = Matrix<TAPS_0, TAPS_1>;
using Outputs = Matrix<OUTPUTS_0, OUTPUTS_1>;
#define INPUT_MATRICES                                                \
  Matrix<POINTS_0, POINTS_0>{{INPUT_0}}, Matrix<POINTS_1, POINTS_1> { \
    {                                                                 \
      INPUT_1                                                         \
    }                                                                 \
  }
#define TAP_MATRICES                                            \
  Matrix<POINTS_0, TAPS_0>{{TAP_0}}, Matrix<POINTS_1, TAPS_1> { \
    {                                                           \
      TAP_1                                                     \
    }                                                           \
  }
#define OUTPUT_MATRICES                                                  \
  Matrix<POINTS_0, OUTPUTS_0>{{OUTPUT_0}}, Matrix<POINTS_1, OUTPUTS_1> { \
    {                                                                    \
      OUTPUT_1                                                           \
    }                                                                    \
  }

template <class Rows, class Columns, class Operand>
INLINE auto transform(const Rows& rows, const Columns& columns, const Operand& operand) {
  return (columns * (rows * operand).transpose()).transpose();
}

template <class Rows, class Columns>
INLINE auto transform_back(const Rows& rows, const Columns& columns, const Points& points) {
  return transform(rows.transpose(), columns.transpose(), points);
}

INLINE void store_points(Value* first, Index stride, const Points& points) {
  Points::for_each([&](int i, int j) { first[(i * POINTS_1 + j) * stride] = points.values[i][j]; });
}

INLINE void add_points(Points& points, const Value* first, Index stride) {
  Points::for_each(
      [&](int i, int j) { points.values[i][j] += first[(i * POINTS_1 + j) * stride]; });
}

// A chunk is laid out as [point][split][channel][tile]. Only a kernel gradient has several splits.
struct Chunk {
  Divisor tiles, split_tiles;
  Index splits, total_tiles;

  INLINE Index get_offset(Index tile, Index channel, Index channels) const {
    const Index tile_in_split = pop_digit(tile, split_tiles);
    return (tile * channels + channel) * split_tiles + tile_in_split;
  }
};

// For each output of a tile, its error bound per unit of the tile's maximum, over the tolerance.
struct Growth {
  Outputs factors;
};

// Calls `visit(i, j, offset in y)` for the outputs of a tile that exist.
template <class Visit>
INLINE void for_each_tile_output(const Geometry& g, Tile tile, Index channel, Visit visit) {
  const Offset origin = g.get_plane_offsets(tile.sample, 0, 0, channel).y +
                        g.get_offset(tile.origin, &Axis::y_stride);
  Outputs::for_each([&](int i, int j) {
    if (tile.sample < g.batch && tile.origin.indices[0] + i < g.axes[0].outputs &&
        tile.origin.indices[1] + j < g.axes[1].outputs)
      visit(i, j, origin + i * g.axes[0].y_stride + j * g.axes[1].y_stride);
  });
}

INLINE Offset locate_weight(const Geometry& g, Index pair, int i, int j) {
  const Index input = pop_digit(pair, g.group_inputs);
  return g.get_plane_offsets(0, 0, input, pair).w + g.get_offset({{i, j}}, &Axis::tap_stride);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    transform_weights(const Element* __restrict__ w, Value* __restrict__ points, const Geometry g) {
  const Index pair = get_task_index(), pairs = g.group_outputs * g.group_inputs;
  if (pair >= pairs) return;
  Taps taps;
  Taps::for_each([&](int i, int j) { taps.values[i][j] = w[locate_weight(g, pair, i, j)]; });
  store_points(points + pair, pairs, transform(TAP_MATRICES, taps));
}

// A thread takes CHANNELS channels of one tile.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    transform_inputs(const Element* __restrict__ x, Value* __restrict__ points,
                     volatile int* maxima, const Geometry g, const Tiling tiling,
                     const Chunk chunk) {
  Index flat = get_task_index();
  const Index index = pop_digit(flat, chunk.tiles), first_channel = flat * CHANNELS;
  if (first_channel >= g.group_inputs) return;
  const Tile tile = tiling.locate_tile(index);
  Offset rows[POINTS_0], columns[POINTS_1];
  Points::for_each([&](int i, int j) {
    rows[i] =
        tile.sample < g.batch ? locate_input(g.axes[0], tile.origin.indices[0], i) : NO_OFFSET;
    columns[j] = locate_input(g.axes[1], tile.origin.indices[1], j);
  });

  int keys[POINTS_0][POINTS_1] = {};
#pragma unroll 1
  for (Index c = first_channel; c < get_minimum(first_channel + CHANNELS, g.group_inputs); ++c) {
    const Offset plane = g.get_plane_offsets(tile.sample, 0, c, 0).x;
    Points inputs;
    Points::for_each([&](int i, int j) {
      const bool exists = rows[i] != NO_OFFSET && columns[j] != NO_OFFSET;
      inputs.values[i][j] = exists ? x[plane + rows[i] + columns[j]] : Element{};
    });
    Points::for_each(
        [&](int i, int j) { keys[i][j] = get_maximum(keys[i][j], get_key(inputs.values[i][j])); });
    store_points(points + chunk.get_offset(index, c, g.group_inputs), chunk.tiles * g.group_inputs,
                 transform(INPUT_MATRICES, inputs));
  }

  if (tile.sample >= g.batch) return;
  maxima += tiling.first_tile + index;
  int tile_key = 0;
  Outputs::for_each([&](int i, int j) {
    int key = 0;
    Taps::for_each([&](int u, int v) { key = get_maximum(key, keys[i + u][j + v]); });
    raise_key(maxima + (i * OUTPUTS_1 + j) * chunk.total_tiles, key);
    tile_key = get_maximum(tile_key, key);
  });
  raise_key(maxima + OUTPUTS * chunk.total_tiles, tile_key);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    transform_outputs(const Value* __restrict__ points, const Element* __restrict__ bias,
                      Element* __restrict__ y, const Geometry g, const Tiling tiling,
                      const Chunk chunk) {
  Index channel = get_task_index();
  const Index index = pop_digit(channel, chunk.tiles);
  if (channel >= g.group_outputs) return;
  Points products = {};
  add_points(products, points + get_task_index(), chunk.tiles * g.group_outputs);
  const Outputs outputs = transform_back(OUTPUT_MATRICES, products);
  const Value bias_value = bias ? Value(bias[channel]) : 0;
  for_each_tile_output(g, tiling.locate_tile(index), channel, [&](int i, int j, Offset offset) {
    y[offset] = outputs.values[i][j] + bias_value;
  });
}

// Appends the outputs that need direct computation to a list that starts with its length. The order
// of the list varies, but affects no result. A thread takes one tile.
extern "C" __global__ void __launch_bounds__(THREADS)
    classify_outputs(const int* __restrict__ maxima, const int* __restrict__ weight_keys,
                     volatile int* list, const Geometry g, const Tiling tiling, const Chunk chunk,
                     const Growth growth) {
  int max_key = 0, min_key = 0;  // over the output channels, zero ones aside
  for (Index channel = 0; channel < g.group_outputs; ++channel) {
    const int key = weight_keys[channel];
    max_key = get_maximum(max_key, key);
    if (key && (!min_key || key < min_key)) min_key = key;
  }
  const Index index = get_task_index();
  if (index >= chunk.total_tiles) return;
  const Value maximum = get_magnitude<Value>(maxima[OUTPUTS * chunk.total_tiles + index]);
  const bool is_in_limits = maximum <= MAX_MAGNITUDE<Value> &&
                            get_magnitude<Value>(max_key) <= MAX_MAGNITUDE<Value> &&
                            !may_underflow(maximum, get_magnitude<Value>(min_key));
  const Tile tile = tiling.locate_tile(index);
  for_each_tile_output(g, tile, 0, [&](int i, int j, Offset) {
    const Value window =
        get_magnitude<Value>(maxima[(i * OUTPUTS_1 + j) * chunk.total_tiles + index]);
    if (is_in_limits && maximum * growth.factors.values[i][j] <= window) return;
    const Index row = tile.sample * g.axes[0].outputs + tile.origin.indices[0] + i;
    list[1 + atomicAdd(const_cast<int*>(list), 1)] =
        row * g.axes[1].outputs + tile.origin.indices[1] + j;
  });
}

// A kernel gradient's error bound and its tolerance are both sums over positions. This also adds
// their difference to `excess[channel][tile in chunk]`, or NaN for a magnitude out of limits.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    transform_gradients(const Element* __restrict__ y, const int* __restrict__ maxima,
                        Value* __restrict__ points, Value* __restrict__ excess, const Geometry g,
                        const Tiling tiling, const Chunk chunk, const Growth growth) {
  Index channel = get_task_index();
  const Index index = pop_digit(channel, chunk.tiles);
  if (channel >= g.group_outputs) return;
  maxima += get_minimum(tiling.first_tile + index, chunk.total_tiles - 1);
  const Value maximum = get_magnitude<Value>(maxima[OUTPUTS * chunk.total_tiles]);
  Outputs gradients = {};
  Value total = 0, sum = tiling.first_tile ? excess[get_task_index()] : 0;
  for_each_tile_output(g, tiling.locate_tile(index), channel, [&](int i, int j, Offset offset) {
    const Value magnitude = fabs(gradients.values[i][j] = y[offset]);
    const Value window = get_magnitude<Value>(maxima[(i * OUTPUTS_1 + j) * chunk.total_tiles]);
    sum += magnitude * (maximum * growth.factors.values[i][j] - window);
    total += magnitude;
  });
  const bool is_in_limits = maximum <= MAX_MAGNITUDE<Value> && total <= MAX_MAGNITUDE<Value> &&
                            !may_underflow(maximum, total);
  excess[get_task_index()] = is_in_limits ? sum : __uint_as_float(0x7fffffff);
  store_points(points + chunk.get_offset(index, channel, g.group_outputs),
               chunk.tiles * g.group_outputs, transform(OUTPUT_MATRICES, gradients));
}

// A warp for each output channel sets `condition` unless the channel's error is within tolerance.
extern "C" __global__ void __launch_bounds__(THREADS)
    check_excess(const Value* __restrict__ excess, volatile int* condition, const Geometry g,
                 const Chunk chunk) {
  const Index channel = get_task_index(WARP);
  if (channel >= g.group_outputs) return;
  Value sum = 0;
#pragma unroll 8
  for (Index index = threadIdx.x % WARP; index < chunk.tiles; index += WARP)
    sum += excess[channel * chunk.tiles + index];
  if (!(sum_over_lanes(sum, WARP) <= 0)) *condition = 1;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    transform_kernel_gradient(const Value* __restrict__ points, Element* __restrict__ w,
                              const Geometry g, const Chunk chunk) {
  const Index pair = get_task_index(), pairs = g.group_outputs * g.group_inputs;
  if (pair >= pairs) return;
  Points products = {};
  for (Index split = 0; split < chunk.splits; ++split)
    add_points(products, points + split * pairs + pair, chunk.splits * pairs);
  const Taps taps = transform_back(TAP_MATRICES, products);
  Taps::for_each([&](int i, int j) { w[locate_weight(g, pair, i, j)] = taps.values[i][j]; });
}
