"""Circular correlation of whole tiles by FFT, vectorized along the tile's rows.

Two real tiles are the real and imaginary part of one complex tile, which a real kernel keeps apart.
An *element* is a vector of real parts followed by a vector of imaginary parts. The tile is stored
as *strips*: the elements of one vector of columns, row after row.

1. Each strip is transformed along every axis but the last, with no shuffles.
2. Each group of as many rows as there are lanes is transposed into a *line*, transformed,
   multiplied by the kernel's spectrum, inverted and transposed back, all in the first-level cache.
3. Each strip is inverted.

Decimation in frequency forwards and in time backwards needs no reordering in between. A signal is
folded into rows, with twiddle factors before and after step 2: Bailey's four-step FFT.
"""

from __future__ import annotations

from math import sqrt

from .jit import Kernel, inlined
from .simd import (
    Table,
    Values,
    Vector,
    broadcast,
    get_lane_count,
    load,
    stack_alloc,
    store,
    store_first,
    transpose,
)

#: A job table starts with the strides of the two outer axes in the source, and in the destination.
#: Then come pairs of tiles: the offset of their spectrum, and `TILE_WORDS` for each tile.
HEADER_WORDS = 4
#: A tile's offsets in the source and the destination, and its output count on each of three axes.
TILE_WORDS = 5
PAIR_WORDS = 1 + 2 * TILE_WORDS

_SIN_60 = sqrt(3) / 2
_MAX_LANES = 16


@inlined
def _read(element: Values, twiddle: Values, is_twiddled: bool) -> tuple[Vector, Vector]:
    """The element, times the conjugate of the twiddle factor."""
    real, imaginary = load(element), load(element + get_lane_count(element))
    if is_twiddled:
        cosine, sine = broadcast(twiddle), broadcast(twiddle + 1)
        return real * cosine + imaginary * sine, imaginary * cosine - real * sine
    return real, imaginary


@inlined
def _write(
    element: Values, real: Vector, imaginary: Vector, twiddle: Values, is_twiddled: bool
) -> None:
    if is_twiddled:
        cosine, sine = broadcast(twiddle), broadcast(twiddle + 1)
        real, imaginary = real * cosine - imaginary * sine, imaginary * cosine + real * sine
    store(element, real)
    store(element + get_lane_count(element), imaginary)


@inlined
def _compute_butterfly(
    first: Values, stride: int, radix: int, twiddles: Values, is_inverse: bool, has_twiddles: bool
) -> None:
    before, after = has_twiddles and is_inverse, has_twiddles and not is_inverse
    second, last = first + stride, first + (radix - 1) * stride
    ar, ai = _read(first, twiddles, False)
    br, bi = _read(second, twiddles, before)
    if radix == 2:
        _write(first, ar + br, ai + bi, twiddles, False)
        _write(second, ar - br, ai - bi, twiddles, after)
        return
    cr, ci = _read(first + 2 * stride, twiddles + 2, before)
    if radix == 3:
        sr, si, dr, di = br + cr, bi + ci, (br - cr) * _SIN_60, (bi - ci) * _SIN_60
        _write(first, ar + sr, ai + si, twiddles, False)
        sr, si = ar - sr * 0.5, ai - si * 0.5
    else:
        dr, di = _read(last, twiddles + 4, before)
        ar, ai, sr, si = ar + cr, ai + ci, ar - cr, ai - ci
        br, bi, dr, di = br + dr, bi + di, br - dr, bi - di
        _write(first, ar + br, ai + bi, twiddles, False)
        _write(first + 2 * stride, ar - br, ai - bi, twiddles + 2, after)
    if is_inverse:
        second, last = last, second
    _write(second, sr + di, si - dr, twiddles, after)
    _write(last, sr - di, si + dr, twiddles + 2 * (radix - 2), after)


@inlined
def _compute_stage(
    data: Values, size: int, radix: int, stride: int, run: int, twiddles: Values, is_inverse: bool
) -> None:
    """Butterflies on values `stride` apart. A `run` of values shares its twiddle factors."""
    element = 2 * get_lane_count(data)
    if run == stride == element:
        for block in range(0, size, radix * element):
            _compute_butterfly(data + block, element, radix, twiddles, is_inverse, False)
        return
    block = 0
    while block < size:
        factors, offset, boundary = twiddles, block, block + run
        while offset < block + stride:
            _compute_butterfly(data + offset, stride, radix, factors, is_inverse, True)
            offset += element
            if offset == boundary:
                factors, boundary = factors + 2 * (radix - 1), boundary + run
        block += radix * stride


@inlined
def _transform(data: Values, size: int, stages: Table, twiddles: Values, is_inverse: bool) -> None:
    """A row of `stages` has a radix, a stride, a run length and an offset in `twiddles`."""
    for i in range(0, len(stages), 4):
        row = len(stages) - 4 - i if is_inverse else i
        stride, run, factors = stages[row + 1], stages[row + 2], twiddles + stages[row + 3]
        if stages[row] == 4:
            _compute_stage(data, size, 4, stride, run, factors, is_inverse)
        elif stages[row] == 3:
            _compute_stage(data, size, 3, stride, run, factors, is_inverse)
        else:
            _compute_stage(data, size, 2, stride, run, factors, is_inverse)


@inlined
def _transpose_elements(src: Values, dst: Values, block: Values) -> None:
    lanes = get_lane_count(src)
    for part in range(2):
        for i in range(lanes):
            store(block + i * lanes, load(src + (2 * i + part) * lanes))
        transpose(block)
        for i in range(lanes):
            store(dst + (2 * i + part) * lanes, load(block + i * lanes))


@inlined
def _multiply(line: Values, factors: Values, size: int, is_conjugate: bool) -> None:
    lanes = get_lane_count(line)
    for i in range(0, size, 2 * lanes):
        ar, ai = load(line + i), load(line + (i + lanes))
        br, bi = load(factors + i), load(factors + (i + lanes))
        store(line + i, ar * br + ai * bi if is_conjugate else ar * br - ai * bi)
        store(line + (i + lanes), ai * br - ar * bi if is_conjugate else ai * br + ar * bi)


@Kernel
def correlate_tiles(
    src: Values,
    spectra: Values,
    dst: Values,
    jobs: Table,
    tile: Values,
    line: Values,
    plane_count: int,
    row_count: int,
    width: int,
    strip_stages: Table,
    line_stages: Table,
    twiddles: Values,
    fold_twiddles: Values,
    is_folded: int,
    writes_spectra: int,
) -> None:
    """Tiles have `plane_count` planes of `row_count` rows of `width`.

    With `writes_spectra` it stops after the forward transform, and stores that in `spectra`.
    """
    lanes, block = get_lane_count(src), stack_alloc(src, _MAX_LANES)
    element, strip_count = 2 * lanes, width // lanes
    strip_size, line_size = plane_count * row_count * element, width * element
    pitch = strip_size + element  # So that the strips of one row fall in different cache sets.
    for pair in range(HEADER_WORDS, len(jobs), PAIR_WORDS):
        for plane in range(plane_count):
            for row in range(row_count):
                offset = plane * jobs[0] + row * jobs[1]
                real = src + (jobs[pair + 1] + offset)
                imaginary = src + (jobs[pair + 1 + TILE_WORDS] + offset)
                target = tile + (plane * row_count + row) * element
                for x in range(0, width, lanes):
                    store(target, load(real + x))
                    store(target + lanes, load(imaginary + x))
                    target = target + pitch
        for strip in range(strip_count):
            _transform(tile + strip * pitch, strip_size, strip_stages, twiddles, False)

        for group in range(strip_size // (lanes * element)):
            rows, spectrum = (
                tile + group * lanes * element,
                spectra + (jobs[pair] + group * line_size),
            )
            for strip in range(strip_count):
                _transpose_elements(rows + strip * pitch, line + strip * lanes * element, block)
            if is_folded:
                _multiply(line, fold_twiddles + group * line_size, line_size, False)
            _transform(line, line_size, line_stages, twiddles, False)
            if writes_spectra:
                for i in range(0, line_size, lanes):
                    store(spectrum + i, load(line + i))
                continue
            _multiply(line, spectrum, line_size, True)
            _transform(line, line_size, line_stages, twiddles, True)
            if is_folded:
                _multiply(line, fold_twiddles + group * line_size, line_size, True)
            for strip in range(strip_count):
                _transpose_elements(line + strip * lanes * element, rows + strip * pitch, block)
        if writes_spectra:
            continue

        used_width = min(max(jobs[pair + TILE_WORDS], jobs[pair + 2 * TILE_WORDS]), width)
        for x in range(0, used_width, lanes):
            _transform(tile + x // lanes * pitch, strip_size, strip_stages, twiddles, True)
        for part in range(2):
            job = jobs + (pair + 1 + part * TILE_WORDS)
            for plane in range(job[2]):
                for row in range(job[3]):
                    source = tile + ((plane * row_count + row) * element + part * lanes)
                    target = dst + (job[1] + plane * jobs[2] + row * jobs[3])
                    count = min(job[4] - is_folded * row * width, width)
                    for x in range(0, count, lanes):
                        store_first(target + x, load(source), count - x)
                        source = source + pitch
