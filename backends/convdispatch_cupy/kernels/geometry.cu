// A problem's sizes and strides, and the iteration over windows. `_geometry.py` fills these
// structures field by field. Only RANK and PADDING are compiled in, so a new shape compiles
// nothing.

#include "numbers.cu"

enum Padding { ZEROS, REPLICATE, PERIODIC };

// Tap `m` of output `j` reads input `j*stride + m*dilation - pad_before`, with kernel `j % period`.
struct Axis {
  Divisor inputs, outputs, taps, stride, dilation, period;
  // Advancing by `output_step` outputs or by `tap_step` taps reaches the same input.
  Divisor output_step, tap_step;
  // Positions `phase + phases*repeat` share their weights. They are positions of x for the input
  // gradient, and of y otherwise.
  Divisor phases, repeats;
  // The period of the padded input: `inputs` if it is circular, and about twice that if mirrored.
  Divisor padding_period;
  Index pad_before;
  Offset x_stride, y_stride, tap_stride, period_stride;

  INLINE Index get_input(Index output, Index tap) const {
    return output * stride + tap * dilation - pad_before;
  }
  // The input that stands at a padded position. Zero padding stays out of range.
  INLINE Index get_source(Index input) const {
    if (PADDING == ZEROS || is_in_range(input, inputs)) return input;
    if (PADDING == REPLICATE) return input < 0 ? 0 : inputs - 1;
    const Index phase = padding_period.get_remainder(input);
    return phase < inputs ? phase : padding_period - phase - (padding_period == 2 * inputs);
  }
  // The inverse of `get_input`, for a tap that reaches this input. It may lie outside y.
  INLINE Index get_output(Index input, Index tap) const {
    return stride.floor_divide(input + pad_before - tap * dilation);
  }
  // The first tap that reaches this input, or at least `count_taps`. Every `tap_step`-th one
  // follows.
  INLINE Index find_first_tap(Index input) const {
    if (dilation == 1) return stride.get_remainder(input + pad_before);
    for (Index tap = 0; tap < get_minimum(tap_step, taps); ++tap)
      if (stride.get_remainder(input + pad_before - tap * dilation) == 0) return tap;
    return taps;
  }
};

struct Point {
  Index indices[RANK];
};

// The offsets of one product's factors in the three arrays.
struct Offsets {
  Offset x, y, w;
};

struct Geometry {
  Axis axes[RANK];
  Divisor batch, groups, group_inputs, group_outputs;
  Offset x_sample, x_channel, y_sample, y_channel, w_origin, w_group, w_output, w_input;
  Index out_size;

  // Removes the digits of axes FIRST and up from a flat index, where `size` gives their ranges.
  template <int FIRST = 0>
  INLINE Point pop_point(Index& flat, Divisor Axis::* size) const {
    Point point = {};
#pragma unroll
    for (int d = RANK - 1; d >= FIRST; --d) point.indices[d] = pop_digit(flat, axes[d].*size);
    return point;
  }

  // The start of the planes that join a group's `get_input` channel to its `get_output` channel.
  INLINE Offsets get_plane_offsets(Index sample, Index group, Index input, Index output) const {
    const Index x_plane = group * group_inputs + input, y_plane = group * group_outputs + output;
    return {sample * x_sample + x_plane * x_channel, sample * y_sample + y_plane * y_channel,
            w_origin + group * w_group + output * w_output + input * w_input};
  }

  // `from`, advanced along axis `d` to one input, one output and the weight between them.
  INLINE Offsets advance_offsets(Offsets from, int d, Index input, Index output, Index tap) const {
    const Axis& axis = axes[d];
    return {
        from.x + input * axis.x_stride, from.y + output * axis.y_stride,
        from.w + tap * axis.tap_stride + axis.period.get_remainder(output) * axis.period_stride};
  }

  template <int FIRST = 0>
  INLINE Offset get_offset(Point point, Offset Axis::* stride) const {
    Offset sum = 0;
#pragma unroll
    for (int d = FIRST; d < RANK; ++d) sum += point.indices[d] * axes[d].*stride;
    return sum;
  }

  // Visits what one output reads, except zero padding, in row-major order over axes D and up.
  template <int D = 0, class Visit>
  INLINE void for_each_input(Point output, Offsets from, Visit visit) const {
    if constexpr (D == RANK) {
      visit(from);
    } else {
#pragma unroll 1
      for (Index tap = 0; tap < axes[D].taps; ++tap) {
        const Index input = axes[D].get_source(axes[D].get_input(output.indices[D], tap));
        if (is_in_range(input, axes[D].inputs))
          for_each_input<D + 1>(output, advance_offsets(from, D, input, output.indices[D], tap),
                                visit);
      }
    }
  }

  // One output of the forward operation, by its definition.
  INLINE Value sum_window(const Element* x, const Element* w, Index sample, Index group,
                          Index channel, Point output) const {
    LongSum sum;
    for (Index source = 0; source < group_inputs; ++source)
      for_each_input(output, get_plane_offsets(sample, group, source, channel),
                     [&](Offsets offsets) { sum.add(x[offsets.x] * w[offsets.w]); });
    return sum.get_total();
  }

  // Visits the outputs that read one input, over axes D and up.
  template <int D = 0, class Visit>
  INLINE void for_each_output(Point input, Offsets from, Visit visit) const {
    if constexpr (D == RANK) {
      visit(from);
    } else {
      const Axis& axis = axes[D];
      Index tap = axis.find_first_tap(input.indices[D]),
            output = axis.get_output(input.indices[D], tap);
#pragma unroll 1
      for (; tap < axis.taps; tap += axis.tap_step, output -= axis.output_step)
        if (is_in_range(output, axis.outputs))
          for_each_output<D + 1>(input, advance_offsets(from, D, input.indices[D], output, tap),
                                 visit);
    }
  }

  // Advances `offsets` to the product of one output and one tap, over axes FIRST and up, if there
  // is one.
  template <int FIRST = 0>
  INLINE bool locate_product(Offsets& offsets, Point output, Point tap) const {
    bool inside = true;
#pragma unroll
    for (int d = FIRST; d < RANK; ++d) {
      const Index input = axes[d].get_source(axes[d].get_input(output.indices[d], tap.indices[d]));
      inside &= is_in_range(input, axes[d].inputs) & (output.indices[d] < axes[d].outputs);
      offsets = advance_offsets(offsets, d, input, output.indices[d], tap.indices[d]);
    }
    return inside;
  }

  INLINE Point get_position(Point phase, Point repeat) const {
#pragma unroll
    for (int d = 0; d < RANK; ++d) phase.indices[d] += repeat.indices[d] * axes[d].phases;
    return phase;
  }

  // The offset of one weight from the start of its plane.
  INLINE Offset get_weight_offset(Point tap, Point phase) const {
    return get_offset(tap, &Axis::tap_stride) + get_offset(phase, &Axis::period_stride);
  }
};

// Maps a task index in the result's memory order to one in (sample, channel, position) order, so
// that adjacent threads access adjacent elements in either layout. With channels first, both are 1.
struct TaskOrder {
  Divisor channels, positions;

  INLINE Index to_channels_first(Index flat) const {
    const Index channel = pop_digit(flat, channels), position = pop_digit(flat, positions);
    return (flat * channels + channel) * positions + position;
  }
};

// Split-K: a sum is divided into `count` ranges of `length` terms. Range `i` is summed into partial
// result `i`, and `add_splits` adds those in order, which needs no atomics.
struct Splits {
  Index count, length, terms;

  INLINE Index get_start(Index split) const { return get_minimum(split, count) * length; }
  INLINE Index get_stop(Index split) const { return get_minimum(get_start(split) + length, terms); }
};
