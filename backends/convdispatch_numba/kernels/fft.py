"""A batched complex FFT with a separate signal in each lane, so that it needs no shuffles.

A tile of `n` points takes `n` products where the direct sum takes one per output and tap. The
products at each frequency are one GEMM: M is the tile pairs, N the destination channels and K the
source channels, each of the last two twice, for the real and imaginary parts.

Lines are transformed by mixed-radix decimation in frequency. The first stage reads the source and
the last writes the destination in natural order, so only those between pass through scratch, as
(real, imaginary) pairs of vectors. Swapping the two parts on both sides gives the inverse.
"""

from __future__ import annotations

from math import sqrt

from .jit import Kernel, inlined
from .simd import Table, Values, Vector, broadcast, get_lane_count, load, store, zeros

#: Instead of an offset: this part is read as zero, or is not stored.
ABSENT = -(2**62)

#: The fields of a pass: the count and the strides of its lines and of their values, the size of its
#: transform, a multiple of 4, its last radix, and then each last butterfly's first frequency.
LINE_COUNT, SRC_LINE_STRIDE, SRC_COUNT, SRC_STRIDE = range(4)
DST_LINE_STRIDE, DST_COUNT, DST_STRIDE, SIZE, LAST_RADIX, FREQUENCIES = range(4, 10)

_SIN_60 = sqrt(3) / 2

type Complex = tuple[Vector, Vector]
#: A line's real and imaginary parts, the count of values that each has, and their stride.
type Line = tuple[Values, Values, int, int, int]


@inlined
def _load_pair(address: Values) -> Complex:
    return load(address), load(address + get_lane_count(address))


@inlined
def _store_pair(address: Values, value: Complex) -> None:
    store(address, value[0])
    store(address + get_lane_count(address), value[1])


@inlined
def _rotate(value: Complex, twiddle: Values) -> Complex:
    cosine, sine = broadcast(twiddle), broadcast(twiddle + 1)
    return value[0] * cosine - value[1] * sine, value[0] * sine + value[1] * cosine


@inlined
def _compute_dft2(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


@inlined
def _compute_dft3(a: Complex, b: Complex, c: Complex) -> tuple[Complex, Complex, Complex]:
    total, difference = _compute_dft2(b, c)
    re, im = a[0] - total[0] * 0.5, a[1] - total[1] * 0.5
    u, v = difference[1] * _SIN_60, difference[0] * _SIN_60
    return (a[0] + total[0], a[1] + total[1]), (re + u, im - v), (re - u, im + v)


@inlined
def _compute_dft4(a: Complex, b: Complex, c: Complex, d: Complex) -> tuple[Complex, ...]:
    (a, c), (b, d) = _compute_dft2(a, c), _compute_dft2(b, d)
    first, third = _compute_dft2(a, b)
    return first, (c[0] + d[1], c[1] - d[0]), third, (c[0] - d[1], c[1] + d[0])


@inlined
def _store_dft4(
    dst: Values, stride: int, values: tuple[Complex, ...], twiddles: Values, index: int
) -> None:
    a, b, c, d = _compute_dft4(values[0], values[1], values[2], values[3])
    if index:
        b, c = _rotate(b, twiddles + index), _rotate(c, twiddles + 2 * index)
        d = _rotate(d, twiddles + 3 * index)
    _store_pair(dst, a)
    _store_pair(dst + stride, b)
    _store_pair(dst + 2 * stride, c)
    _store_pair(dst + 3 * stride, d)


@inlined
def _read_value(src: Line, index: int) -> Complex:
    real, imaginary, real_count, imaginary_count, stride = src
    return (
        load(real + index * stride) if index < real_count else zeros(real),
        load(imaginary + index * stride) if index < imaginary_count else zeros(real),
    )


@inlined
def _write_value(dst: Line, index: int, value: Complex, mode: tuple[float, int, int]) -> None:
    (real, imaginary, real_count, imaginary_count, stride), (scale, negated, accumulates) = (
        dst,
        mode,
    )
    if index < real_count:
        address, part = real + index * stride, value[0] * scale
        store(address, part + load(address) if accumulates else part)
    if index < imaginary_count:
        address, part = imaginary + index * stride, value[1] * scale
        store(address, part + load(address) if accumulates else part)
        if negated:
            store(address + negated, zeros(real) - part)


@inlined
def _transform_line(
    src: Line, dst: Line, plan: Table, twiddles: Values, line: Values, mode: tuple[float, int, int]
) -> None:
    pair, size, last_radix = 2 * get_lane_count(line), plan[SIZE], plan[LAST_RADIX]
    span, twiddle_stride = size >> 2, 8
    for i in range(span):
        a, b = _read_value(src, i), _read_value(src, i + span)
        c, d = _read_value(src, i + 2 * span), _read_value(src, i + 3 * span)
        _store_dft4(line + i * pair, span * pair, (a, b, c, d), twiddles, 2 * i)

    while span > last_radix:
        shift = 1 if span == 2 * last_radix else 2
        stride, first = (span >> shift) * pair, 0
        while first < size:
            for i in range(span >> shift):
                address = line + (first + i) * pair
                a, b = _load_pair(address), _load_pair(address + stride)
                if shift == 2:
                    c, d = _load_pair(address + 2 * stride), _load_pair(address + 3 * stride)
                    _store_dft4(address, stride, (a, b, c, d), twiddles, i * twiddle_stride)
                else:
                    a, b = _compute_dft2(a, b)
                    _store_pair(address, a)
                    _store_pair(address + stride, _rotate(b, twiddles + i * twiddle_stride))
            first += span
        span, twiddle_stride = span >> shift, twiddle_stride << shift

    count = len(plan) - FREQUENCIES
    for i in range(count):
        address, frequency = line + i * last_radix * pair, plan[FREQUENCIES + i]
        a, b = _load_pair(address), _load_pair(address + pair)
        if last_radix == 2:
            a, b = _compute_dft2(a, b)
        else:
            c = _load_pair(address + 2 * pair)
            if last_radix == 3:
                a, b, c = _compute_dft3(a, b, c)
            else:
                a, b, c, d = _compute_dft4(a, b, c, _load_pair(address + 3 * pair))
                _write_value(dst, frequency + 3 * count, d, mode)
            _write_value(dst, frequency + 2 * count, c, mode)
        _write_value(dst, frequency, a, mode)
        _write_value(dst, frequency + count, b, mode)


@inlined
def _view_pairs(base: Values, count: int, stride: int) -> Line:
    return base, base + get_lane_count(base), count, count, stride


@inlined
def _view_parts(base: Values, offsets: Table, count: int, stride: int) -> Line:
    real, imaginary = offsets[0], offsets[1]
    return (
        base + real,
        base + imaginary,
        count * (real != ABSENT),
        count * (imaginary != ABSENT),
        stride,
    )


@inlined
def _shift_line(line: Line, offset: int) -> Line:
    return line[0] + offset, line[1] + offset, line[2], line[3], line[4]


@Kernel
def transform_tiles(
    src: Values,
    dst: Values,
    tiles: Table,
    width: int,
    first_pass: Table,
    first_twiddles: Values,
    last_pass: Table,
    last_twiddles: Values,
    line: Values,
    intermediate: Values,
    divisor: int = 1,
    negated_offset: int = 0,
    accumulates: int = False,
) -> None:
    """A row of `tiles` is the offsets of the real and imaginary parts in `src`, then in `dst`.

    One vector of one tile goes through both passes at a time, so that it stays in cache. With one
    axis, `first_pass` is empty. Unless `negated_offset` is 0, the negated imaginary part is stored
    too, so many elements further on.
    """
    lanes, first_index = get_lane_count(src), int(len(first_pass) == 0)
    for tile in range(0, len(tiles), 4):
        for lane in range(0, width, lanes):
            for index in range(first_index, 2):
                plan, twiddles = (
                    (last_pass, last_twiddles) if index else (first_pass, first_twiddles)
                )
                src_tile = _view_pairs(intermediate, plan[SRC_COUNT], plan[SRC_STRIDE])
                dst_tile, mode = (
                    _view_pairs(intermediate, plan[DST_COUNT], plan[DST_STRIDE]),
                    (1.0, 0, 0),
                )
                if index == first_index:
                    src_tile = _view_parts(
                        src + lane, tiles + tile, plan[SRC_COUNT], plan[SRC_STRIDE]
                    )
                if index:
                    dst_tile = _view_parts(
                        dst + lane, tiles + (tile + 2), plan[DST_COUNT], plan[DST_STRIDE]
                    )
                    mode = 1.0 / divisor, negated_offset, accumulates
                for i in range(plan[LINE_COUNT]):
                    src_line = _shift_line(src_tile, i * plan[SRC_LINE_STRIDE])
                    dst_line = _shift_line(dst_tile, i * plan[DST_LINE_STRIDE])
                    _transform_line(src_line, dst_line, plan, twiddles, line, mode)
