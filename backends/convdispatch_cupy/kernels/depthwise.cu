// Register-tiled sliding window, for groups with too few channels for a GEMM tile: depthwise
// layers, narrow groups, and a network's first layer.
//
// The reuse comes from the window instead. A thread takes a strip of STRIP positions down the
// first axis and a block of TAPS taps along it. Those read only STRIP + TAPS - 1 image elements,
// which it loads once into registers and uses for CHANNELS channels. Under a stride or a dilation,
// strips and tap blocks skip by `output_step` and `tap_step`, which keeps that overlap. A warp's
// threads lie side by side along the last axis, so its loads are contiguous and its weights are one
// read.

#include "geometry.cu"

constexpr int THREADS = 128;
// Blocks that must fit one multiprocessor. Without this bound the compiler spills to fit more.
constexpr int MIN_BLOCKS =
    CHANNELS == 1 ? (sizeof(Value) == 4 ? 5 : 3) : (sizeof(Value) == 4 ? 3 : 1);
constexpr int LINE_LENGTH = STRIP + TAPS - 1;

// How many strips cover the first axis, tap blocks cover its taps, and blocks cover a group's
// channels.
struct Counts {
  Divisor strips, tap_blocks, channel_blocks;
};

// Sets of `length` positions, `count_step` apart, interleave to cover an axis. Returns the start of
// one.
INLINE Index get_interleaved_start(Index index, const Divisor& step, int length) {
  const Index inner = pop_digit(index, step);
  return index * step * length + inner;
}

// An optimization barrier. Without it the compiler recomputes the value for each load.
template <class T>
INLINE void keep_in_register(T& value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) asm volatile("" : "+r"(value));
  else asm("" : "+l"(value));
#endif
}

// Through the read-only cache, which the compiler cannot infer past `keep_in_register`.
template <class T>
INLINE Value load_read_only(const T* address) {
  if constexpr (sizeof(T) == 2) {
    T element;
    element.bits = __ldg(&address->bits);
    return element;
  } else {
    return __ldg(address);
  }
}

// The elements at `first`, `first + step`, ... down the first axis, with zeros outside the image.
// Their offsets are computed once, for all the loads at other channels and other coordinates.
template <int N>
struct Line {
  Value values[N] = {};
  Offset offsets[N];

  // `padded_axis` is that of x, whose padding mode then applies.
  INLINE Line(Index first, Index step, Index size, Offset stride,
              const Axis* padded_axis = nullptr) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Index index =
          padded_axis ? padded_axis->get_source(first + i * step) : first + i * step;
      offsets[i] = is_in_range(index, size) ? index * stride : NO_OFFSET;
      keep_in_register(offsets[i]);
    }
  }
  INLINE bool is_valid(int i) const { return offsets[i] != NO_OFFSET; }
  INLINE void load(const Element* origin) {
    keep_in_register(origin);
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (is_valid(i)) values[i] = load_read_only(origin + offsets[i]);
  }
};

// A strip of CHANNELS result channels, in the forward operation or its transpose.
template <bool TRANSPOSED>
struct Strip {
  BlockedSums<CHANNELS * STRIP, 16> sums;

  // Adds one block of taps. Taps past the kernel are skipped: zero times infinity is not zero.
  INLINE void add(const Line<LINE_LENGTH>& line, Line<TAPS>& weights, const Element* w,
                  Offset channel_stride, Index channels) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      weights.load(w + get_minimum(c, channels - 1) * channel_stride);
#pragma unroll
      for (int t = 0; t < TAPS; ++t)
        if (weights.is_valid(t))
#pragma unroll
          for (int i = 0; i < STRIP; ++i)
            sums.inner[c * STRIP + i] +=
                weights.values[t] * line.values[i + (TRANSPOSED ? TAPS - 1 - t : t)];
    }
    sums.count_step();
  }

  INLINE void store(Element* out, Offset channel_stride, Index channels, const Element* bias,
                    const Line<STRIP>& strip) const {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c, out += channel_stride) {
      if (c > 0 && c >= channels) break;
      const Value bias_value = bias ? Value(bias[c]) : 0;
#pragma unroll
      for (int i = 0; i < STRIP; ++i)
        if (strip.is_valid(i)) out[strip.offsets[i]] = sums.get_total(c * STRIP + i) + bias_value;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    forward(const Element* __restrict__ x, const Element* __restrict__ w,
            const Element* __restrict__ bias, Element* __restrict__ y, const int* condition,
            const Geometry g, const Counts counts, const TaskOrder order) {
  if (is_skipped(condition)) return;
  const Axis& axis = g.axes[0];
  Index flat = order.to_channels_first(get_task_index());
  const Point output = g.pop_point<1>(flat, &Axis::outputs);
  const Index first =
      get_interleaved_start(pop_digit(flat, counts.strips), axis.output_step, STRIP);
  const Index channel = pop_digit(flat, counts.channel_blocks) * CHANNELS;
  const Index group = pop_digit(flat, g.groups), sample = flat,
              channels = g.group_outputs - channel;
  if (sample >= g.batch) return;

  Strip<false> strip;
  for (Index index = 0; index < counts.tap_blocks; ++index) {
    const Index tap = get_interleaved_start(index, axis.tap_step, TAPS);
    Line<TAPS> weights(tap, axis.tap_step, axis.taps, axis.tap_stride);
    Line<LINE_LENGTH> line(axis.get_input(first, tap), axis.output_step * axis.stride, axis.inputs,
                           axis.x_stride, &axis);
    for (Index source = 0; source < g.group_inputs; ++source)
      g.for_each_input<1>(output, g.get_plane_offsets(sample, group, source, channel),
                          [&](Offsets offsets) {
                            line.load(x + offsets.x);
                            strip.add(line, weights, w + offsets.w, g.w_output, channels);
                          });
  }
  strip.store(y + g.get_plane_offsets(sample, group, 0, channel).y +
                  g.get_offset<1>(output, &Axis::y_stride),
              g.y_channel, channels, bias ? bias + group * g.group_outputs + channel : bias,
              {first, axis.output_step, axis.outputs, axis.y_stride});
}

// `input_step` is `output_step * stride`: inputs that far apart are reached by the same taps.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    input_grad(const Element* __restrict__ y, const Element* __restrict__ w,
               const Element* __restrict__ bias, Element* __restrict__ x, const int* condition,
               const Geometry g, const Counts counts, const TaskOrder order,
               const Divisor input_step) {
  if (is_skipped(condition)) return;
  const Axis& axis = g.axes[0];
  Index flat = order.to_channels_first(get_task_index());
  const Point input = g.pop_point<1>(flat, &Axis::inputs);
  const Index first = get_interleaved_start(pop_digit(flat, counts.strips), input_step, STRIP);
  const Index channel = pop_digit(flat, counts.channel_blocks) * CHANNELS;
  const Index group = pop_digit(flat, g.groups), sample = flat, channels = g.group_inputs - channel;
  if (sample >= g.batch) return;

  Strip<true> strip;
  for (Index tap = axis.find_first_tap(first); tap < axis.taps; tap += TAPS * axis.tap_step) {
    const Index first_output = axis.get_output(first, tap) - (TAPS - 1) * axis.output_step;
    Line<TAPS> weights(tap, axis.tap_step, axis.taps, axis.tap_stride);
    Line<LINE_LENGTH> line(first_output, axis.output_step, axis.outputs, axis.y_stride);
    for (Index source = 0; source < g.group_outputs; ++source)
      g.for_each_output<1>(input, g.get_plane_offsets(sample, group, channel, source),
                           [&](Offsets offsets) {
                             line.load(y + offsets.y);
                             strip.add(line, weights, w + offsets.w, g.w_input, channels);
                           });
  }
  strip.store(x + g.get_plane_offsets(sample, group, channel, 0).x +
                  g.get_offset<1>(input, &Axis::x_stride),
              g.x_channel, channels, bias ? bias + group * g.group_inputs + channel : bias,
              {first, input_step, axis.inputs, axis.x_stride});
}

// A warp sums one split of the terms, for one block of taps. A term is one strip in each of
// `samples` samples. The warps of a block take adjacent taps on the other axes, so they find
// one another's loads in the cache.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    kernel_grad(const Element* __restrict__ y, const Element* __restrict__ x,
                Result* __restrict__ w, const int* condition, const Geometry g, const Counts counts,
                const Splits splits, const Index samples) {
  if (is_skipped(condition)) return;
  const Axis& axis = g.axes[0];
  const int lane = threadIdx.x % WARP;
  Index flat = get_task_index(WARP);
  const Point tap = g.pop_point<1>(flat, &Axis::taps);
  const Index first_tap =
      get_interleaved_start(pop_digit(flat, counts.tap_blocks), axis.tap_step, TAPS);
  const Index input = pop_digit(flat, g.group_inputs);
  const Index channel = pop_digit(flat, counts.channel_blocks) * CHANNELS,
              group = pop_digit(flat, g.groups);
  const Index split = flat, channels = g.group_outputs - channel;
  if (split >= splits.count) return;

  BlockedSums<CHANNELS * TAPS, 16> sums;
  for (Index term = splits.get_start(split) + lane; term < splits.get_stop(split); term += WARP) {
    Index rest = term;
    const Point output = g.pop_point<1>(rest, &Axis::outputs);
    const Index first =
        get_interleaved_start(pop_digit(rest, counts.strips), axis.output_step, STRIP);
    Offsets offsets = g.get_plane_offsets(rest * samples, group, input, channel);
    if (!g.locate_product<1>(offsets, output, tap)) continue;
    Line<LINE_LENGTH> line(axis.get_input(first, first_tap), axis.output_step * axis.stride,
                           axis.inputs, axis.x_stride, &axis);
    Line<STRIP> grads(first, axis.output_step, axis.outputs, axis.y_stride);

#pragma unroll 1
    for (Index remaining = get_minimum(samples, g.batch - rest * samples); remaining > 0;
         --remaining) {
      line.load(x + offsets.x);
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        grads.load(y + (offsets.y + get_minimum(c, channels - 1) * g.y_channel));
#pragma unroll
        for (int i = 0; i < STRIP; ++i)
          if (grads.is_valid(i))
#pragma unroll
            for (int t = 0; t < TAPS; ++t)
              sums.inner[c * TAPS + t] += grads.values[i] * line.values[i + t];
      }
      sums.count_step();
      offsets.x += g.x_sample, offsets.y += g.y_sample;
    }
  }

  const Offset origin = split * g.out_size + g.get_plane_offsets(0, group, input, channel).w +
                        g.get_offset<1>(tap, &Axis::tap_stride);
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c)
#pragma unroll
    for (int t = 0; t < TAPS; ++t) {
      const Value total = sum_over_lanes(sums.get_total(c * TAPS + t), WARP);
      const Index own_tap = first_tap + t * axis.tap_step;
      if (lane == 0 && c < channels && own_tap < axis.taps)
        w[origin + c * g.w_output + own_tap * axis.tap_stride] = total;
    }
}
