// Average pooling and its transpose.

#include "pooling.cu"

template <class Real>
__device__ Real get_real_part(Real);
template <class Real>
__device__ Real get_real_part(Complex<Real>);

// For each axis, the input positions, padding included, that count towards a window's divisor.
struct DivisorBounds {
  Point start, stop;
};

INLINE Index count_taps_before(const Axis& axis, Index output, Index edge) {
  const Index taps = -axis.dilation.floor_divide(axis.get_input(output, 0) - edge);
  return taps < 0 ? 0 : get_minimum(taps, axis.taps);
}

INLINE Value divide_by_tap_count(Value sum, Index flat_output, const Geometry& g,
                                 const DivisorBounds& bounds) {
  const Point output = g.pop_point(flat_output, &Axis::outputs);
  decltype(get_real_part(sum)) divisor = 1;
#pragma unroll
  for (int d = 0; d < RANK; ++d)
    divisor *= count_taps_before(g.axes[d], output.indices[d], bounds.stop.indices[d]) -
               count_taps_before(g.axes[d], output.indices[d], bounds.start.indices[d]);
  return sum / divisor;
}

extern "C" __global__ void avg_pool(const Element* __restrict__ x, Element* __restrict__ y,
                                    const Geometry g, const DivisorBounds bounds, const int lanes) {
  LongSum sum;
  for_each_in_window(g, lanes, [&](Offsets offsets) { sum.add(x[offsets.x]); });
  const Value total = sum_over_lanes(sum.get_total(), lanes);
  const Index output = get_task_index(lanes);
  if (output < g.out_size && threadIdx.x % lanes == 0)
    y[output] = divide_by_tap_count(total, output, g, bounds);
}

extern "C" __global__ void avg_pool_grad(const Element* __restrict__ y, Element* __restrict__ x,
                                         const Geometry g, const DivisorBounds bounds) {
  if (get_task_index() >= g.out_size) return;
  LongSum sum;
  for_each_window(g, [&](Offsets offsets) {
    sum.add(divide_by_tap_count(y[offsets.y], offsets.y, g, bounds));
  });
  x[get_task_index()] = sum.get_total();
}
