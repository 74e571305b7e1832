"""Target files: a target's record as JSON, with the device that it was fitted to and what was found."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from lpemu.base.atomic import replacing
from lpemu.base.records import from_plain, to_plain
from lpemu.targets.record import Target

FORMAT, VERSION = "lpemu-target", 1
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Device:
    """What was probed, and with which kernels."""

    name: str
    stepping: str = "unknown"
    compiler: str = ""
    backend: str = ""
    arch: str = ""
    instructions: str = ""

    def __str__(self) -> str:
        return self.name + ("" if self.stepping in ("unknown", "none") else f" (stepping {self.stepping})")


@dataclass(frozen=True)
class Finding:
    """How a model did on inputs that played no part in choosing it."""

    subject: str
    model: str
    checked: int
    mismatches: int
    # Of the mismatches, those in which both sides gave a NaN.
    nan_mismatches: int = 0
    # The device's largest error. For a dot product it is a share of |c| + Σ|a·b|, and otherwise of the result.
    largest_error: float = 0.0

    @property
    def fits(self) -> bool:
        """Whether nothing differs but, at most, the bits of NaNs."""
        return self.mismatches == self.nan_mismatches


@dataclass(frozen=True)
class TargetFile:
    target: Target
    device: Device | None = None
    findings: tuple[Finding, ...] = ()


def save_target(path: str | os.PathLike[str], target: Target | TargetFile) -> None:
    """Write a file whose path is accepted wherever a target's name is."""
    if not isinstance(target, Target | TargetFile):
        raise TypeError(f"target must be a Target, such as lp.probe returns, not {type(target).__name__}")
    content = to_plain(target if isinstance(target, TargetFile) else TargetFile(target))
    text = json.dumps(
        {"format": FORMAT, "version": VERSION} | content, indent=1, ensure_ascii=False, allow_nan=False
    )
    with replacing(path) as stream:
        stream.write(f"{text}\n".encode())


def checked_header(plain: object, format: str, version: int) -> dict[str, object]:
    """The fields of a versioned JSON object, without its format and version."""
    if not isinstance(plain, dict) or plain.pop("format", None) != format:
        raise ValueError(f'it lacks "format": "{format}"')
    if (found := plain.pop("version", None)) != version:
        raise ValueError(f"it has version {found!r}, and this lpemu reads version {version}")
    return plain


def read_target_file(path: str | os.PathLike[str]) -> TargetFile:
    file = Path(path)
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST_FILE:
            raise ValueError(
                f"it is not a file of at most {_LARGEST_FILE} bytes" if file.exists() else "it does not exist"
            )
        plain = json.loads(file.read_text(encoding="utf-8-sig"))
        return from_plain(TargetFile, checked_header(plain, FORMAT, VERSION), "file")
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"target file {file}: it is not JSON in UTF-8 ({error})") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"target file {file}: {error}") from None
