"""The result of a check, and its forms as text, JSON and HTML."""

import dataclasses
import html
import math
from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["pass", "fail", "blind"]

EVIDENCE_NOTES = {
    "measured": "measured on silicon, so the bits must match",
    "simulator": "matches the vendor's simulator, not compared with silicon; the bits must match",
    "published": "published by others; no capture that we hold backs these bits",
    "assumed": "assumed: no silicon data backs these bits",
}
BLIND_NOTE = (
    "This case cannot tell a right output from zeros or from a flipped sign: its outputs are masked, "
    "underflow, are not finite or cancel. Change the inputs, scales or mask."
)


@dataclass(frozen=True)
class Finding:
    """One test, at the place that comes closest to its limit or lies furthest beyond it."""

    name: str
    # The share of the limit used; above 1 the test fails.
    used: float
    detail: str
    # "proof", "statistical" or "fixed".
    basis: str

    @property
    def ok(self) -> bool:
        return self.used <= 1


@dataclass(frozen=True)
class Mismatch:
    index: tuple[int, ...]
    actual: float
    expected: float
    # None where the output's value is not one of its format's.
    actual_code: int | None
    expected_code: int
    limit: float

    def __str__(self) -> str:
        code = "no code" if self.actual_code is None else f"0x{self.actual_code:X}"
        return (
            f"out{list(self.index)} is {self.actual:.7g} ({code}), expected {self.expected:.7g} "
            f"(0x{self.expected_code:X}) ± {self.limit:.2g}"
        )


@dataclass(frozen=True, repr=False)
class Verdict:
    status: Status
    # Whether `out` has the emulation's bits. Any NaN matches any NaN. Never true without a recipe.
    exact: bool
    problem: str
    # What the output was compared with, and what backs that.
    against: str
    evidence: str | None
    elements: int
    differing: int
    findings: tuple[Finding, ...]
    # The first few elements that fail, and how many do.
    mismatches: tuple[Mismatch, ...] = ()
    failing: int = 0

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    @property
    def margin(self) -> float:
        """The largest share of any limit that the output uses."""
        return max(finding.used for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        failed = ", ".join(finding.name for finding in self.findings if not finding.ok)
        if self.status == "fail":
            headline = f"FAIL: {failed}"
        elif self.status == "blind":
            headline = f"BLIND: {BLIND_NOTE}"
        else:
            headline = (
                "PASS: same bits as the emulation"
                if self.exact
                else f"PASS: uses {self.margin:.0%} of its limits"
            )
        lines = [headline, f"  problem   {self.problem}", f"  against   {self.against}"]
        if self.evidence is not None:
            lines.append(f"  evidence  {EVIDENCE_NOTES[self.evidence]}")
        lines.append(f"  outputs   {self.differing:,} of {self.elements:,} differ")
        for finding in self.findings:
            share = f"{finding.used:.2f}×" if finding.used < 1000 else "≫1×"
            lines.append(
                f"  {'ok  ' if finding.ok else 'FAIL'} {finding.name:<11}{share:>8}  {finding.detail}"
            )
        lines += [f"    {mismatch}" for mismatch in self.mismatches]
        if self.failing > len(self.mismatches):
            lines.append(f"    and {self.failing - len(self.mismatches):,} more")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON: Inf and NaN become strings."""
        plain: dict[str, Any] = json_safe({"ok": self.ok, "margin": self.margin} | dataclasses.asdict(self))
        return plain

    def _repr_html_(self) -> str:
        colour = {"pass": "#1a7f37", "fail": "#cf222e", "blind": "#9a6700"}[self.status]
        headline, _, rest = html.escape(repr(self)).partition("\n")
        return (
            f'<div style="border-left:4px solid {colour};padding-left:.8em">'
            f'<strong style="color:{colour}">{headline}</strong><pre>{rest}</pre></div>'
        )


def json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
