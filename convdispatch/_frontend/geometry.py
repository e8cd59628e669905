"""Spatial sizes: from input to output, and back for a transposed convolution."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .._core.problem import Axis, Shape
from .options import Options, PoolingOptions, expand_padding, expand_per_axis

#: NumPy arrays have at most 64 axes, and a view of all windows takes three for each spatial one.
MAX_RANK = 20
#: The limit on a stride, a padding or a window's span, which keeps all positions within int64.
MAX_DISTANCE = 2**48


def _get_margins(
    padding: str | tuple[int, int], size: int, span: int, stride: int
) -> tuple[int, int]:
    """The padding before and after an input of `size`."""
    if not isinstance(padding, str):
        return padding
    if padding == "same":
        total = max((size - 1) // stride * stride + span - size, 0)
        return total // 2, total - total // 2
    return {"valid": (0, 0), "full": (span - 1, span - 1), "causal": (span - 1, 0)}[padding]


def _expand_options(
    options: Options | PoolingOptions, kernel_size: Shape
) -> list[tuple[int, int, str | tuple[int, int]]]:
    """Each axis's stride, dilation and padding."""
    if (rank := len(kernel_size)) > MAX_RANK:
        raise ValueError(f"there are {rank} spatial axes, but the limit is {MAX_RANK}")
    strides = expand_per_axis("stride", options.stride, rank)
    dilations = expand_per_axis("dilation", options.dilation, rank)
    paddings = expand_padding(options.padding, rank)
    distances = {
        "stride": strides,
        "dilation": [max(k - 1, 1) * d for k, d in zip(kernel_size, dilations, strict=True)],
        "padding": [abs(n) for pair in paddings if not isinstance(pair, str) for n in pair],
    }
    for name, values in distances.items():
        if any(value > MAX_DISTANCE for value in values):
            raise ValueError(
                f"{name} is {getattr(options, name)}, but a stride, a padding and a window's "
                "span must each be at most 2**48"
            )
    return list(zip(strides, dilations, paddings, strict=True))


def _iter_axes(
    input_size: Shape, kernel_size: Shape, options: Options | PoolingOptions
) -> Iterator[tuple[Axis, int]]:
    """Each axis of a sliding window, and the padding that was requested after its input."""
    is_pooling = isinstance(options, PoolingOptions)
    ceil_mode = getattr(options, "ceil_mode", False)
    for i, (stride, dilation, padding) in enumerate(_expand_options(options, kernel_size)):
        size, taps = input_size[i], kernel_size[i]
        span = (taps - 1) * dilation + 1
        before, after = _get_margins(padding, size, span, stride)
        outputs = (before + size + after - span + (stride - 1) * ceil_mode) // stride + 1
        if ceil_mode and outputs > 1 and (outputs - 1) * stride >= before + size + min(after, 0):
            outputs -= 1  # As in PyTorch, the last window has to start on the input.
        if outputs < 1:
            noun = "window" if is_pooling else "kernel"
            raise ValueError(
                f"on spatial axis {i} the {noun} spans {span} ({taps} taps, dilation {dilation}), "
                f"which is wider than the padded input ({size} with padding {(before, after)}); "
                f"pad more, as with padding='same', or use a smaller {noun}"
            )
        yield Axis(size, outputs, taps, stride, dilation, before), after


def resolve_forward_axes(
    input_size: Shape, kernel_size: Shape, options: Options
) -> tuple[Axis, ...]:
    """The axes of the convolution that reads `input_size`."""
    return tuple(axis for axis, _ in _iter_axes(input_size, kernel_size, options))


def resolve_pooling_axes(
    input_size: Shape, window: Shape, options: PoolingOptions
) -> list[tuple[Axis, int]]:
    """Each axis of a pooling, and the padding that was requested after its input."""
    axes = []
    for i, (axis, after) in enumerate(_iter_axes(input_size, window, options)):
        if after < 0 and axis.after > after:  # The last window must not read cropped inputs.
            axis = replace(axis, input_size=axis.input_size + after)
        last_start = (axis.output_size - 1) * axis.stride - axis.before
        overlaps_input = axis.span > axis.before and last_start < axis.input_size
        if overlaps_input and axis.dilation > axis.input_size:
            overlaps_input = axis.taps_within(0, axis.input_size).min() > 0
        if not overlaps_input:
            raise ValueError(
                f"padding is {options.padding!r}, which leaves a window on spatial axis {i} wholly "
                f"in padding ({window[i]} taps, dilation {axis.dilation}, {input_size[i]} inputs); "
                "pad less"
            )
        axes.append((axis, after))
    return axes


def resolve_transposed_axes(
    y_size: Shape, kernel_size: Shape, options: Options, grad_size: Shape | None
) -> tuple[Axis, ...]:
    """The axes of the convolution that writes `y_size`, which `conv_transpose` transposes.

    `options` has a padding mode for each axis. The size that it reads is set by the options,
    or else by a gradient's `grad_size`.
    """
    rank = len(kernel_size)
    extras = expand_per_axis("output_padding", options.output_padding, rank, minimum=0)
    requested = None
    if options.output_size is not None:
        requested = expand_per_axis("output_size", options.output_size, rank)

    axes = []
    for i, (stride, dilation, padding) in enumerate(_expand_options(options, kernel_size)):
        outputs, span = y_size[i], (kernel_size[i] - 1) * dilation + 1
        if any(extras) and (requested or padding == "same"):
            raise ValueError(
                f"output_padding is {options.output_padding}, but "
                f"{'output_size' if requested else 'padding=same'} already sets the size; drop one"
            )
        min_size = (outputs - 1) * stride + 1
        if padding != "same":
            min_size += span - 1 - sum(_get_margins(padding, 0, span, stride))
        is_plain = options.sharing == "shared" and options.padding_mode[i] == "zeros"
        size_count = max(stride, dilation) if is_plain and not isinstance(padding, str) else stride

        if requested:
            name, size, size_count = "output_size", requested[i], stride
        elif grad_size and not any(extras):
            name, size = "grad", grad_size[i]
        elif extras[i] >= size_count:
            raise ValueError(
                f"output_padding is {options.output_padding}, but on spatial axis {i} it must be "
                f"less than {size_count}, the {'stride' if size_count == stride else 'dilation'}"
            )
        else:
            name, size = "", outputs * stride if padding == "same" else min_size + extras[i]
        if not min_size <= size < min_size + size_count:
            raise ValueError(
                f"{name} has length {size} on spatial axis {i}, but with these options only "
                f"{max(min_size, 1)} to {min_size + size_count - 1} go with y's length of {outputs}"
            )
        if size < 1:
            raise ValueError(
                f"padding {options.padding!r} leaves the result a length of {size} on spatial axis "
                f"{i}; it is cut off a transposed convolution's result, so use less"
            )
        before = _get_margins(padding, size, span, stride)[0]
        axes.append(Axis(size, outputs, kernel_size[i], stride, dilation, before))
    return tuple(axes)
