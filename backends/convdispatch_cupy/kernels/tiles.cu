// Overlap-save tiles, and the magnitudes that guards compare. Tiles need shared kernels, stride 1
// and dilation 1, so an input gradient runs as a forward convolution with the flipped kernel.
//
// Tiles are numbered in (sample, position) order and transformed in chunks of bounded size.

#include "geometry.cu"

struct TileAxis {
  Divisor tiles, outputs, inputs;  // the tiles along the axis, and the size of each
};

struct Tile {
  Index sample;  // past the batch for a tile that only fills up the last chunk
  Point origin;  // its first output
};

struct Tiling {
  TileAxis axes[RANK];
  Index first_tile;  // of this chunk

  INLINE Point pop_point(Index& flat, Divisor TileAxis::* size) const {
    Point point;
#pragma unroll
    for (int d = RANK - 1; d >= 0; --d) point.indices[d] = pop_digit(flat, axes[d].*size);
    return point;
  }

  INLINE Tile locate_tile(Index index_in_chunk) const {
    Index flat = first_tile + index_in_chunk;
    Point origin = pop_point(flat, &TileAxis::tiles);
#pragma unroll
    for (int d = 0; d < RANK; ++d) origin.indices[d] *= axes[d].outputs;
    return {flat, origin};
  }
};

// The offset in x of a tile's input along one axis, or NO_OFFSET for zero padding.
INLINE Offset locate_input(const Axis& axis, Index origin, Index index) {
  const Index source = axis.get_source(origin + index - axis.pad_before);
  return is_in_range(source, axis.inputs) ? source * axis.x_stride : NO_OFFSET;
}

// The high word of a magnitude. Keys order like magnitudes, with NaN above infinity, so that an
// integer atomic finds a maximum. Only zero has the key 0.
INLINE int get_key(float value) { return __float_as_uint(value) & 0x7fffffff; }
INLINE int get_key(double value) { return (__double2hiint(value) & 0x7fffffff) | (value != 0); }

INLINE int get_maximum(int a, int b) { return a > b ? a : b; }

INLINE void raise_key(volatile int* maximum, int key) { atomicMax(const_cast<int*>(maximum), key); }

template <class Real>
INLINE Real get_magnitude(int key) {
  if constexpr (sizeof(Real) == 4) return __uint_as_float(key);
  else return __hiloint2double(key, 0);
}

// Magnitudes up to this overflow in no transform and in no sum of products.
template <class Real>
constexpr Real MAX_MAGNITUDE = sizeof(Real) == 4 ? 0x1p48 : 0x1p400;

// Whether operands of these magnitudes, or their products, are so small that the transforms would
// amplify the rounding errors of subnormal numbers.
template <class Real>
INLINE bool may_underflow(Real a, Real b) {
  constexpr Real MIN_MAGNITUDE = sizeof(Real) == 4 ? 0x1p-100 : 0x1p-900;
  return a != 0 && b != 0 && (a < MIN_MAGNITUDE || b < MIN_MAGNITUDE || a * b < MIN_MAGNITUDE);
}

// A warp for each output channel stores the key of its largest weight.
extern "C" __global__ void find_weight_maxima(const Element* __restrict__ w, int* __restrict__ keys,
                                              const Geometry g) {
  Index flat = get_task_index(WARP);
  const Index output = pop_digit(flat, g.group_outputs), group = flat;
  if (group >= g.groups) return;
  int key = 0;
  for (Index term = threadIdx.x % WARP;; term += WARP) {
    Index input = term;
    const Point tap = g.pop_point(input, &Axis::taps);
    if (input >= g.group_inputs) break;
    const Offset plane = g.get_plane_offsets(0, group, input, output).w;
    key = get_maximum(key, get_key(Value(w[plane + g.get_offset(tap, &Axis::tap_stride)])));
  }
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    key = get_maximum(key, shuffle_xor(key, distance));
  if (threadIdx.x % WARP == 0) keys[get_task_index(WARP)] = key;
}
