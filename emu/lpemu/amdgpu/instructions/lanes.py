"""Instructions that move values between lanes, or that index the registers."""

import re

from lpemu.amdgpu import state
from lpemu.amdgpu.errors import UnknownInstruction
from lpemu.amdgpu.operands import Operands
from lpemu.amdgpu.table import define
from lpemu.amdgpu.values import Value, intrinsic, joined, smaller, where


def _of_active(on: Operands, index: int) -> Value:
    """An inactive lane gives zero."""
    return where(on.active, on.read(index), 0)


define("v_readlane_b32")(lambda on: on.write(0, on.read(1).picked(on.read(2))))
define("v_readfirstlane_b32")(
    lambda on: on.write(0, on.read(1).picked(intrinsic("cttz", on.active.view(on.mask_type), flag=True)))
)
define("v_writelane_b32")(
    lambda on: on.set_registers(
        0, [where(on.lane == on.read(2) & on.lanes - 1, on.read(1), on.read(0))], everywhere=True
    )
)
define("ds_bpermute_b32")(
    lambda on: on.write(0, _of_active(on, 2).picked(on.read(1) + on.word("offset") >> 2))
)
define("ds_bpermute_fi_b32")(lambda on: on.write(0, on.read(2).picked(on.read(1) + on.word("offset") >> 2)))


@define("v_swap_b32")
def _swap(on: Operands) -> None:
    on.write(0, on.read(1))
    on.write(1, on.read(0))


@define("ds_permute_b32")
def _push(on: Operands) -> None:
    """Of lanes that write to the same one, the highest wins."""
    targets = where(on.active, on.read(1) + on.word("offset") >> 2 & on.lanes - 1, on.lanes)
    data, result = on.read(2), on.lane.like(0)
    for lane in range(on.lanes):
        result = where(on.lane == targets.shuffled([lane]), data.shuffled([lane]), result)
    on.write(0, result)


@define("ds_swizzle_b32")
def _swizzle(on: Operands) -> None:
    how, *given = re.findall(r"\w+", (on.modifier("offset") or "").removeprefix("swizzle")) or [
        "BROADCAST",
        "32",
        "0",
    ]

    def source(lane: int) -> int:
        if how == "BITMASK_PERM":
            bits = (
                {"0": 0, "1": 1, "p": lane >> n & 1, "i": ~lane >> n & 1}[x] << n
                for n, x in enumerate(given[0][::-1])
            )
            return lane & 32 | sum(bits)
        numbers = [*map(int, given), 0, 0, 0, 0]
        sources = {
            "QUAD_PERM": lane & ~3 | numbers[lane % 4],
            "SWAP": lane ^ numbers[0],
            "REVERSE": lane ^ numbers[0] - 1,
            "BROADCAST": lane & -numbers[0] | numbers[1],
        }
        if how not in sources:
            raise UnknownInstruction(f"{on.name} with {how}")
        return sources[how]

    on.write(0, _of_active(on, 1).shuffled([source(lane) for lane in range(on.lanes)]))


@define("v_permlane{,x}16_b32")
def _permute_in_rows(on: Operands) -> None:
    """op_sel holds the flags "fetch inactive" and "bound control"."""
    sources = (joined(on.read(2), on.read(3)) >> on.lane * 4).to("u32") & 15 | on.lane & 16 ^ 16 * (
        "x" in on.name
    )
    fetches_inactive, reads_zero, *_ = on.listed("op_sel")
    value = on.read(1).picked(sources)
    if not fetches_inactive:
        value = where(on.active.to("u32").picked(sources) != 0, value, 0 if reads_zero else on.read(0))
    on.write(0, value)


@define("v_permlane{16,32}_swap_b32")
def _swap_rows(on: Operands) -> None:
    """The odd rows of the first operand change places with the even rows of the second."""
    row, first, second = 16 if "lane16" in on.name else 32, on.read(0), on.read(1)
    on.write(0, first.shuffled([n - row + on.lanes if n & row else n for n in range(on.lanes)], second))
    on.write(1, first.shuffled([n + on.lanes if n & row else n + row for n in range(on.lanes)], second))


def _indexed(on: Operands, index: int) -> str:
    """The register M0 places after the operand, or at most the wave's last."""
    count = on.special(state.M0) & (255 if on.arch.is_cdna else 1023)
    last = (on.special(state.REGISTER_COUNT) - 1) * on.lanes + state.VECTORS
    return on.code.at("%wave", smaller(count * on.lanes + on.word(index, "u32"), last))


# On CDNA the listing turns the moves between s_set_gpr_idx_on and its end into these.
define("v_movrels_b32")(lambda on: on.write(0, on.code.load(_indexed(on, 1), "u32", on.lanes)))
define("v_movreld_b32")(
    lambda on: on.handler.stores.append((_indexed(on, 0), on.read(1).spread(on.lanes), on.active))
)
