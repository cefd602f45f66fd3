"""What numba cannot say by itself: a vector of float32, a write past the cache, and the width of a loop's vectors.

These are LLVM's own vectors, which it turns into the instructions of whatever processor it runs on. Nothing here
checks bounds. After an edit, touch `kernel.py`, or numba goes on using what it compiled before.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

VECTOR = 16 if "+avx512f" in get_host_cpu_features() else 8  # float32
SHIFTS = 4  # that `load_shifted` gives
LINE_BYTES = 64  # of the processor's cache

_ROUNDING_SLACK = 1e-3  # 99.99999 must still give 100
_IR_VECTOR = ir.VectorType(ir.FloatType(), VECTOR)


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
