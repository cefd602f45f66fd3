"""The fused kernel: colour conversion, crop, antialiased resize, jitter and placement, uint8 to uint8.

`reference.py` is the readable definition of the result. Here every loop runs over one contiguous row, so that the
compiler vectorises it, and a row stays in the processor's cache from the first stage to the last.
"""

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint64 as u64

from cotrain.clip import YUV_BITS
from cotrain.compiling import compiled
from cotrain.video.look import BRIGHTNESS, CONTRAST, GREY_WEIGHTS, SATURATION

# Resizing along a row needs scattered loads, which do not vectorise. So R, G and B share one 64-bit word, and one
# multiplication weighs all three: 8 bits of level times 13 bits of weight fill a 21-bit field.
WEIGHT_BITS = 13
_FIELD_BITS = 8 + WEIGHT_BITS
_FIELD_MASK = (1 << _FIELD_BITS) - 1

_GREY_R, _GREY_G, _GREY_B = (f32(weight) for weight in GREY_WEIGHTS)
_ZERO, _WHITE = f32(0), f32(255)
_ROUNDING_SLACK = f32(1e-3)  # levels are truncated; 99.99999 must still give 100


# The row functions allocate nothing, so they can do without reference counts, which would cost a fifth of the time.
_compiled = compiled(fastmath=True, _nrt=False)


@_compiled
def _pack(red: int, green: int, blue: int) -> u64:
    return u64(red) | u64(green) << u64(_FIELD_BITS) | u64(blue) << u64(2 * _FIELD_BITS)


@_compiled
def _level(value: int) -> i32:
    return i32(min(max(i32(value), i32(0)), i32(255)))


@_compiled
def _clamp(value: f32, top: f32) -> f32:
    value = value if value > _ZERO else _ZERO
    return value if value < top else top


@_compiled
def _pack_rgb_row(rgb: np.ndarray, packed: np.ndarray) -> None:
    for x in range(len(rgb) // 3):
        packed[x] = _pack(rgb[3 * x], rgb[3 * x + 1], rgb[3 * x + 2])


@_compiled
def _twice(value: int) -> i32:
    """Two int16 of this value in one word, as a store to every other place would not vectorise."""
    return i32((value & 0xFFFF) | (value << 16))


@_compiled
def _spread_chroma(u: np.ndarray, v: np.ndarray, yuv: np.ndarray, pairs: np.ndarray) -> None:
    """Fill pairs [3, W / 2] with what chroma adds to each channel. Two rows and two columns of luma share it."""
    v_red, u_green, v_green, u_blue = yuv[2], yuv[3], yuv[4], yuv[5]
    red, green, blue = pairs[0], pairs[1], pairs[2]
    for x in range(len(u)):
        cb, cr = i32(u[x]) - 128, i32(v[x]) - 128
        red[x] = _twice(i32(cr * v_red) >> YUV_BITS)
        green[x] = _twice((i32(cb * u_green) >> YUV_BITS) + (i32(cr * v_green) >> YUV_BITS))
        blue[x] = _twice(i32(cb * u_blue) >> YUV_BITS)


@_compiled
def _pack_yuv_row(luma: np.ndarray, shifts: np.ndarray, yuv: np.ndarray, packed: np.ndarray) -> None:
    black, gain = yuv[0], yuv[1]
    red, green, blue = shifts[0], shifts[1], shifts[2]
    for x in range(len(luma)):
        y = i32((luma[x] - black) * gain) >> YUV_BITS
        packed[x] = _pack(_level(y + red[x]), _level(y + green[x]), _level(y + blue[x]))


@_compiled
def _resize_row(packed: np.ndarray, first: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Enlarging takes two taps, and halving four.

    The weights sum to one, so the first pixel needs none: the others add their differences from it. A negative
    difference borrows from the next field, and the sum pays it back.
    """
    second = weights[1]
    if len(weights) == 2:
        for x in range(len(sums)):
            base = packed[first[x]]
            sums[x] = (base << u64(WEIGHT_BITS)) + (packed[first[x] + u64(1)] - base) * second[x]
        return
    third, fourth = weights[2], weights[3]
    for x in range(len(sums)):
        at = first[x]
        base = packed[at]
        near = (packed[at + u64(1)] - base) * second[x] + (packed[at + u64(2)] - base) * third[x]
        sums[x] = (base << u64(WEIGHT_BITS)) + near + (packed[at + u64(3)] - base) * fourth[x]
    for tap in range(4, len(weights)):
        further, shifted = weights[tap], packed[tap:]
        for x in range(len(sums)):
            sums[x] += (shifted[first[x]] - packed[first[x]]) * further[x]


@_compiled
def _unpack_row(sums: np.ndarray, row: np.ndarray) -> None:
    width = len(sums)
    red, green, blue = row[:width], row[width : 2 * width], row[2 * width :]
    for x in range(width):
        red[x] = i32(sums[x] & u64(_FIELD_MASK))
        green[x] = i32(sums[x] >> u64(_FIELD_BITS) & u64(_FIELD_MASK))
        blue[x] = i32(sums[x] >> u64(2 * _FIELD_BITS))


@_compiled
def _blend_rows(ring: np.ndarray, first: int, weights: np.ndarray, row: np.ndarray) -> None:
    taps = len(weights)
    for tap in range(0, taps, 2):
        upper, lower = ring[(first + tap) % taps], ring[(first + tap + 1) % taps]
        a, b = weights[tap], weights[tap + 1]
        if tap == 0:
            for x in range(len(row)):
                row[x] = a * upper[x] + b * lower[x]
        else:
            for x in range(len(row)):
                row[x] += a * upper[x] + b * lower[x]


@_compiled
def _scale_row(row: np.ndarray, factor: f32, offset: f32) -> None:
    for x in range(len(row)):
        row[x] = _clamp(row[x] * factor + offset, _WHITE)


@_compiled
def _saturate_row(red: np.ndarray, green: np.ndarray, blue: np.ndarray, factor: f32) -> None:
    for x in range(len(red)):
        r, g, b = red[x], green[x], blue[x]
        grey = (_GREY_R * r + _GREY_G * g + _GREY_B * b) * (f32(1) - factor)
        red[x] = _clamp(r * factor + grey, _WHITE)
        green[x] = _clamp(g * factor + grey, _WHITE)
        blue[x] = _clamp(b * factor + grey, _WHITE)


@_compiled
def _turn_hue_row(red: np.ndarray, green: np.ndarray, blue: np.ndarray, turns: f32) -> None:
    """A turn of hue keeps the largest and smallest channel. Hue is held times chroma, which saves the division."""
    sixths = f32(6) * (turns - np.floor(turns))
    for x in range(len(red)):
        r, g, b = red[x], green[x], blue[x]
        high = r if r > g else g
        high = high if high > b else b
        low = r if r < g else g
        low = low if low < b else b
        chroma = high - low
        two, four, circle = f32(2) * chroma, f32(4) * chroma, f32(6) * chroma
        hue = (g - b if r == high else two + b - r if g == high else four + r - g) + sixths * chroma
        hue += circle if hue < _ZERO else -circle if hue >= circle else _ZERO
        red[x] = low + _clamp(abs(hue - two - chroma) - chroma, chroma)
        green[x] = low + _clamp(two - abs(hue - two), chroma)
        blue[x] = low + _clamp(two - abs(hue - four), chroma)


@_compiled
def _jitter_row(row: np.ndarray, operation: int, factor: f32, mean_grey: f32) -> None:
    width = len(row) // 3
    if operation == BRIGHTNESS:
        _scale_row(row, factor, _ZERO)
    elif operation == CONTRAST:
        _scale_row(row, factor, (f32(1) - factor) * mean_grey)
    elif operation == SATURATION:
        _saturate_row(row[:width], row[width : 2 * width], row[2 * width :], factor)
    else:
        _turn_hue_row(row[:width], row[width : 2 * width], row[2 * width :], factor)


@_compiled
def _grey_sum(row: np.ndarray) -> f32:
    width = len(row) // 3
    red, green, blue = row[:width], row[width : 2 * width], row[2 * width :]
    total = _ZERO
    for x in range(width):
        total += _GREY_R * red[x] + _GREY_G * green[x] + _GREY_B * blue[x]
    return total


@_compiled
def _write_row(row: np.ndarray, repeat: int, levels: np.ndarray, out: np.ndarray) -> None:
    width = len(row) // 3
    for x in range(len(row)):
        levels[x] = i32(row[x] + _ROUNDING_SLACK)
    red, green, blue = levels[:width], levels[width : 2 * width], levels[2 * width :]
    if repeat == 1:
        for x in range(width):
            out[3 * x], out[3 * x + 1], out[3 * x + 2] = red[x], green[x], blue[x]
    else:
        for x in range(width):
            out[6 * x] = out[6 * x + 3] = red[x]
            out[6 * x + 1] = out[6 * x + 4] = green[x]
            out[6 * x + 2] = out[6 * x + 5] = blue[x]


@compiled(fastmath=True)
def paint(
    pixels: np.ndarray,  # uint8 [stored, bytes], as in Clip
    order: np.ndarray,  # int64 [T]
    height: int,
    width: int,
    yuv: np.ndarray,  # int32 [6] from YuvMatrix.fixed_point, or empty for RGB
    first_row: np.ndarray,  # int64 [h]: the first source row of each output row, crop included
    row_weights: np.ndarray,  # float32 [h, taps], summing to 2 ** -WEIGHT_BITS; taps is even
    first_column: np.ndarray,  # uint64 [w]
    column_weights: np.ndarray,  # uint64 [taps, w], summing to 2 ** WEIGHT_BITS; taps is even
    operations: np.ndarray,  # int64 [n]: the jitter, in order
    factors: np.ndarray,  # float32 [n]
    canvas: np.ndarray,  # uint8 [T, H, 3 * W], written in place
    top: int,
    left: int,
    repeat: int,  # 1, or 2 to double each pixel in width
) -> None:
    """Draw one camera's frames into their rectangle of the canvas."""
    out_height, taps = row_weights.shape
    out_width = len(first_column)
    area, half = height * width, width // 2
    packed = np.zeros(width + len(column_weights), np.uint64)
    pairs = np.empty((3, half), np.int32)
    shifts = pairs.view(np.int16)
    sums = np.empty(out_width, np.uint64)
    ring = np.zeros((taps, 3 * out_width), np.float32)  # the latest source rows, resized in width
    picture = np.empty((out_height, 3 * out_width), np.float32)  # each row holds its red, then green, then blue
    levels = np.empty(3 * out_width, np.uint8)
    start, stop = 3 * left, 3 * (left + out_width * repeat)

    # Contrast needs the whole frame's mean, so it and all that follows it wait for a second pass.
    early = 0
    while early < len(operations) and operations[early] != CONTRAST:
        early += 1

    for t in range(len(order)):
        if t and order[t] == order[t - 1]:
            for y in range(top, top + out_height):
                source, target = canvas[t - 1, y, start:stop], canvas[t, y, start:stop]
                for x in range(len(target)):
                    target[x] = source[x]
            continue
        frame = pixels[order[t]]
        unread, chroma_row, grey = 0, -1, 0.0
        for y in range(out_height):
            for source_row in range(max(unread, first_row[y]), min(first_row[y] + taps, height)):
                if len(yuv) == 0:
                    _pack_rgb_row(frame[3 * source_row * width : 3 * (source_row + 1) * width], packed)
                else:
                    if chroma_row != source_row // 2:
                        chroma_row = source_row // 2
                        u = area + chroma_row * half
                        v = u + area // 4
                        _spread_chroma(frame[u : u + half], frame[v : v + half], yuv, pairs)
                    _pack_yuv_row(frame[source_row * width : (source_row + 1) * width], shifts, yuv, packed)
                _resize_row(packed, first_column, column_weights, sums)
                _unpack_row(sums, ring[source_row % taps])
                unread = source_row + 1
            row = picture[y]
            _blend_rows(ring, first_row[y], row_weights[y], row)
            for index in range(early):
                _jitter_row(row, operations[index], factors[index], _ZERO)
            grey += _grey_sum(row)
        mean_grey = f32(grey / (out_height * out_width))
        for y in range(out_height):
            row = picture[y]
            for index in range(early, len(operations)):
                _jitter_row(row, operations[index], factors[index], mean_grey)
            _write_row(row, repeat, levels, canvas[t, top + y, start:stop])
