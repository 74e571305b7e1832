"""The names of Composable Kernel's GEMM kernels, as descriptions of those kernels."""

import re
from typing import NamedTuple

import numpy as np

from lpemu.base.checks import look_up
from lpemu.formats.record import get_format
from lpemu.kinds.gemm.recipe import GemmRecipe
from lpemu.targets.catalogue import get_target
from lpemu.targets.record import Target

_EXAMPLE = "gemm_bf16_rcr_compv4_cshuffle_intrawave_True_True_True_False_128x128x32_2x2x1_32x32x16"
_FLAG, _SHAPE = "(True|False)", "([1-9][0-9]{0,3})x([1-9][0-9]{0,3})x([1-9][0-9]{0,3})"
# A pipeline's name may hold underscores, so the four flags are the anchor.
_NAME = re.compile(
    rf"gemm_([a-z0-9]+)_([rc]{{3,4}})_\w+?_{_FLAG}_{_FLAG}_{_FLAG}_{_FLAG}_{_SHAPE}_{_SHAPE}_{_SHAPE}(_\w+)?"
)
_TYPES = {"fp16": "fp16", "bf16": "bf16", "fp8": "e4m3fn", "bf8": "e5m2"}
_FNUZ = {"e4m3fn": "e4m3fnuz", "e5m2": "e5m2fnuz"}
_HARMLESS_SUFFIX = re.compile(r"(_preshuffle(_permuteN)?)?(_streamk_(linear|tree))?")
_CDNA_WAVE = 64


class CkKernel(NamedTuple):
    recipe: GemmRecipe
    format: str
    out_format: str
    layout: str


def is_ck_name(text: str) -> bool:
    return text.startswith("gemm_")


def ck_kernel(text: str, on: Target | None = None) -> CkKernel:
    """Read "NAME@TARGET". Names do not tell the GPU, so a bare one is gfx1250's if that has its warp tile.

    `on` takes the place of the text's target.
    """
    name, _, target_name = text.partition("@")
    match = _NAME.fullmatch(name) if len(name) < 1000 else None
    if match is None:
        raise ValueError(f"cannot read the CK kernel name {name!r}; it should look like {_EXAMPLE}")
    type_name, layout, *flags = match.groups()[:5]
    tile, _, warp_tile = np.array(match.groups()[6:15], int).reshape(3, 3).tolist()
    if len(layout) > 3 or not _HARMLESS_SUFFIX.fullmatch(match[16] or ""):
        raise ValueError(
            f"{name} takes further tensors or adds its parts in no fixed order; "
            "give a plain, _preshuffle, _streamk_linear or _streamk_tree kernel"
        )
    target = get_target(on or target_name or ("gfx1250" if warp_tile[0] == 16 else "gfx950"))
    format = look_up("data type in a CK kernel name", type_name, _TYPES)
    out_format = format if format == "bf16" else "fp16"
    format = format if format in target.formats else _FNUZ.get(format, format)
    m, n, k = (1 if padded == "True" else size for padded, size in zip(flags, tile, strict=True))
    recipe = GemmRecipe(
        name=f"{name}@{target}",
        target=target,
        description="A GEMM of Composable Kernel, known by its name",
        evidence="assumed",
        confirmed="for no shape: read from CK's source",
        k_tile=tile[2],
        k_order=_k_order(target, format, warp_tile[0], warp_tile[2]),
        out_rounding="toward_zero" if (target.name, format) == ("gfx942", "bf16") else "nearest_even",
        operand_format=format,
        size_multiples=(m, n, k),
    )
    return CkKernel(recipe, format, out_format, layout)


def _k_order(target: Target, format: str, rows: int, depth: int) -> tuple[int, ...]:
    """A warp tile deeper than an MFMA gives each lane a run of k, and each MFMA a part of every lane's run."""
    if target.name not in ("gfx90a", "gfx942") or rows not in (16, 32):
        return ()
    lanes, per_lane = _CDNA_WAVE // rows, 64 // get_format(format).bits
    if depth <= lanes * per_lane or depth % (lanes * per_lane):
        return ()
    return dealt_order(lanes, depth // lanes, per_lane)


def dealt_order(lanes: int, run: int, part: int) -> tuple[int, ...]:
    """The order of k when each lane holds a run of them, and gives a part of it to each instruction."""
    return tuple(np.arange(lanes * run).reshape(lanes, -1, part).swapaxes(0, 1).ravel().tolist())
