"""The GEMM recipes that have names."""

import dataclasses
import os
from typing import Any

from lpemu.core.recipe import Case
from lpemu.kinds.gemm.ck.names import ck_kernel, is_ck_name
from lpemu.kinds.gemm.problem import Gemm
from lpemu.kinds.gemm.recipe import GemmRecipe, ResolvedGemm
from lpemu.targets.catalogue import TARGETS, get_target
from lpemu.targets.record import Target
from lpemu.targets.rules import TensixPhases
from lpemu.targets.tenstorrent import configured_target

# Where cuBLAS runs one of its Hopper kernels without splitting K. With rows that are no multiple of 16 bytes it
# falls back to older kernels, and it splits a long K over a small output, by a rule that is not public.
_SURVEYED = {"max_m": 8192, "max_n": 8192, "max_k": 16384}
_WIDE = {"descales": "none", "shared_a": False, "min_alignment": 8, **_SURVEYED}
_WIDE_UNSPLIT: tuple[dict[str, Any], ...] = ({"max_k": 2560}, {"min_batch": 2}, {"min_outputs": 2048 * 2048})
_FP8 = {"bits": 8, "out_format": ["fp32", "bf16", "fp16"], "batch": 1, "min_alignment": 16, **_SURVEYED}
_FP8_UNSPLIT: tuple[dict[str, Any], ...] = ({"max_k": 5120}, {"min_outputs": 1024 * 1024})


def _cublas_cases(*fp8_descales: dict[str, Any]) -> tuple[Case, ...]:
    confirmed = [
        *(
            _WIDE | {"format": format, "out_format": format} | unsplit
            for format in ("bf16", "fp16")
            for unsplit in _WIDE_UNSPLIT
        ),
        *(_FP8 | descales | unsplit for descales in fp8_descales for unsplit in _FP8_UNSPLIT),
    ]
    return (
        Case({"max_bits": 8}, {"k_tile": 128}),
        Case({}, {"k_tile": 64}),
        Case({"descales": "row", "descale_per_line": True}, {"descale_order": "b_then_a"}),
        Case({"descales": "block", "descale_per_line": True}, {"descale_order": "a_then_b"}),
        *(Case(when, {"evidence": "measured"}) for when in confirmed),
    )


_UNBLOCKED = ({"descales": ["none", "tensor"]}, {"descales": "row", "descale_per_line": True})
_CONFIRMED = (
    "cuBLAS 13.1 through PyTorch 2.11 on an H200, where it does not split K: 16-bit operands with rows of "
    "multiples of 8 and K ≤ 2560, a batch of both operands or M·N ≥ 2^22; fp8 with N and K multiples of 16, and "
    "K ≤ 5120 or M·N ≥ 2^20; all with M, N ≤ 8192 and K ≤ 16384"
)

CUBLAS_SM90 = GemmRecipe(
    name="cublas-sm90",
    target=TARGETS["sm90"],
    description="torch.matmul and torch._scaled_mm on Hopper; fp8 sums are promoted every 128 k",
    confirmed=_CONFIRMED,
    may_split_otherwise=True,
    cases=(
        Case({"max_bits": 8}, {"promote_every": 128}),
        *_cublas_cases(*_UNBLOCKED, {"descales": "block", "descale_block": 128}),
    ),
)
CUBLAS_SM90_FAST = GemmRecipe(
    name="cublas-sm90-fast",
    target=TARGETS["sm90"],
    description="The same with use_fast_accum=True: one chain",
    confirmed=_CONFIRMED,
    may_split_otherwise=True,
    cases=_cublas_cases(*_UNBLOCKED),
)

RECIPES = {recipe.name: recipe for recipe in (CUBLAS_SM90, CUBLAS_SM90_FAST)}


def described(text: str | Target) -> GemmRecipe | None:
    """A CK kernel's name, or a target as a record, a name or a file, which stands for one chain of its instructions."""
    if isinstance(text, Target):
        return one_chain(text)
    if is_ck_name(text) and not os.path.isfile(text):
        return ck_kernel(text).recipe
    target = TARGETS.get(text) or configured_target(text)
    if target is None and (text.lower().endswith(".json") or os.path.isfile(text)):
        target = get_target(text)
    return None if target is None else one_chain(target)


def one_chain(target: Target) -> GemmRecipe:
    # A GPU's kernel may be any number of chains. On the simulator it was this one, and the packer rounded.
    on_tensix = (
        Case({}, {"out_rounding": "nearest_away"}),
        Case({"out_format": ["fp32", "bf16"], "descales": "none"}, {"evidence": "simulator"}),
    )
    return GemmRecipe(
        name=target.name,
        target=target,
        description=f"One chain of {target}'s instructions, in rising k",
        cases=on_tensix if isinstance(target.units[0].rule, TensixPhases) else (),
    )


def remade_for(target: Target, recipe: GemmRecipe, problem: Gemm | None) -> GemmRecipe | None:
    """Another target's own version of a recipe whose choices follow from its target. None for any other."""

    def is_like(made: GemmRecipe) -> bool:
        form = made.resolved(problem) if problem is not None and isinstance(recipe, ResolvedGemm) else made
        return type(form) is type(recipe) and dataclasses.replace(form, evidence=recipe.evidence) == recipe

    if is_like(one_chain(recipe.target)):
        return one_chain(target)
    # A changed recipe keeps the kernel's name, but not what follows the @.
    name, _, made_for = recipe.name.partition("@")
    if is_ck_name(name) and made_for == recipe.target.name and is_like(ck_kernel(name, recipe.target).recipe):
        return ck_kernel(name, target).recipe
    return None
