"""AMD's matrix cores: CDNA 1 to 4, RDNA 3 and 4, and gfx1250."""

from dataclasses import replace

from lpemu.targets.record import Conversions, Exp2, Target, Unit
from lpemu.targets.rules import AdderTree, AlignedSum, ExactSum, FmaChain, LateC, OnesComplementPairs

_OCP_FP8 = ("e4m3fn", "e5m2")
_FNUZ_FP8 = ("e4m3fnuz", "e5m2fnuz")
_NARROW = (*_OCP_FP8, "e2m3", "e3m2", "e2m1")
_MMA_SIM = "MMA-Sim (Xie et al.); its captures are not public"
_EMULATOR = "the order of AMD's emulator, rocjitsu; no silicon data is public"
_RDNA_OPERAND_NAN = 0xFFC00A3D
_INVALID = 0xFFC00000

_RDNA_EXP2 = Exp2("rdna", "measured", "AMD's model and its checksums of gfx1100 and gfx1201")
_INHERITED_EXP2 = Exp2("rdna", "assumed", "RDNA's model; no capture of this chip is public")


def _each(unit: Unit, *formats: str) -> tuple[Unit, ...]:
    """Formats that one rule serves, but never mixed."""
    return tuple(replace(unit, formats=(format,)) for format in formats)


_CHAIN = Unit(
    _NARROW,
    FmaChain(),
    "assumed",
    _EMULATOR,
    partial_k=32,
    scaling="a_then_b",
    scale_formats=("e8m0", "ue4m3", "ue5m3"),
)
_CDNA1 = Unit(("fp16",), ExactSum(4), "published", _MMA_SIM, negative_zero=True)
_CDNA2 = Unit(("fp16",), AdderTree(4), "published", _MMA_SIM, subnormal_operands="positive_zero")
_FLOAT32 = Unit(("fp32",), FmaChain(), "published", _MMA_SIM)

_CDNA3_RULE = AlignedSum(8, 24, rounding="nearest_even", late_c=LateC(total_bits=31), products_overflow=True)
_CDNA3_FP8_RULE = replace(
    _CDNA3_RULE, step=16, groups=2, interleaved=True, late_c=LateC(c_drop=25, total_bits=31)
)
_CDNA3 = Unit(
    ("fp16",), _CDNA3_RULE, "measured", "AMD's captures of MI300X", negative_zero=True, nan=_INVALID
)

_CDNA4_MODEL = "AMD's model, which it calibrated on an MI350X"
_CDNA4_FP8_RULE = AlignedSum(
    16, 13, rounding="nearest_even", late_c=LateC(c_drop=25, total_bits=31, join_bits=24), groups=2
)
_CDNA4_FP4_RULE = replace(_CDNA4_FP8_RULE, step=32, groups=4)
_CDNA4 = Unit(
    ("fp16",),
    _CDNA3_RULE,
    "measured",
    f"{_CDNA4_MODEL}, and the few captured rows in its tests",
    nan=_INVALID,
)
# A step is twice as long where both operands have fewer than 8 bits.
_CDNA4_WITHOUT_ROWS = (
    Unit(("e2m3", "e3m2", "e2m1"), _CDNA4_FP4_RULE, "published", _CDNA4_MODEL, nan=_INVALID),
    Unit(_NARROW, _CDNA4_FP8_RULE, "published", _CDNA4_MODEL, nan=_INVALID),
)

_RDNA3 = Unit(
    ("fp16",),
    OnesComplementPairs(),
    "measured",
    "AMD's captures of v_dot2 on a W7900; WMMA as a chain of those is AMD's account",
    flush_sums=True,
    nan=_INVALID,
    operand_nan=_RDNA_OPERAND_NAN,
)
_RDNA4_RULE = AlignedSum(
    4, 24, "down", "nearest_even", late_c=LateC(merge_groups=False, sum_bits=26, c_drop=24), groups=2
)
_RDNA4 = Unit(
    ("fp16",),
    _RDNA4_RULE,
    "measured",
    "AMD's captures of an R9700",
    nan=_INVALID,
    operand_nan=_RDNA_OPERAND_NAN,
)
_RDNA4_FP8 = replace(_RDNA4, formats=_OCP_FP8, rule=replace(_RDNA4_RULE, step=8), nan=_RDNA_OPERAND_NAN)
_RDNA4_CONVERSIONS = Conversions(_OCP_FP8, "published", "AMD's emulator, from captures")
_WAVE32_ORDER = (0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15)

AMD_TARGETS = (
    Target(
        "gfx1250",
        (
            _CHAIN,
            *_each(_CHAIN, "fp16", "bf16"),
            *(replace(_CHAIN, partial_k=n, scale_block=n) for n in (32, 16)),
        ),
        _INHERITED_EXP2,
        Conversions(_OCP_FP8, "assumed", "AMD's emulator"),
        "AMD MI450",
        small_scales_need_fp4=True,
    ),
    Target(
        "gfx950",
        (
            replace(_CDNA4, formats=_OCP_FP8, rule=_CDNA4_FP8_RULE),
            replace(_CDNA4, formats=("e2m3",), rule=_CDNA4_FP4_RULE),
            *_each(_CDNA4, "fp16", "bf16"),
            *(replace(unit, scale_block=block) for block in (None, 32) for unit in _CDNA4_WITHOUT_ROWS),
        ),
        Exp2("rdna", "published", _CDNA4_MODEL),
        Conversions(_OCP_FP8, "published", "AMD's ISA pseudocode"),
        "AMD CDNA4 (MI350)",
    ),
    Target(
        "gfx942",
        (
            replace(_CDNA3, formats=_FNUZ_FP8, rule=_CDNA3_FP8_RULE),
            *_each(_CDNA3, "fp16", "bf16"),
            replace(_CDNA3, formats=("tf32",), rule=replace(_CDNA3_RULE, step=4)),
        ),
        _INHERITED_EXP2,
        Conversions(_FNUZ_FP8, "assumed", "AMD's emulator"),
        "AMD CDNA3 (MI300)",
    ),
    Target(
        "gfx90a", (*_each(_CDNA2, "fp16", "bf16"), _FLOAT32), _INHERITED_EXP2, description="AMD CDNA2 (MI200)"
    ),
    Target(
        "gfx908",
        (_CDNA1, replace(_CDNA1, formats=("bf16",), rule=ExactSum(2)), _FLOAT32),
        _INHERITED_EXP2,
        description="AMD CDNA1 (MI100)",
    ),
    Target(
        "gfx1201",
        (_RDNA4_FP8, *_each(_RDNA4, "fp16", "bf16")),
        _RDNA_EXP2,
        _RDNA4_CONVERSIONS,
        "AMD RDNA4, consuming k in rising order",
    ),
    Target(
        "gfx1201-wave32",
        (_RDNA4_FP8, *_each(replace(_RDNA4, order=_WAVE32_ORDER), "fp16", "bf16")),
        _RDNA_EXP2,
        _RDNA4_CONVERSIONS,
        "AMD RDNA4 in wave32, with k = 0 to 7 in lanes 0 to 15",
    ),
    Target(
        "gfx1100",
        (_RDNA3, replace(_RDNA3, formats=("bf16",), subnormal_operands="signed_zero")),
        _RDNA_EXP2,
        description="AMD RDNA3",
    ),
)
