// Direct convolution: the three operations by their definitions, for every sharing, rank and dtype.
// Each element of the result has its own threads, and adjacent threads take adjacent
// elements. Nothing is reused except through the caches.

#include "geometry.cu"

extern "C" __global__ void forward(const Element* __restrict__ x, const Element* __restrict__ w,
                                   const Element* __restrict__ bias, Element* __restrict__ y,
                                   const int* condition, const Geometry g, const TaskOrder order) {
  if (is_skipped(condition) || get_task_index() >= g.out_size) return;
  Index flat = order.to_channels_first(get_task_index());
  const Point output = g.pop_point(flat, &Axis::outputs);
  const Index channel = pop_digit(flat, g.group_outputs), group = pop_digit(flat, g.groups),
              sample = flat;

  Value total = g.sum_window(x, w, sample, group, channel, output);
  if (bias) total += bias[group * g.group_outputs + channel];
  y[get_task_index()] = total;
}

extern "C" __global__ void input_grad(const Element* __restrict__ y, const Element* __restrict__ w,
                                      const Element* __restrict__ bias, Element* __restrict__ x,
                                      const int* condition, const Geometry g,
                                      const TaskOrder order) {
  if (is_skipped(condition) || get_task_index() >= g.out_size) return;
  Index flat = order.to_channels_first(get_task_index());
  const Point input = g.pop_point(flat, &Axis::inputs);
  const Index channel = pop_digit(flat, g.group_inputs), group = pop_digit(flat, g.groups),
              sample = flat;

  LongSum sum;
  for (Index source = 0; source < g.group_outputs; ++source)
    g.for_each_output(input, g.get_plane_offsets(sample, group, channel, source),
                      [&](Offsets offsets) { sum.add(y[offsets.y] * w[offsets.w]); });
  Value total = sum.get_total();
  if (bias) total += bias[group * g.group_inputs + channel];
  x[get_task_index()] = total;
}

// A task is one split of one weight's sum, shared among `lanes` threads.
extern "C" __global__ void kernel_grad(const Element* __restrict__ y, const Element* __restrict__ x,
                                       Result* __restrict__ w, const int* condition,
                                       const Geometry g, const Splits splits, const int lanes) {
  if (is_skipped(condition)) return;
  Index flat = get_task_index(lanes);
  const int lane = threadIdx.x % lanes;
  const Point tap = g.pop_point(flat, &Axis::taps);
  const Index input = pop_digit(flat, g.group_inputs);
  const Point phase = g.pop_point(flat, &Axis::phases);
  const Index output = pop_digit(flat, g.group_outputs), group = pop_digit(flat, g.groups),
              split = flat;

  // Threads past the last task have no terms, but stay for the shuffles.
  LongSum sum;
  for (Index term = splits.get_start(split) + lane; term < splits.get_stop(split); term += lanes) {
    Index sample = term;
    const Point position = g.get_position(phase, g.pop_point(sample, &Axis::repeats));
    Offsets offsets = g.get_plane_offsets(sample, group, input, output);
    if (g.locate_product(offsets, position, tap)) sum.add(y[offsets.y] * x[offsets.x]);
  }
  const Value total = sum_over_lanes(sum.get_total(), lanes);
  const Offset weight =
      g.get_plane_offsets(0, group, input, output).w + g.get_weight_offset(tap, phase);
  if (lane == 0 && split < splits.count) w[split * g.out_size + weight] = total;
}
