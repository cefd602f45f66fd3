"""The fused kernel: colour conversion, crop, antialiased resize, jitter and placement, uint8 to uint8.

`tests/model_inputs/reference.py` is the readable definition of the result. Here every loop runs over one contiguous
row, so that it vectorises, and a row stays in the processor's cache from the first stage to the last. A row holds its
red, then its green, then its blue.

It is one file because numba notices a change only in the file of the function that it has cached.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model
from numpy import float32 as f32
from numpy import int16 as i16
from numpy import int32 as i32

from cotrain.compiling import compiled
from cotrain.samples.canvas_spec import BRIGHTNESS, CONTRAST, GREY_WEIGHTS, SATURATION
from cotrain.video.frames import YUV_BITS

VECTOR = 16 if "+avx512f" in get_host_cpu_features() else 8  # float32
SHIFTS = 4  # that `load_shifted` gives
LINE_BYTES = 64  # of the processor's cache

_ROUNDING_SLACK = 1e-3  # 99.99999 must still give 100
_IR_VECTOR = ir.VectorType(ir.FloatType(), VECTOR)

_GREY_R, _GREY_G, _GREY_B = (f32(weight) for weight in GREY_WEIGHTS)
_ZERO, _WHITE = f32(0), f32(255)
_LINE = LINE_BYTES // 4  # float32

# All but `paint` allocate nothing, so they can do without reference counts, which would cost a fifth of the time.
# Calls would cost another tenth.
_compiled = compiled(fastmath=True, _nrt=False, forceinline=True)


class _VectorType(types.Type):
    """numba's name for the vector."""


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, _IR_VECTOR)


_vector = _VectorType("float32 vector")


def _address(context: Any, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, at: ir.Value) -> ir.Value:
    first = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(first, [at]), _IR_VECTOR.as_pointer())


@intrinsic
def zeros(typing: Any) -> Any:
    return _vector(), lambda *_: ir.Constant(_IR_VECTOR, None)


@intrinsic
def load(typing: Any, array: types.Array, at: types.Integer) -> Any:
    """`array[at : at + VECTOR]`, of a contiguous float32 array."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load(_address(context, builder, array, *values), align=4)

    return _vector(array, types.intp), build


@intrinsic
def load_shifted(typing: Any, array: types.Array, at: types.Integer) -> Any:
    """`load` at `at` and at each of the next places, SHIFTS in all.

    Only the outer two are read: a load that straddles two cache lines costs more than a shuffle.
    """
    vectors = types.UniTuple(_vector, SHIFTS)

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        places = values[1], builder.add(values[1], values[1].type(SHIFTS - 1))
        first, last = (builder.load(_address(context, builder, array, values[0], at), align=4) for at in places)
        lanes = [*range(VECTOR), *range(2 * VECTOR - SHIFTS + 1, 2 * VECTOR)]
        masks = (ir.VectorType(ir.IntType(32), VECTOR)(lanes[shift : shift + VECTOR]) for shift in range(1, SHIFTS - 1))
        between = [builder.shuffle_vector(first, last, mask) for mask in masks]
        return context.make_tuple(builder, vectors, [first, *between, last])

    return vectors(array, types.intp), build


@intrinsic
def store(typing: Any, array: types.Array, at: types.Integer, vector: _VectorType) -> Any:
    """`array[at : at + VECTOR] = vector`."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, *values[:2]), align=4)

    return types.void(array, types.intp, _vector), build


@intrinsic
def add_product(typing: Any, total: _VectorType, one: _VectorType, other: _VectorType) -> Any:
    """`total + one * other`."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.fadd(values[0], builder.fmul(values[1], values[2], flags=["fast"]), flags=["fast"])

    return _vector(_vector, _vector, _vector), build


def _pixel_store(repeat: int) -> Any:
    @intrinsic
    def store_pixels(
        typing: Any, out: types.Array, at: types.Integer, red: _VectorType, green: _VectorType, blue: _VectorType
    ) -> Any:
        """VECTOR pixels as RGB bytes from `out[at]` on, each `repeat` times. Levels are truncated."""

        def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            words = ir.VectorType(ir.IntType(32), VECTOR)
            packed = words([0] * VECTOR)
            for channel, levels in enumerate(values[2:]):
                whole = builder.fptosi(builder.fadd(levels, _IR_VECTOR([_ROUNDING_SLACK] * VECTOR)), words)
                packed = builder.or_(packed, builder.shl(whole, words([8 * channel] * VECTOR)))
            spaced = builder.bitcast(packed, ir.VectorType(ir.IntType(8), 4 * VECTOR))
            picks = [4 * (pixel // repeat) + channel for pixel in range(VECTOR * repeat) for channel in range(3)]
            pixels = builder.shuffle_vector(spaced, spaced, ir.VectorType(ir.IntType(32), len(picks))(picks))
            address = builder.bitcast(_address(context, builder, out, *values[:2]), pixels.type.as_pointer())
            builder.store(pixels, address, align=1)

        return types.void(out, types.intp, _vector, _vector, _vector), build

    return store_pixels


store_pixels, store_doubled_pixels = _pixel_store(1), _pixel_store(2)


@intrinsic
def stream_line(typing: Any, source: types.Array, out: types.Array, at: types.Integer) -> Any:
    """Copy LINE_BYTES from `source[at]` on, past the cache. `out[at]` must start a line. End with a `fence`."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE_BYTES // 8).as_pointer()
        read = builder.bitcast(_address(context, builder, source, values[0], values[2]), line)
        written = builder.bitcast(_address(context, builder, out, values[1], values[2]), line)
        write = builder.store(builder.load(read, align=1), written, align=LINE_BYTES)
        write.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(source, out, types.intp), build


@intrinsic
def fence(typing: Any) -> Any:
    """Let other cores see what was streamed."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build


@intrinsic
def use_widest(typing: Any) -> Any:
    """Vectorise the calling function's loops with AVX-512 if there is any. On Intel's processors LLVM would not."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's `add` knows only a few

    return types.void(), build


class FrameLayout(NamedTuple):
    """How a frame is stored, and the columns to read: the crop's, and perhaps more."""

    height: int
    width: int
    yuv: np.ndarray  # int32 [6] from YuvMatrix.fixed_point, or empty for RGB
    left: int  # even for YUV
    columns: int  # likewise


class Resize(NamedTuple):
    """To h rows and `width` columns. The columns come in G groups of VECTOR."""

    first_row: np.ndarray  # int64 [h]: the first source row of each output row
    row_weights: np.ndarray  # float32 [h, taps]; taps is even
    width: int
    first_column: np.ndarray  # int64 [G], from FrameLayout.left; above -VECTOR
    column_weights: np.ndarray  # float32 [G, band, VECTOR]: entry [g, k, i] weighs column first_column[g] + k + i


class JitterOperations(NamedTuple):
    operations: np.ndarray  # int64 [n], in order
    factors: np.ndarray  # float32 [n]


class _Scratch(NamedTuple):
    pairs: np.ndarray  # int32 [3, columns / 2]: what chroma adds to each channel
    shifts: np.ndarray  # int16 [3, columns]: the same memory
    ring: np.ndarray  # uint8 [taps, 3 * columns]: the latest source rows
    blended: np.ndarray  # float32 [3 * columns], with margins of zeros for the band to reach into
    picture: np.ndarray  # float32 [h, 3 * G * VECTOR]
    packed: np.ndarray  # uint8 [3 * repeat * G * VECTOR]: a finished row, as the canvas holds it


@_compiled
def _planes(row: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    width = len(row) // 3
    return row[:width], row[width : 2 * width], row[2 * width :]


@_compiled
def _level(value: int) -> i16:
    return i16(min(max(i16(value), i16(0)), i16(255)))


@_compiled
def _min(one: f32, other: f32) -> f32:
    return one if one < other else other


@_compiled
def _max(one: f32, other: f32) -> f32:
    return one if one > other else other


@_compiled
def _clamp(value: f32) -> f32:
    return _min(_max(value, _ZERO), _WHITE)


@_compiled
def _twice(value: int) -> i32:
    """Two int16 of this value in one word, as a store to every other int16 would not vectorise."""
    return i32((value & 0xFFFF) | (value << 16))


@_compiled
def _split_rgb_row(rgb: np.ndarray, row: np.ndarray) -> None:
    red, green, blue = _planes(row)
    for x in range(len(red)):
        red[x], green[x], blue[x] = rgb[3 * x], rgb[3 * x + 1], rgb[3 * x + 2]


@_compiled
def _spread_chroma(u: np.ndarray, v: np.ndarray, yuv: np.ndarray, pairs: np.ndarray) -> None:
    """Two rows and two columns of luma share the result."""
    use_widest()
    v_red, u_green, v_green, u_blue = yuv[2], yuv[3], yuv[4], yuv[5]
    red, green, blue = pairs[0], pairs[1], pairs[2]
    for x in range(len(u)):
        cb, cr = i32(u[x]) - 128, i32(v[x]) - 128
        red[x] = _twice(i32(cr * v_red) >> YUV_BITS)
        green[x] = _twice((i32(cb * u_green) >> YUV_BITS) + (i32(cr * v_green) >> YUV_BITS))
        blue[x] = _twice(i32(cb * u_blue) >> YUV_BITS)


@_compiled
def _convert_yuv_row(luma: np.ndarray, shifts: np.ndarray, yuv: np.ndarray, row: np.ndarray) -> None:
    use_widest()
    black, gain = i16(yuv[0]), i16(yuv[1])
    red, green, blue = _planes(row)
    to_red, to_green, to_blue = shifts[0], shifts[1], shifts[2]
    for x in range(len(luma)):
        # The high half of a 16-bit product, which is one instruction.
        y = i16(i32(i16((luma[x] - black) << (16 - YUV_BITS)) * gain) >> 16)
        red[x], green[x], blue[x] = _level(y + to_red[x]), _level(y + to_green[x]), _level(y + to_blue[x])


@_compiled
def _read_row(frame: np.ndarray, source: FrameLayout, y: int, is_first: bool, scratch: _Scratch) -> None:
    """Into the ring, as RGB."""
    at, row = y * source.width + source.left, scratch.ring[y % len(scratch.ring)]
    if len(source.yuv) == 0:
        _split_rgb_row(frame[3 * at : 3 * (at + source.columns)], row)
        return
    if is_first or y % 2 == 0:
        area, half = source.height * source.width, source.columns // 2
        u = area + (y // 2 * source.width + source.left) // 2
        v = u + area // 4
        _spread_chroma(frame[u : u + half], frame[v : v + half], source.yuv, scratch.pairs)
    _convert_yuv_row(frame[at : at + source.columns], scratch.shifts, source.yuv, row)


@_compiled
def _blend_rows(ring: np.ndarray, first: int, weights: np.ndarray, row: np.ndarray) -> None:
    use_widest()
    taps = len(weights)
    for tap in range(0, taps, 2):
        upper, lower = ring[(first + tap) % taps], ring[(first + tap + 1) % taps]
        a, b = weights[tap], weights[tap + 1]
        if tap == 0:
            for x in range(len(row)):
                row[x] = a * f32(upper[x]) + b * f32(lower[x])
        else:
            for x in range(len(row)):
                row[x] += a * f32(upper[x]) + b * f32(lower[x])


@_compiled
def _add_shifts(total: Any, weights: np.ndarray, first_weight: int, blended: np.ndarray, at: int) -> Any:
    levels = load_shifted(blended, at)
    total = add_product(total, load(weights, first_weight), levels[0])
    total = add_product(total, load(weights, first_weight + VECTOR), levels[1])
    total = add_product(total, load(weights, first_weight + 2 * VECTOR), levels[2])
    return add_product(total, load(weights, first_weight + 3 * VECTOR), levels[3])


@_compiled
def _blend_columns(blended: np.ndarray, columns: int, resize: Resize, band: int, row: np.ndarray) -> None:
    """Neighbouring outputs draw on neighbouring inputs, so a few shifted loads stand in for scattered ones."""
    groups, weights = len(resize.first_column), resize.column_weights
    for group in range(groups):
        red = green = blue = zeros()
        for chunk in range(band // SHIFTS):
            first_weight = (group * band + chunk * SHIFTS) * VECTOR
            at = _LINE + resize.first_column[np.uint64(group)] + chunk * SHIFTS
            red = _add_shifts(red, weights, first_weight, blended, at)
            green = _add_shifts(green, weights, first_weight, blended, at + columns)
            blue = _add_shifts(blue, weights, first_weight, blended, at + 2 * columns)
        store(row, group * VECTOR, red)
        store(row, (groups + group) * VECTOR, green)
        store(row, (2 * groups + group) * VECTOR, blue)


@_compiled
def _resize_row(blended: np.ndarray, columns: int, resize: Resize, row: np.ndarray) -> None:
    band = resize.column_weights.shape[1]
    if band == SHIFTS:  # a slight crop of a view of the slot's size: the usual case, and a constant unrolls
        _blend_columns(blended, columns, resize, SHIFTS, row)
    else:
        _blend_columns(blended, columns, resize, band, row)


@_compiled
def _scale_row(row: np.ndarray, factor: f32, offset: f32) -> None:
    use_widest()
    for x in range(len(row)):
        row[x] = _clamp(row[x] * factor + offset)


@_compiled
def _saturate_row(row: np.ndarray, factor: f32) -> None:
    use_widest()
    red, green, blue = _planes(row)
    for x in range(len(red)):
        r, g, b = red[x], green[x], blue[x]
        grey = (_GREY_R * r + _GREY_G * g + _GREY_B * b) * (f32(1) - factor)
        red[x], green[x], blue[x] = _clamp(r * factor + grey), _clamp(g * factor + grey), _clamp(b * factor + grey)


@_compiled
def _turn_hue_row(row: np.ndarray, turns: f32) -> None:
    """For a sixth of a turn at most. The largest and the smallest level stay, and each channel slides between them.

    A channel that rests at one of them has first to use up its distance from the middle level.
    """
    use_widest()
    red, green, blue = _planes(row)
    sixths = f32(6) * turns
    for x in range(len(red)):
        r, g, b = red[x], green[x], blue[x]
        lower, upper = _min(r, g), _max(r, g)
        low, middle, high = _min(lower, b), _max(lower, _min(upper, b)), _max(upper, b)
        slide = sixths * (high - low)
        rising, falling = middle - slide, middle + slide
        red[x] = _min(_max(f32(2) * r - (falling if g > b else rising), low), high)
        green[x] = _min(_max(f32(2) * g - (falling if b > r else rising), low), high)
        blue[x] = _min(_max(f32(2) * b - (falling if r > g else rising), low), high)


@_compiled
def _jitter_row(row: np.ndarray, jitter: JitterOperations, mean_grey: f32) -> None:
    for index in range(len(jitter.operations)):
        operation, factor = jitter.operations[index], jitter.factors[index]
        if operation == BRIGHTNESS:
            _scale_row(row, factor, _ZERO)
        elif operation == CONTRAST:
            _scale_row(row, factor, (f32(1) - factor) * mean_grey)
        elif operation == SATURATION:
            _saturate_row(row, factor)
        else:
            _turn_hue_row(row, factor)


@_compiled
def _grey_sum(row: np.ndarray) -> f32:
    """Wider vectors would add in another order, and so change a pixel here and there."""
    red, green, blue = _planes(row)
    total = _ZERO
    for x in range(len(red)):
        total += _GREY_R * red[x] + _GREY_G * green[x] + _GREY_B * blue[x]
    return total


@_compiled
def _pack_row(row: np.ndarray, packed: np.ndarray) -> None:
    """Each pixel once, or twice if `packed` has room for that."""
    plane, is_doubled = len(row) // 3, len(packed) > len(row)
    for x in range(0, plane, VECTOR):
        red, green, blue = load(row, x), load(row, plane + x), load(row, 2 * plane + x)
        if is_doubled:
            store_doubled_pixels(packed, 6 * x, red, green, blue)
        else:
            store_pixels(packed, 3 * x, red, green, blue)


@_compiled
def _write_row(packed: np.ndarray, out: np.ndarray) -> None:
    """Past the cache, where it can: a plain write would wait for the canvas to be read, and push out the picture."""
    head = min(-int(out.ctypes.data) % LINE_BYTES, len(out))
    lines = (len(out) - head) // LINE_BYTES * LINE_BYTES
    for at in range(head, head + lines, LINE_BYTES):
        stream_line(packed, out, at)
    for nth in range(len(out) - lines):
        ragged = np.uint64(nth if nth < head else nth + lines)
        out[ragged] = packed[ragged]


@_compiled
def _start_picture(
    frame: np.ndarray, source: FrameLayout, resize: Resize, jitter: JitterOperations, scratch: _Scratch
) -> f32:
    """Resize, and apply jitter that needs no mean. Returns the mean grey; what pads a row is black."""
    height, taps = resize.row_weights.shape
    blended = scratch.blended[_LINE : _LINE + 3 * source.columns]
    unread, grey = -1, 0.0
    for y in range(height):
        first, row = resize.first_row[y], scratch.picture[y]
        for source_row in range(max(unread, first), min(first + taps, source.height)):
            _read_row(frame, source, source_row, source_row != unread, scratch)
            unread = source_row + 1
        _blend_rows(scratch.ring, first, resize.row_weights[y], blended)
        _resize_row(scratch.blended, source.columns, resize, row)
        _jitter_row(row, jitter, _ZERO)
        grey += _grey_sum(row)
    return f32(grey / (height * resize.width))


@_compiled
def _finish_picture(
    scratch: _Scratch, jitter: JitterOperations, mean_grey: f32, rows: np.ndarray, start: int, stop: int
) -> None:
    for y in range(len(rows)):
        _jitter_row(scratch.picture[y], jitter, mean_grey)
        _pack_row(scratch.picture[y], scratch.packed)
        _write_row(scratch.packed, rows[y, start:stop])


@_compiled
def _copy_picture(rows: np.ndarray, copies: np.ndarray, start: int, stop: int) -> None:
    for y in range(len(rows)):
        row, copy = rows[y, start:stop], copies[y, start:stop]
        for x in range(len(row)):
            copy[x] = row[x]


@compiled()
def _aligned_zeros(size: int) -> np.ndarray:
    """float32, from the start of a cache line."""
    memory = np.zeros(size + _LINE, np.float32)
    start = -(np.int64(memory.ctypes.data) // 4) % _LINE
    return memory[start : start + size]


@compiled(fastmath=True)
def paint(
    pixels: np.ndarray,  # uint8 [stored, bytes], as in Clip
    order: np.ndarray,  # int64 [T]
    source: FrameLayout,
    resize: Resize,
    jitter: JitterOperations,
    canvas: np.ndarray,  # uint8 [T, H, 3 * W], written in place
    top: int,
    left: int,
    repeat: int,  # 1, or 2 to double each pixel in width
) -> None:
    """Draw one camera's frames into their rectangle of the canvas."""
    height, taps = resize.row_weights.shape
    groups, band, _ = resize.column_weights.shape
    pairs = np.empty((3, source.columns // 2), np.int32)
    scratch = _Scratch(
        pairs,
        pairs.view(np.int16),
        np.zeros((taps, 3 * source.columns), np.uint8),
        _aligned_zeros(_LINE + 3 * source.columns + band + VECTOR),
        _aligned_zeros(height * 3 * groups * VECTOR).reshape(height, -1),
        np.empty(3 * repeat * groups * VECTOR, np.uint8),
    )
    start, stop = 3 * left, 3 * (left + resize.width * repeat)

    # Contrast needs the whole frame's mean, so it and all that follows it wait for a second pass.
    split = 0
    while split < len(jitter.operations) and jitter.operations[split] != CONTRAST:
        split += 1
    early = JitterOperations(jitter.operations[:split], jitter.factors[:split])
    late = JitterOperations(jitter.operations[split:], jitter.factors[split:])

    for t in range(len(order)):
        rows = canvas[t, top : top + height]
        if t and order[t] == order[t - 1]:
            _copy_picture(canvas[t - 1, top : top + height], rows, start, stop)
        else:
            mean_grey = _start_picture(pixels[order[t]], source, resize, early, scratch)
            _finish_picture(scratch, late, mean_grey, rows, start, stop)
    fence()
