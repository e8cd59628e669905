// Weight streaming, for locally connected layers at a small batch, which are bound by the
// memory bandwidth. A position's weights are contiguous, so a warp's threads
// take adjacent ones, and each gathers its element of x once for CHANNELS output channels.

#include "geometry.cu"

constexpr int THREADS = 128;

// The position and the output channels of a task.
struct OutputBlock {
  Point output;
  Index channel, group, channels;

  INLINE OutputBlock(const Geometry& g, Index& flat, const Divisor& channel_blocks)
      : output(g.pop_point(flat, &Axis::outputs)),
        channel(pop_digit(flat, channel_blocks) * CHANNELS),
        group(pop_digit(flat, g.groups)),
        channels(g.group_outputs - channel) {}
};

// `lanes` threads share the terms of one sample's sums. Samples are adjacent tasks, so the
// weights come from memory once.
extern "C" __global__ void __launch_bounds__(THREADS)
    forward(const Element* __restrict__ x, const Element* __restrict__ w,
            const Element* __restrict__ bias, Element* __restrict__ y, const Geometry g,
            const Divisor channel_blocks, const Index terms, const int lanes) {
  Index flat = get_task_index(lanes);
  const int lane = threadIdx.x % lanes;
  const Index sample = pop_digit(flat, g.batch);
  const OutputBlock block(g, flat, channel_blocks);
  const bool exists = flat == 0;  // threads past the last task stay for the shuffles

  BlockedSums<CHANNELS, 64> sums;
  for (Index term = lane; exists && term < terms; term += lanes) {
    Index input = term;
    const Point tap = g.pop_point(input, &Axis::taps);
    Offsets offsets = g.get_plane_offsets(sample, block.group, input, block.channel);
    if (!g.locate_product(offsets, block.output, tap)) continue;
    const Value value = x[offsets.x];
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c)
      sums.inner[c] += value * (c < block.channels ? Value(w[offsets.w + c * g.w_output]) : 0);
    sums.count_step();
  }

  const Offset origin = g.get_plane_offsets(sample, block.group, 0, block.channel).y +
                        g.get_offset(block.output, &Axis::y_stride);
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    const Value total = sum_over_lanes(sums.get_total(c), lanes);
    if (exists && lane == 0 && c < block.channels)
      y[origin + c * g.y_channel] =
          total + (bias ? Value(bias[block.group * g.group_outputs + block.channel + c]) : 0);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    kernel_grad(const Element* __restrict__ y, const Element* __restrict__ x,
                Element* __restrict__ w, const Geometry g, const Divisor channel_blocks) {
  Index flat = get_task_index();
  const Point tap = g.pop_point(flat, &Axis::taps);
  const Index input = pop_digit(flat, g.group_inputs);
  const OutputBlock block(g, flat, channel_blocks);
  if (flat > 0) return;

  Value sums[CHANNELS] = {};
  Offsets offsets = g.get_plane_offsets(0, block.group, input, block.channel);
  if (g.locate_product(offsets, block.output, tap))
    for (Index sample = 0; sample < g.batch; ++sample) {
      const Value value = x[offsets.x + sample * g.x_sample];
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c)
        if (c < block.channels)
          sums[c] += value * y[offsets.y + sample * g.y_sample + c * g.y_channel];
    }
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c)
    if (c < block.channels) w[offsets.w + c * g.w_output] = sums[c];
}
