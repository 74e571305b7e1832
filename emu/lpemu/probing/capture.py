"""Everything that a probe asked of one GPU, and the file that carries it to another machine.

The file is a numpy archive, whose own checksums show any cut or change. It is never unpickled.
"""

import functools
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from lpemu.base.atomic import replacing
from lpemu.base.records import from_plain, to_plain
from lpemu.formats.arrays import Array
from lpemu.formats.record import Format, get_format
from lpemu.native.float_mode import ieee_mode
from lpemu.probing.design import DESIGN_VERSION, TILES_PER_BATCH
from lpemu.probing.experiment import SIDE, Experiment
from lpemu.probing.recording import MOST_DOTS, Recording, TileDevice, batch_counts, record
from lpemu.probing.scalars import ALL_CODES, ask_twice, conversion_inputs, exp2_inputs
from lpemu.targets.target_file import Device, checked_header

_FORMAT = "lpemu-capture"
_LARGEST_ARRAY = 8 * MOST_DOTS


class ScalarUnit(Protocol):
    """A GPU's exp2, and its saturating conversions."""

    def exp2(self, x: Array) -> Array: ...
    def encode(self, x: Array, format: Format) -> Array: ...
    def decode(self, codes: Array, format: Format) -> Array: ...


class ConversionResults(NamedTuple):
    x: Array
    codes: Array
    values_of_all_codes: Array


@dataclass(frozen=True, eq=False)
class Capture:
    device: Device
    # The built-in target that supplies whatever was not probed.
    base: str
    recordings: tuple[Recording, ...] = ()
    # Inputs and results, [2, n].
    exp2: Array | None = None
    conversions: dict[str, ConversionResults] = field(default_factory=dict)


# Asks the GPU one thing more.
Step: TypeAlias = Callable[[Capture], Capture]


@dataclass(frozen=True)
class _RecordingHeader:
    experiment: Experiment
    seed: int
    fitting: int
    checksums: tuple[int, ...]


@dataclass(frozen=True)
class _Header:
    device: Device
    base: str
    recordings: tuple[_RecordingHeader, ...]
    conversions: tuple[str, ...]


def capture_steps(
    matrix_units: dict[Experiment, TileDevice],
    scalar_unit: ScalarUnit,
    fp8_formats: tuple[Format, ...],
    fresh: int,
    seed: int,
) -> dict[str, Step]:
    """By their subjects. Each stands alone, so one that fails costs nothing but itself."""
    counts = batch_counts(fresh)

    def with_unit(experiment: Experiment, capture: Capture) -> Capture:
        recording = record(matrix_units[experiment], experiment, *counts, seed)
        return replace(capture, recordings=(*capture.recordings, recording))

    def with_exp2(capture: Capture) -> Capture:
        x = exp2_inputs(fresh, seed)
        return replace(capture, exp2=np.stack([x, ask_twice("exp2", scalar_unit.exp2, x)]))

    def with_conversions(format: Format, capture: Capture) -> Capture:
        values = conversion_inputs(format, fresh // 16, seed)
        results = ConversionResults(
            values,
            ask_twice("encoding", functools.partial(scalar_unit.encode, format=format), values),
            ask_twice("decoding", functools.partial(scalar_unit.decode, format=format), ALL_CODES),
        )
        return replace(capture, conversions=capture.conversions | {format.name: results})

    steps: dict[str, Step] = {str(x): functools.partial(with_unit, x) for x in matrix_units}
    steps["exp2"] = with_exp2
    steps |= {f"the conversions of {x}": functools.partial(with_conversions, x) for x in fp8_formats}
    return {subject: ieee_mode(step) for subject, step in steps.items()}


def save_capture(path: str | os.PathLike[str], capture: Capture) -> None:
    recordings = tuple(
        _RecordingHeader(r.experiment, r.seed, r.fitting, r.checksums) for r in capture.recordings
    )
    header = to_plain(_Header(capture.device, capture.base, recordings, tuple(capture.conversions)))
    text = json.dumps({"format": _FORMAT, "version": DESIGN_VERSION} | header)
    arrays: dict[str, Any] = {"header": np.frombuffer(text.encode(), np.uint8)}
    arrays |= {} if capture.exp2 is None else {"exp2": capture.exp2}
    arrays |= {f"results{n}": recording.results for n, recording in enumerate(capture.recordings)}
    for name, results in capture.conversions.items():
        arrays |= {f"{name}_{part}": array for part, array in results._asdict().items()}
    with replacing(path) as stream:
        np.savez_compressed(stream, **arrays)


def _array(archive: zipfile.ZipFile, name: str, dtype: type, *shape: int) -> Array:
    """An extent of −1 is free."""
    if archive.getinfo(f"{name}.npy").file_size > _LARGEST_ARRAY:
        raise ValueError(f"{name} is larger than {_LARGEST_ARRAY} bytes")
    array = np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
    fits = array.ndim == len(shape) and all(
        wanted in (-1, n) for wanted, n in zip(shape, array.shape, strict=True)
    )
    if array.dtype != dtype or not fits or not array.size:
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array)


def _read(archive: zipfile.ZipFile) -> Capture:
    plain = json.loads(_array(archive, "header", np.uint8, -1).tobytes())
    header = from_plain(_Header, checked_header(plain, _FORMAT, DESIGN_VERSION), "header")
    recordings, conversions = [], {}
    for n, entry in enumerate(header.recordings):
        if not 0 < entry.fitting < len(entry.checksums):
            raise ValueError(f"{entry.experiment} lacks batches to fit to or to confirm on")
        results = _array(
            archive, f"results{n}", np.float32, len(entry.checksums), TILES_PER_BATCH, SIDE, SIDE
        )
        recordings.append(Recording(entry.experiment, entry.seed, entry.fitting, entry.checksums, results))
    for name in header.conversions:
        x = _array(archive, f"{name}_x", np.float32, -1)
        conversions[get_format(name).name] = ConversionResults(
            x,
            _array(archive, f"{name}_codes", np.uint8, len(x)),
            _array(archive, f"{name}_values_of_all_codes", np.float32, len(ALL_CODES)),
        )
    exp2 = _array(archive, "exp2", np.float32, 2, -1) if "exp2.npy" in archive.namelist() else None
    return Capture(header.device, header.base, tuple(recordings), exp2, conversions)


def load_capture(path: str | os.PathLike[str]) -> Capture:
    name = os.fspath(path)
    with open(path, "rb") as stream:
        try:
            return _read(zipfile.ZipFile(stream))
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError) as error:
            raise ValueError(f"{name} is cut, damaged or not a capture of `lpemu probe` ({error})") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"capture {name}: {error}") from None
