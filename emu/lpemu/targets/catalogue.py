"""Targets by name, and from target files."""

import os
from typing import TypeAlias

from lpemu.base.checks import unknown
from lpemu.targets.amd import AMD_TARGETS
from lpemu.targets.nvidia import NVIDIA_TARGETS
from lpemu.targets.record import Target
from lpemu.targets.target_file import read_target_file
from lpemu.targets.tenstorrent import TENSTORRENT_TARGETS, configured_target

TARGETS = {target.name: target for target in (*AMD_TARGETS, *NVIDIA_TARGETS, *TENSTORRENT_TARGETS)}

TargetLike: TypeAlias = Target | str | os.PathLike[str]


def get_target(target: TargetLike) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | os.PathLike):
        raise TypeError(
            f"target must be a name, a Target or a target file's path, not {type(target).__name__}"
        )
    if isinstance(target, str) and target in TARGETS:
        return TARGETS[target]
    if isinstance(target, str) and (configured := configured_target(target)):
        return configured
    text = os.fspath(target)
    if isinstance(target, os.PathLike) or text.lower().endswith(".json") or os.path.isfile(text):
        return read_target_file(target).target
    raise unknown("target", text, [*TARGETS, "or the path of a target file"])
