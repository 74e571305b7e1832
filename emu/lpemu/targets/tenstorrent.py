"""The matrix unit of Tenstorrent's Tensix cores, at each math fidelity and Dst width."""

import functools
from dataclasses import replace

from lpemu.base.checks import unknown
from lpemu.targets.record import Target, Unit
from lpemu.targets.rules import DstBits, Fidelity, TensixPhases

FIDELITIES: dict[str, Fidelity] = {"lofi": 0, "hifi2": 2, "hifi3": 3, "hifi4": 4}
_DST_WIDTHS: dict[str, DstBits] = {"dst16": 16, "dst32": 32}
_FIDELITY_NAMES = {0: "LoFi", 2: "HiFi2", 3: "HiFi3", 4: "HiFi4"}
_CHIPS = {"wormhole": "Wormhole B0", "blackhole": "Blackhole"}
_SOURCE = "Tenstorrent's simulator, ttsim 1.10.0; not compared with silicon"


def describe_mode(rule: TensixPhases) -> str:
    return f"{_FIDELITY_NAMES[rule.fidelity]}, {rule.dst_bits}-bit Dst"


@functools.cache
def _target(chip: str, fidelity: Fidelity = 4, dst_bits: DstBits = 32) -> Target:
    rule = TensixPhases(fidelity, dst_bits, minus_one_defect=chip == "wormhole")
    unit = Unit(("bf16", "tf32"), rule, "simulator", _SOURCE)
    settings = [_FIDELITY_NAMES[fidelity].lower()] * (fidelity != 4) + ["dst16"] * (dst_bits == 16)
    return Target(
        "-".join([chip, *settings]),
        (unit, replace(unit, rule=replace(rule, dst_bits=16), accumulator="bf16")),
        description=f"Tenstorrent {_CHIPS[chip]}, {describe_mode(rule)}",
    )


TENSTORRENT_TARGETS = tuple(_target(chip) for chip in _CHIPS)


def configured_target(name: str) -> Target | None:
    """The target for a name such as "wormhole-hifi2-dst16", or None if the name is not of that form."""
    chip, *settings = name.lower().split("-")
    if chip not in _CHIPS or not all(setting.isalnum() for setting in settings):
        return None
    for setting in settings:
        if setting not in FIDELITIES and setting not in _DST_WIDTHS:
            raise unknown(f"setting of target {chip}", setting, [*FIDELITIES, *_DST_WIDTHS])
    fidelities = [FIDELITIES[setting] for setting in settings if setting in FIDELITIES]
    widths = [_DST_WIDTHS[setting] for setting in settings if setting in _DST_WIDTHS]
    if len(fidelities) > 1 or len(widths) > 1:
        raise ValueError(f"target {name!r} may name one fidelity and one Dst width, as in {chip}-hifi2-dst16")
    return _target(chip, fidelities[0] if fidelities else 4, widths[0] if widths else 32)


def tensix_rule(
    target: Target, fidelity: Fidelity | None = None, dst_bits: DstBits | None = None
) -> TensixPhases:
    """The target's rule, with the fidelity and Dst width replaced where they are given."""
    rule = target.units[0].rule
    if not isinstance(rule, TensixPhases):
        raise ValueError(f"target {target} is not a Tensix core; choose {' or '.join(_CHIPS)}")
    return replace(
        rule,
        fidelity=rule.fidelity if fidelity is None else fidelity,
        dst_bits=rule.dst_bits if dst_bits is None else dst_bits,
    )
