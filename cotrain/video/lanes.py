"""What numba cannot say by itself: eight float32 at once, and a prefetch.

These are LLVM's own vectors, which it turns into the instructions of whatever processor it runs on. Nothing here
checks bounds. After an edit, touch `kernel.py`, or numba goes on using what it compiled before.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 8

_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _LanesType(types.Type):
    """numba's name for the vector."""


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        super().__init__(manager, kind, _VECTOR)


_lanes = _LanesType("float32 lanes")


def _address(context: Any, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, at: ir.Value) -> ir.Value:
    first = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(first, [at]), _VECTOR.as_pointer())


@intrinsic
def zeros(typing: Any) -> Any:
    return _lanes(), lambda *_: ir.Constant(_VECTOR, None)


@intrinsic
def load(typing: Any, array: types.Array, at: types.Integer) -> Any:
    """`array[at : at + LANES]`, of a contiguous float32 array."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load(_address(context, builder, array, *values), align=4)

    return _lanes(array, types.intp), build


@intrinsic
def store(typing: Any, array: types.Array, at: types.Integer, lanes: _LanesType) -> Any:
    """`array[at : at + LANES] = lanes`."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, *values[:2]), align=4)

    return types.void(array, types.intp, _lanes), build


@intrinsic
def add_product(typing: Any, total: _LanesType, one: _LanesType, other: _LanesType) -> Any:
    """`total + one * other`."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.fadd(values[0], builder.fmul(values[1], values[2], flags=["fast"]), flags=["fast"])

    return _lanes(_lanes, _lanes, _lanes), build


@intrinsic
def prefetch(typing: Any, array: types.Array, at: types.Integer) -> Any:
    """Start to bring `array[at]` into the cache."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *values), ir.IntType(8).as_pointer())
        arguments = [address, *map(ir.IntType(32), (0, 3, 1))]  # to read, into every level, as data
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind), arguments)

    return types.void(array, types.intp), build
