"""Floating-point arithmetic, scalar and vector. Which NaN a result is follows the CPU."""

import functools
import math
from collections.abc import Callable

import numpy as np

from lpemu.amdgpu.floats import LAYOUTS, flushed, power_of_two
from lpemu.amdgpu.instructions.integers import RELATIONS, vector_comparison
from lpemu.amdgpu.operands import Operands
from lpemu.amdgpu.table import arithmetic, bits_of, define, inserted, signed_as, value_of
from lpemu.amdgpu.values import Value, fused, intrinsic, larger, smaller, where
from lpemu.native.cpu import LANES, round_up
from lpemu.native.routine import Routine
from lpemu.targets.catalogue import get_target
from lpemu.targets.exp2 import Exp2Job, exp2_of, exp2_routine

_ALL = "{f16,bf16,f32,f64}"


def _type(on: Operands) -> str:
    return on.name.rpartition("_")[2]


def _is_negative(x: Value) -> Value:
    return x.bits.to(f"i{x.width}") < 0


def _exponent_field(x: Value) -> Value:
    return (abs(x).bits >> (23 if x.width == 32 else 52)).to("i32")


def _quiet_bit(x: Value) -> int:
    return 1 << (22 if x.width == 32 else 51)


def _sum(on: Operands, a: Value, b: Value) -> Value:
    # An exact zero is negative when rounding down.
    return -(-a + -b) if on.mode.rounding(_type(on)) == "down" else a + b


def _extreme(on: Operands, a: Value, b: Value, wants_larger: bool) -> Value:
    """−0 lies below +0. The names that end in -imum give a NaN if either is one; the others, if both are."""
    first_wins = (
        (a > b) | (a == b) & _is_negative(b) if wants_larger else (a < b) | (a == b) & _is_negative(a)
    )
    if "imum" in on.name:
        return where((a != a) | (b != b), a + b, where(first_wins, a, b))
    result = where(b != b, where(a != a, a + b, a), where(first_wins, a, b))
    for x in (b, a) if on.arch.is_cdna and on.mode.ieee else ():
        result = where((x != x) & (x.bits & _quiet_bit(x) == 0), a + b, result)
    return result


_least, _most = (functools.partial(_extreme, wants_larger=wants) for wants in (False, True))


def _median(on: Operands, a: Value, b: Value, c: Value) -> Value:
    low = _least(on, a, b)
    return where(
        (a != a) | (b != b) | (c != c), _least(on, low, c), _most(on, low, _least(on, _most(on, a, b), c))
    )


def _scaled(x: Value, exponent: Value) -> Value:
    """x·2^exponent, rounded once. Only the last of the factors can make a float64 subnormal."""
    exponent, result = larger(smaller(exponent.to("i32"), 2200), -2200), x.to("f64")
    for _ in range(2):
        step = where(exponent > 1023, 1023, where(exponent < -1022, -969, exponent.like(0)))
        result, exponent = result * power_of_two(step), exponent - step
    return result * power_of_two(larger(smaller(exponent, 1023), -1022))


def _split(x: Value) -> tuple[Value, Value]:
    """C's frexp."""
    x = x.to("f64")
    is_tiny, is_usual = abs(x) < 2.0**-1022, (abs(x) > 0) & (abs(x) < math.inf)
    normal = where(is_tiny, x * 2.0**64, x)
    mantissa = (normal.bits & ~(0x7FF << 52) | 1022 << 52).view("f64")
    return where(is_usual, mantissa, x), where(
        is_usual, _exponent_field(normal) - 1022 - is_tiny.to("i32") * 64, 0
    )


def _is_of_class(on: Operands, bits: Value, classes: Value) -> Value:
    """Bits 0 and 1 are the signalling and quiet NaNs. From 2 to 9 they run from −Inf to +Inf."""
    mantissa_bits, bias = LAYOUTS[_type(on)]
    magnitude, infinity = bits.field(0, bits.width - 1), 2 * bias + 1 << mantissa_bits
    rank = sum(
        ((magnitude >= least).to("u32") for least in (1 << mantissa_bits, infinity)),
        (magnitude > 0).to("u32"),
    )
    number = where(bits != magnitude, 5 - rank, rank + 6)
    return (
        classes >> where(magnitude > infinity, magnitude.field(mantissa_bits - 1, 1).to("u32"), number) & 1
        != 0
    )


def _division_scale(on: Operands, x: Value, denominator: Value, numerator: Value) -> tuple[Value, Value]:
    """Scales x, which is one of the two, so that no step of a division leaves the normal range.

    The flag says that only one is scaled, so that v_div_fmas must scale the quotient back.
    """
    (mantissa_bits, bias), lift = LAYOUTS[_type(on)], _division_lift(on)
    x, denominator, numerator = (value.to(_type(on)) for value in (x, denominator, numerator))
    least_normal = 2.0 ** (1 - bias)
    is_huge = _exponent_field(numerator) - _exponent_field(denominator) >= 3 * (bias + 1) // 4
    is_tiny = abs(numerator / denominator) < least_normal
    has_tiny_reciprocal = abs(denominator) > 1 / least_normal
    cases = (
        ((numerator == 0) | (denominator == 0), x.like(math.nan), False),
        (is_huge, where(x == denominator, x * lift, x), True),
        (abs(denominator) < least_normal, x * lift, False),
        (has_tiny_reciprocal & is_tiny, where(x == denominator, x / lift, x), True),
        (has_tiny_reciprocal, x / lift, False),
        (is_tiny, where(x == numerator, x * lift, x), True),
        (_exponent_field(numerator) <= mantissa_bits + 1, x * lift, False),
    )
    result, flag = x, is_tiny.like(0)
    for condition, value, flags in reversed(cases):
        result, flag = where(condition, value, result), where(condition, flags, flag)
    return result, flag


def _division_lift(on: Operands) -> float:
    return 2.0**64 if _type(on) == "f32" else 2.0**128


def _division_fma(on: Operands, a: Value, b: Value, c: Value, flag: Value) -> Value:
    """Its sources keep their subnormals in any mode, and a subnormal result is rounded only once."""
    (mantissa_bits, bias), lift = LAYOUTS[_type(on)], _division_lift(on)
    a, b, c = (bits.view(_type(on)) for bits in (a, b, c))
    quotient = fused(a, b, c)
    factor = where(flag, where(_exponent_field(c) > bias, lift, c.like(1 / lift)), 1)
    result, least = quotient * factor, 2.0 ** (1 - bias - mantissa_bits)
    dropped, lost = quotient - result / factor, fused(a, b, c - quotient)
    was_no_tie = (
        (abs(dropped) == least * lift / 2) & (lost != 0) & ((dropped < 0) == (lost < 0)) & (factor < 1)
    )
    return where(was_no_tie, result + intrinsic("copysign", result.like(least), lost), result)


def _division_fixup(on: Operands, quotient: Value, denominator: Value, numerator: Value) -> Value:
    """Where the steps could not give the quotient, it is as IEEE 754 has it."""
    exact = numerator / denominator
    is_usual = (abs(exact) > 0) & (abs(exact) < math.inf)
    return where(is_usual, intrinsic("copysign", quotient, exact), exact)


def _approximate(on: Operands, x: Value, function: Callable[[Value], Value]) -> Value:
    """The transcendental unit has no float32 subnormals, in any mode."""
    if _type(on) != "f32":
        return function(x)
    return flushed(function(flushed(x.to("f32").bits, "f32").view("f32")).to("f32").bits, "f32").view("f32")


def _by_routine(on: Operands, x: Value, routine: Routine, table: np.ndarray) -> Value:
    lanes = round_up(x.lanes, LANES)
    values = on.spilled(x.to("f32").spread(lanes))
    on.call(routine, Exp2Job(values, table), lanes // LANES)
    return on.code.load(values, "f32", x.lanes)


def _exp2(on: Operands, x: Value) -> Value:
    model = exp2_of(get_target(on.arch.name))
    on.rests_on(model.evidence if _type(on) == "f32" else "assumed")
    return _by_routine(on, x, *exp2_routine(model.model))


@define("v_fma_mix_f32{,_bf16} v_fma_mix{lo,hi}_{f16,bf16}")
def _mixed_fma(on: Operands) -> None:
    """op_sel_hi says which sources have 16 bits, and op_sel which half. The sum is rounded to float32 first."""
    half, values = "bf16" if "bf16" in on.name else "f16", []
    for n, shape in enumerate(on.shapes[1:]):
        type = half if on.listed("op_sel_hi")[n] else "f32"
        (bits,) = on.registers(n + 1, 1, type)
        bits = bits if type == "f32" else (bits >> 16 * on.listed("op_sel")[n]).to("u16")
        values.append(value_of(on, signed_as(bits, shape.negated, shape.absolute), type))
    if "mix_" in on.name:
        on.write(0, bits_of(on, fused(*values), "f32"))
    else:
        on.write(
            0, inserted(on.registers(0, 1)[0], bits_of(on, fused(*values), half), 16 * ("hi" in on.name), 16)
        )


def _dot2(on: Operands, a: Value, b: Value, c: Value) -> Value:
    for first in (0, 16):
        x, y = (value_of(on, (bits >> first).to("u16"), _type(on)) for bits in (a, b))
        c = fused(x, y, c)
    return c


arithmetic(f"{{s,v}}_add_{_ALL}", "T = on T T", _sum)
arithmetic(f"{{s,v}}_sub_{_ALL}", "T = on T T", lambda on, a, b: _sum(on, a, -b))
arithmetic(f"v_subrev_{_ALL}", "T = on T T", lambda on, a, b: _sum(on, b, -a))
arithmetic(f"{{s,v}}_mul_{_ALL}", "T = T T", lambda a, b: a * b)
arithmetic(f"{{s,v}}_{{fma,fma_legacy,fmaak,fmamk}}_{_ALL}", "T = T T T", fused)
arithmetic(f"{{s,v}}_fmac_{_ALL}", "T = T T old", fused)
arithmetic(f"v_pk_add_{_ALL}", "pairs T = T T", lambda a, b: a + b)
arithmetic(f"v_pk_mul_{_ALL}", "pairs T = T T", lambda a, b: a * b)
arithmetic(f"v_pk_fma_{_ALL}", "pairs T = T T T", fused)
arithmetic("v_pk_fmac_f16", "pairs T = T T old", fused)
arithmetic("v_dot2_f32_{f16,bf16}", "f32 = on u32 u32 f32", _dot2, "assumed")
arithmetic("v_dot2c_f32_{f16,bf16}", "f32 = on u32 u32 old", _dot2, "assumed")

for _name, _llvm in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "rndne": "rint"}.items():
    arithmetic(f"{{s,v}}_{_name}_{_ALL}", "T = T", functools.partial(intrinsic, _llvm))
arithmetic(
    f"v_fract_{_ALL}",
    "T = on T",
    lambda on, a: where(
        (part := a - intrinsic("floor", a)) > (most := 1 - 2.0 ** -(LAYOUTS[_type(on)][0] + 1)), most, part
    ),
)
arithmetic("v_ldexp_{f32,f64}", "T = T i32", _scaled)
arithmetic("v_ldexp_f16", "T = T i16", _scaled)
arithmetic(f"v_frexp_mant_{_ALL}", "T = T", lambda a: _split(a)[0])
arithmetic("v_frexp_exp_{i32_f32,i32_f64,i16_f16}", "R = T", lambda a: _split(a)[1])
arithmetic("v_div_scale_{f32,f64}", "T mask = on T T T", _division_scale)
arithmetic("v_div_fmas_{f32,f64}", "T = on U U U vcc", _division_fma)
arithmetic("v_div_fixup{,_legacy}_{f16,f32,f64}", "T = on T T T", _division_fixup)

# Only exp2 has a model. The others are rounded correctly here, and are good to about one place on a GPU.
arithmetic(f"v{{,_s}}_exp_{_ALL}", "T = on T", _exp2)
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "rcp{,_iflag}": lambda a: 1 / a,
    "sqrt": lambda a: intrinsic("sqrt", a),
    "rsq": lambda a: 1 / intrinsic("sqrt", a.to("f64")),
}
for _name, _function in _FUNCTIONS.items():
    arithmetic(
        f"v{{,_s}}_{_name}_{_ALL}", "T = on T", functools.partial(_approximate, function=_function), "assumed"
    )
for _name, _routine in {"log": "log2", "tanh": "tanh", "sin": "sin", "cos": "cos"}.items():
    arithmetic(
        f"v{{,_s}}_{_name}_{{f16,bf16,f32}}",
        "T = on T",
        lambda on, a, routine=Routine("lpemu.amdgpu.routines.functions", _routine): _approximate(  # noqa: B008
            on, a, lambda x: _by_routine(on, x, routine, np.zeros(1, np.int32))
        ),
        "assumed",
    )

for _name, _pick in {"min": _least, "max": _most}.items():
    arithmetic(f"{{s,v}}_{_name}{{,_num,imum}}_{_ALL}", "T = on T T", _pick)
    arithmetic(f"v_pk_{_name}{{,_num,imum}}_{_ALL}", "pairs T = on T T", _pick)
    for _packed, _prefix in (("", "v"), ("pairs", "v_pk")):
        arithmetic(
            f"{_prefix}_{_name}{{3,3_num,imum3}}_{_ALL}",
            f"{_packed} T = on T T T",
            lambda on, a, b, c, pick=_pick: pick(on, pick(on, a, b), c),
        )
arithmetic(
    f"v_{{minmax_num,minimummaximum}}_{_ALL}",
    "T = on T T T",
    lambda on, a, b, c: _most(on, _least(on, a, b), c),
)
arithmetic(
    f"v_{{maxmin_num,maximumminimum}}_{_ALL}",
    "T = on T T T",
    lambda on, a, b, c: _least(on, _most(on, a, b), c),
)
arithmetic(f"v_med3{{,_num}}_{_ALL}", "T = on T T T", _median)

_ORDERED = {name: relation for name, relation in RELATIONS.items() if name != "ne"}
_ORDERED |= {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b)}
for _name, _relation in _ORDERED.items():
    for _spelled, _test in (
        (_name, _relation),
        ("u" if _name == "o" else f"n{_name}", lambda a, b, f=_relation: ~f(a, b)),
    ):
        arithmetic(f"s_cmp_{_spelled}_{{f16,f32}}", "scc = T T", _test)
        vector_comparison(_spelled, "{f16,f32,f64}", "T T", _test)
vector_comparison("class", "{f16,f32,f64}", "on U u32", _is_of_class)
