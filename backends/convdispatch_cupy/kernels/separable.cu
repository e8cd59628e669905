// Separable filters: a 2-d kernel that is an outer product runs as two 1-d passes in one launch.
//
// The host never sees the weights. `factor_kernels` sets `condition` unless every group's kernel is
// an outer product, and that selects between `filter_separably` and the general kernel.

#include "tiles.cu"

constexpr int THREADS = 256, THREAD_ROWS = TILE_ROWS / (THREADS / WARP), ROW_BLOCK = 4;
constexpr Value EPSILON = sizeof(Value) == 4 ? 0x1p-23 : 0x1p-52;

// A warp for each group writes factors[group]: the row of its largest weight, and then that
// weight's column divided by it. So the first pass has the magnitudes of the direct sum.
extern "C" __global__ void factor_kernels(const Element* __restrict__ w,
                                          Value* __restrict__ factors, volatile int* condition,
                                          const Geometry g) {
  const Index group = get_task_index(WARP), height = g.axes[0].taps, width = g.axes[1].taps;
  if (group >= g.groups) return;
  const int lane = threadIdx.x % WARP, taps = height * width;
  w += group * taps, factors += group * (width + height);
  int pivot = 0;
  const auto consider_tap = [&](int tap) {
    const int key = get_key(Value(w[tap])), pivot_key = get_key(Value(w[pivot]));
    if (key > pivot_key || (key == pivot_key && tap < pivot)) pivot = tap;
  };
  for (int tap = lane; tap < taps; tap += WARP) consider_tap(tap);
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    consider_tap(shuffle_xor(pivot, distance));

  const Value largest = w[pivot];
  for (int tap = lane; tap < taps; tap += WARP) {
    const int i = tap / width, j = tap % width;
    const Value weight = w[tap], across = w[pivot / width * width + j],
                down = w[i * width + pivot % width] / largest;
    if (!(fabs(weight - down * across) <= EPSILON * (4 * fabs(weight) + fabs(largest) / taps)))
      *condition = 1;
    if (i == 0) factors[j] = across;
    if (j == 0) factors[width + i] = down;
  }
}

// A block computes TILE_ROWS x WARP outputs of one plane.
extern "C" __global__ void __launch_bounds__(THREADS)
    filter_separably(const Element* __restrict__ x, const Value* __restrict__ factors,
                     const Element* __restrict__ bias, Element* __restrict__ y,
                     const int* condition, const Geometry g, const Tiling tiling) {
  __shared__ Value row_sums[TILE_ROWS + MAX_TAPS - 1][WARP];
  if (*condition) return;
  Index flat = blockIdx.x;
  const Index group = pop_digit(flat, g.groups);
  const Tile tile = tiling.locate_tile(flat);
  const Axis &rows = g.axes[0], &columns = g.axes[1];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP,
            row_count = TILE_ROWS + rows.taps - 1;
  const Index column = tile.origin.indices[1] + lane;
  const Offsets planes = g.get_plane_offsets(tile.sample, group, 0, 0);
  factors += group * (columns.taps + rows.taps);

  for (int first = warp * ROW_BLOCK; first < row_count; first += THREADS / WARP * ROW_BLOCK) {
    Offset row_offsets[ROW_BLOCK];
    Value sums[ROW_BLOCK] = {};
#pragma unroll
    for (int i = 0; i < ROW_BLOCK; ++i)
      row_offsets[i] = locate_input(rows, tile.origin.indices[0], first + i);
#pragma unroll 4
    for (Index tap = 0; tap < columns.taps; ++tap) {
      const Offset offset = locate_input(columns, column, tap);
      const Value weight = factors[tap];
#pragma unroll
      for (int i = 0; i < ROW_BLOCK; ++i)
        if (offset != NO_OFFSET && row_offsets[i] != NO_OFFSET)
          sums[i] += weight * x[planes.x + row_offsets[i] + offset];
    }
#pragma unroll
    for (int i = 0; i < ROW_BLOCK; ++i)
      if (first + i < row_count) row_sums[first + i][lane] = sums[i];
  }
  __syncthreads();

  Value sums[THREAD_ROWS] = {};
#pragma unroll 4
  for (Index tap = 0; tap < rows.taps; ++tap)
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
      sums[i] += factors[columns.taps + tap] * row_sums[warp * THREAD_ROWS + i + tap][lane];
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    const Index row = tile.origin.indices[0] + warp * THREAD_ROWS + i;
    if (row < rows.outputs && column < columns.outputs)
      y[planes.y + row * rows.y_stride + column * columns.y_stride] =
          sums[i] + (bias ? Value(bias[group]) : 0);
  }
}
