"""Reads a `.cbtable`: the settings and circular buffers of a Tensix kernel, in the grammar of Foundry."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, get_args

from lpemu.base.checks import unknown, whole_number
from lpemu.kinds.rope.recipe import INPUTS, OUTPUT, ROLES, RopeRecipe, check_modelled
from lpemu.kinds.rope.recipes import ON_THE_SIMULATOR
from lpemu.targets.catalogue import TargetLike, get_target
from lpemu.targets.rules import Fidelity
from lpemu.targets.tensix.buffers import GEOMETRY, Buffer
from lpemu.targets.tenstorrent import describe_mode, tensix_rule

# One size for every buffer, or sizes by the buffer's index.
TileBytes: TypeAlias = int | Mapping[int, int] | None

# `approx` is an option of the vector unit, which RoPE does not use.
_DEFAULT_SETTINGS = {"math_fidelity": 4, "approx": 0, "dst_accum_mode": 0}
_LARGEST_FILE = 1 << 20


def read_cbtable(
    path: str | os.PathLike[str],
    target: TargetLike = "blackhole",
    *,
    reader_tile_bytes: TileBytes = None,
    writer_tile_bytes: int | None = None,
) -> RopeRecipe:
    """The recipe of the Tensix RoPE kernel built with this table. `recipe.buffers` gives each one's tile bytes.

    State the tile size that the kernel's reader (buffers 0 to 3) or writer (buffer 16) moves, and one that
    disagrees with the table raises ValueError. Every error names its line.
    """
    file, chip = Path(path), get_target(target)
    if tensix_rule(chip) != tensix_rule(chip, 4, 32):
        raise ValueError(f"the table sets the fidelity and Dst width, so name only the chip, not {chip}")
    stated = _stated_sizes("reader", reader_tile_bytes, INPUTS) | _stated_sizes(
        "writer", writer_tile_bytes, (OUTPUT,)
    )
    settings, lines = _parse(file)
    buffers = tuple(sorted(lines, key=lambda buffer: buffer.index))
    for buffer, line in lines.items():
        with _located(file, line):
            check_modelled(buffer, buffers)
            mover, size = stated.get(buffer.index, ("", buffer.tile_bytes))
            if size != buffer.tile_bytes:
                raise ValueError(
                    f"cb {buffer.index} ({ROLES[buffer.index]}) has {buffer.format} tiles of "
                    f"{buffer.tile_bytes} bytes, but the {mover} moves {size} bytes a tile"
                )
    fidelity: Any = settings["math_fidelity"]
    rule = tensix_rule(chip, fidelity, 32 if settings["dst_accum_mode"] else 16)
    simulated = all(buffer.format == "Float16_b" for buffer in buffers if buffer.index in ROLES)
    reshaped = [
        f"cb {buffer.index} on line {line}"
        for buffer, line in lines.items()
        if buffer.index in ROLES and buffer != Buffer(buffer.index, buffer.format)
    ]
    unconfirmed = f"only for whole 32x32 tiles of four faces, which {next(iter(reshaped), '')} does not have"
    with _located(file):
        return RopeRecipe(
            name=file.name,
            target=chip,
            description=f"The Tensix kernel at {describe_mode(rule)}",
            evidence="simulator" if simulated and not reshaped else "assumed",
            confirmed=unconfirmed if reshaped else ON_THE_SIMULATOR,
            arithmetic="tensix",
            fidelity=rule.fidelity,
            dst_bits=rule.dst_bits,
            buffers=buffers,
        )


@contextmanager
def _located(file: Path, line: int | None = None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{file}{f', line {line}' if line else ''}: {error}") from None


def _stated_sizes(mover: str, sizes: TileBytes, indices: tuple[int, ...]) -> dict[int, tuple[str, int]]:
    if sizes is None:
        return {}
    by_index = sizes if isinstance(sizes, Mapping) else dict.fromkeys(indices, sizes)
    for index in by_index.keys() - set(indices):
        raise unknown(f"buffer of the {mover}", index, indices)
    return {index: (mover, whole_number(f"{mover}_tile_bytes", size, 1)) for index, size in by_index.items()}


def _parse(file: Path) -> tuple[dict[str, int], dict[Buffer, int]]:
    """The settings, and each buffer with its line's number."""
    # Only comments may hold more than ASCII, so a comment in another encoding does no harm.
    with _located(file), file.open(encoding="utf-8-sig", errors="replace") as stream:
        text = stream.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise ValueError(f"it is longer than {_LARGEST_FILE} characters")
        if "\0" in text:
            raise ValueError("it is not UTF-8 text; save it as UTF-8")
    settings = dict(_DEFAULT_SETTINGS)
    lines: dict[Buffer, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        with _located(file, number):
            if words[0] != "cb":
                settings[words[0]] = _setting(words[0], words[1:])
                continue
            buffer = _buffer(words[1:])
            for other, earlier in lines.items():
                if other.index == buffer.index:
                    raise ValueError(f"cb {buffer.index} is already declared on line {earlier}")
            lines[buffer] = number
    if not lines:
        raise ValueError(f"{file}: it has no cb line; declare buffers as in `cb 0 Float16_b`")
    return settings, lines


def _setting(name: str, words: list[str]) -> int:
    if name not in _DEFAULT_SETTINGS:
        raise unknown("directive", name[:80], [*_DEFAULT_SETTINGS, "cb"])
    if len(words) != 1:
        raise ValueError(f"{name} takes one value, not {len(words)}")
    word = words[0]
    if name == "math_fidelity" and (word[0].isalpha() or _integer(name, word) not in get_args(Fidelity)):
        raise ValueError(
            f"math_fidelity must be 0 (LoFi), 2, 3 or 4 (HiFi2 to HiFi4), as a number, not {word[:80]!r}"
        )
    return _integer(name, word)


def _buffer(words: list[str]) -> Buffer:
    if not 2 <= len(words) <= 2 + len(GEOMETRY):
        raise ValueError(f"cb takes 2 to 8 values, INDEX FORMAT [{' '.join(GEOMETRY)}], not {len(words)}")
    format: Any = words[1][:80]
    return Buffer(_integer("the buffer's index", words[0]), format, *map(_integer, GEOMETRY, words[2:]))


def _integer(what: str, word: str) -> int:
    try:
        return int(word, 0)
    except ValueError:
        raise ValueError(
            f"{what} must be a whole number such as 16 or 0x10, with no leading zero, not {word[:80]!r}"
        ) from None
