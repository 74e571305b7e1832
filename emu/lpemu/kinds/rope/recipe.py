"""The record of every choice that decides the bits of a RoPE kernel: out = x·cos + partner·(±sin)."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

from lpemu.core.recipe import Recipe
from lpemu.core.rounding import KernelRounding
from lpemu.kinds.rope.problem import Rope
from lpemu.targets.record import Evidence
from lpemu.targets.rules import DstBits, Fidelity, TensixPhases
from lpemu.targets.tensix.buffers import Buffer
from lpemu.targets.tenstorrent import tensix_rule

# The circular buffers of the Tensix kernel. Its reader fills the first four, and its writer drains the last.
ROLES = {0: "x", 1: "partner", 2: "cos", 3: "signed sin", 4: "x*cos", 5: "partner*sin", 16: "output"}
INPUTS, STAGING, OUTPUT = (0, 1, 2, 3), (4, 5), 16

# For each arithmetic, the fields that it has no use for, and the values that they may hold.
_NOT_ON_GPUS: dict[str, tuple[Any, ...]] = {"fidelity": (None,), "dst_bits": (None,), "buffers": ((),)}
_FIXED_FIELDS = {
    "float32": _NOT_ON_GPUS,
    "stepwise": _NOT_ON_GPUS | {"fuse": ("neither",)},
    "tensix": {"fuse": ("neither",), "out_rounding": (None, "nearest_away")},
}


@dataclass(frozen=True, kw_only=True)
class RopeRecipe(Recipe):
    family: ClassVar[str] = "rope"

    # "float32": both products and their sum are float32, and only the output is narrowed.
    # "stepwise": each of the three is also rounded to x's format, as a chain of tensor operations does.
    # "tensix": the matrix unit's ELWMUL and ELWADD, with both products packed into staging buffers.
    arithmetic: Literal["float32", "stepwise", "tensix"] = "float32"

    # For "float32", the product that is fused with the addition: x·cos, partner·sin, or that of each
    # pair's first element, as in x1·cos − x2·sin and x1·sin + x2·cos.
    fuse: Literal["neither", "cos", "sin", "first"] = "neither"
    # How float32 is narrowed. By default ties go to even; the packer of Tensix sends them away from zero.
    out_rounding: KernelRounding | None = None

    # On Tensix. By default these two are the target's.
    fidelity: Fidelity | None = None
    dst_bits: DstBits | None = None
    # Without any, each buffer has the format of the problem's tensor, and the staging buffers that of x.
    buffers: tuple[Buffer, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        on_tensix = isinstance(self.target.units[0].rule, TensixPhases)
        if on_tensix != (self.arithmetic == "tensix"):
            raise ValueError(
                f"arithmetic {self.arithmetic!r} does not run on target {self.target}; "
                "wormhole and blackhole have 'tensix', and GPUs 'float32' and 'stepwise'"
            )
        for name, allowed in _FIXED_FIELDS[self.arithmetic].items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"arithmetic {self.arithmetic!r} has no use for {name}; leave it out")
        if self.buffers:
            self._check_buffers()

    @property
    def rule(self) -> TensixPhases:
        return tensix_rule(self.target, self.fidelity, self.dst_bits)

    @property
    def rounding(self) -> KernelRounding:
        return self.out_rounding or ("nearest_away" if self.arithmetic == "tensix" else "nearest_even")

    def resolved(self, problem: Rope) -> "ResolvedRope":
        return cast(ResolvedRope, super().resolved(problem))

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"out_rounding": self.rounding}

    def facts(self, problem: Rope) -> dict[str, Any]:
        return {
            "format": problem.formats[0].name,
            "table_format": problem.formats[1].name,
            "out_format": problem.out_format.name,
            "pairing": problem.pairing,
            "tokens": problem.tokens,
            "head_dim": problem.head_dim,
            "rotated": problem.rotated,
        }

    def _check_buffers(self) -> None:
        indices = [buffer.index for buffer in self.buffers]
        if len(set(indices)) < len(indices):
            raise ValueError(f"buffers must have distinct indices, not {indices}")
        for buffer in self.buffers:
            check_modelled(buffer, self.buffers)
        if missing := [f"cb {index} ({role})" for index, role in ROLES.items() if index not in indices]:
            raise ValueError(f"the RoPE kernel also needs {', '.join(missing)}")


class ResolvedRope(RopeRecipe, resolved=True):
    evidence: Evidence
    out_rounding: KernelRounding


def check_modelled(buffer: Buffer, buffers: tuple[Buffer, ...]) -> None:
    """Refuse a buffer that would bring into the kernel a conversion that is not modelled."""
    if buffer.index not in ROLES:
        return
    where = f"cb {buffer.index} ({ROLES[buffer.index]})"
    if buffer.format in ("Float16", "Tf32"):
        raise ValueError(
            f"{where} is {buffer.format}, which is not modelled; use Float16_b, Float32 or Bfp8_b"
        )
    narrow = [other for other in buffers if other.format not in ("Float32", "Tf32")]
    first = min(narrow, key=lambda other: other.index, default=buffer)
    if buffer.format == "Float32" and buffer.index != OUTPUT and first.format == "Float16":
        raise ValueError(f"{where} would be unpacked as Float16, like cb {first.index}; that is not modelled")
