"""The attention recipes that have names."""

from lpemu.core.recipe import Case
from lpemu.kinds.attention.recipe import FLASH_MATH, AttentionRecipe
from lpemu.targets.catalogue import TARGETS

_FROM_SOURCE = "for no shape: read from CK's source, with the fusions that clang chose for like expressions"
_DESCALED = ["pt", "ph", "bs", "mx"]

CK_GFX1250 = AttentionRecipe(
    name="ck-gfx1250",
    target=TARGETS["gfx1250"],
    description="Composable Kernel's qr_tdm pipeline",
    evidence="assumed",
    confirmed=_FROM_SOURCE,
    cases=(
        Case({"max_bits": 8}, {"row_tile": 64, "key_tile": 128}),
        Case({"max_bits": 8, "descales": _DESCALED}, {"p_scaling": "group"}),
        Case({"min_queries": 2048}, {"row_tile": 128}),
    ),
)

CK_GFX950 = AttentionRecipe(
    name="ck-gfx950",
    target=TARGETS["gfx950"],
    description="Composable Kernel's qr and qr_async pipelines",
    evidence="assumed",
    confirmed=f"{_FROM_SOURCE}; the order of the row sum is inferred from the 32×32 MFMA layout",
    row_tile=128,
    q_block_descale="scores",
    v_block_descale="per_tile",
    sum_run=4,
    p_tiny_scale=0,
    finish="reciprocal",
    cases=(
        Case({"max_dim": 64}, {"key_tile": 64}),
        Case({}, {"key_tile": 128}),
        Case({"descales": "none"}, {"lazy_rescale": 8}),
        Case({}, {"lazy_rescale": 0}),
        Case({"max_bits": 8, "descales": ["pt", "ph"]}, {"p_scaling": "fixed"}),
        Case({"max_bits": 8, "descales": "bs"}, {"p_scaling": "offset"}),
        Case({"descales": "mx"}, {"p_scaling": "group"}),
    ),
)
CK_GFX942 = CK_GFX950.replace(
    name="ck-gfx942",
    target=TARGETS["gfx942"],
    description=f"{CK_GFX950.description}, which truncate to bf16 here",
    confirmed=CK_GFX950.confirmed,
    cases=(
        Case({"format": "bf16"}, {"p_rounding": "toward_zero"}),
        Case({"out_format": "bf16"}, {"out_rounding": "toward_zero"}),
        *CK_GFX950.cases,
    ),
)

_CONFIRMED_FLASH = {
    "max_dim": 256,
    "same_dims": True,
    "descales": "none",
    "mask": ["none", "causal"],
    "bottom_right": True,
    "ragged": False,
    "plain": True,
}

TORCH_FLASH_SM90 = AttentionRecipe(
    name="torch-flash-sm90",
    target=TARGETS["sm90"],
    description="PyTorch's FlashAttention-2 on a Hopper GPU with 132 SMs",
    confirmed="PyTorch 2.11 on an H200: fp16 and bf16, dims up to 256, no mask or causal, GQA, split keys",
    key_order="descending",
    splits=0,
    split_by="tiles",
    default_scale="float64",
    p_exponent="separate",
    rescale_exponent="difference",
    sum_lanes=4,
    sum_run=2,
    sum_carry="running",
    flush_subnormals=False,
    **FLASH_MATH,
    cases=(
        Case({"min_splits": 2, "max_dim": 64}, {"row_tile": 64, "key_tile": 256}),
        Case({"min_splits": 2, "max_dim": 128}, {"row_tile": 64, "key_tile": 128}),
        Case({"splits": 1, "max_dim": 64}, {"row_tile": 128, "key_tile": 128}),
        Case({"splits": 1, "max_dim": 192}, {"row_tile": 128, "key_tile": 64}),
        *(
            Case({"format": format, "out_format": format, **_CONFIRMED_FLASH}, {"evidence": "measured"})
            for format in ("fp16", "bf16")
        ),
    ),
)

RECIPES = {recipe.name: recipe for recipe in (CK_GFX1250, CK_GFX950, CK_GFX942, TORCH_FLASH_SM90)}
