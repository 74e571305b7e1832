"""The numba type of a register block: `rows` vectors of LANES values, with numpy's operators.

LLVM's vectoriser neither fills 512-bit registers reliably nor keeps a tile of accumulators in them, so
routines say what they mean. Operators broadcast scalars and single rows. A scalar takes the block's
element type, so `x * 2` stays float32; two blocks must have the same element type. Integer
arithmetic wraps, and shift counts must lie below the element's width.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import lower_builtin, models, register_model, type_callable

from lpemu.native.cpu import LANES

INDEX = ir.IntType(32)


class BlockType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, rows: int) -> None:
        self.element, self.rows = element, rows
        super().__init__(f"Block({element}, {rows})")


@register_model(BlockType)
class _BlockModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, block: BlockType) -> None:
        vector = ir.VectorType(manager.lookup(block.element).get_value_type(), LANES)
        super().__init__(manager, block, ir.ArrayType(vector, block.rows))


def splat(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, INDEX(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(INDEX, LANES)(None))


def join(builder: Any, vectors: Sequence[Any]) -> Any:
    block = ir.ArrayType(vectors[0].type, len(vectors))(ir.Undefined)
    for row, vector in enumerate(vectors):
        block = builder.insert_value(block, vector, row)
    return block


def split(context: Any, builder: Any, value: Any, value_type: Any, like: BlockType) -> list[Any]:
    """The vectors of a block or scalar, broadcast to the shape of `like`."""
    if not isinstance(value_type, BlockType):
        return [splat(builder, context.cast(builder, value, value_type, like.element))] * like.rows
    vectors = [builder.extract_value(value, row) for row in range(value_type.rows)]
    return vectors * (like.rows // value_type.rows)


def common_type(*operands: Any) -> BlockType | None:
    """The block type that the operands broadcast to, or None if there is none."""
    blocks = [operand for operand in operands if isinstance(operand, BlockType)]
    if len({block.element for block in blocks}) != 1 or len({block.rows for block in blocks} - {1}) > 1:
        return None
    return max(blocks, key=lambda block: block.rows)


def rowwise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A code generator that applies `emit(builder, element, *vectors)` to each row."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        like = common_type(*signature.args)
        assert like is not None
        operands = [split(context, builder, *pair, like) for pair in zip(values, signature.args, strict=True)]
        return join(builder, [emit(builder, like.element, *row) for row in zip(*operands, strict=True)])

    return generate


def compare(builder: Any, element: Any, sign: str, left: Any, right: Any) -> Any:
    if isinstance(element, types.Float):
        return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, left, right)
    return (builder.icmp_signed if getattr(element, "signed", False) else builder.icmp_unsigned)(
        sign, left, right
    )


def _define_binary(function: Any, emit: Callable[..., Any], result: Any = None) -> None:
    def typer(left: Any, right: Any) -> Any:
        like = common_type(left, right)
        return None if like is None else BlockType(result or like.element, like.rows)

    type_callable(function)(lambda _: typer)
    for scalar in (BlockType, types.Number, types.Boolean):
        lower_builtin(function, BlockType, scalar)(rowwise(emit))
        if scalar is not BlockType:
            lower_builtin(function, scalar, BlockType)(rowwise(emit))


def _define_arithmetic(name: str, on_floats: str, on_signed: str, on_unsigned: str) -> None:
    def emit(builder: Any, element: Any, left: Any, right: Any) -> Any:
        on_integers = on_signed if getattr(element, "signed", False) else on_unsigned
        return getattr(builder, on_floats if isinstance(element, types.Float) else on_integers)(left, right)

    for spelling in (f"__{name}__", f"__i{name}__"):
        _define_binary(getattr(operator, spelling), emit)


def _define_comparison(function: Any, sign: str) -> None:
    _define_binary(
        function, lambda builder, element, *pair: compare(builder, element, sign, *pair), types.boolean
    )


def _define_unary(function: Any, emit: Callable[..., Any]) -> None:
    type_callable(function)(lambda _: lambda value: value if isinstance(value, BlockType) else None)
    lower_builtin(function, BlockType)(rowwise(emit))


def llvm_call(builder: Any, name: str, *vectors: Any) -> Any:
    """Call an elementwise LLVM intrinsic such as `fma`."""
    vector = vectors[0].type
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    callee = builder.module.globals.get(full_name) or ir.Function(
        builder.module, ir.FunctionType(vector, [vector] * len(vectors)), full_name
    )
    return builder.call(callee, vectors)


def _negate(builder: Any, element: Any, vector: Any) -> Any:
    return (
        builder.fneg(vector) if isinstance(element, types.Float) else builder.sub(vector.type(None), vector)
    )


def _absolute(builder: Any, element: Any, vector: Any) -> Any:
    if isinstance(element, types.Float):
        return llvm_call(builder, "fabs", vector)
    negative = builder.icmp_signed("<", vector, vector.type(None))
    return builder.select(negative, _negate(builder, element, vector), vector)


_define_arithmetic("add", "fadd", "add", "add")
_define_arithmetic("sub", "fsub", "sub", "sub")
_define_arithmetic("mul", "fmul", "mul", "mul")
_define_arithmetic("truediv", "fdiv", "", "")
_define_arithmetic("and", "", "and_", "and_")
_define_arithmetic("or", "", "or_", "or_")
_define_arithmetic("xor", "", "xor", "xor")
_define_arithmetic("lshift", "", "shl", "shl")
_define_arithmetic("rshift", "", "ashr", "lshr")
for _function, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_comparison(getattr(operator, _function), _sign)
_define_unary(operator.neg, _negate)
_define_unary(abs, _absolute)
_define_unary(operator.invert, lambda builder, _, vector: builder.not_(vector))
