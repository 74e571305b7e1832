"""The result of checking a suite, as a summary, JSON and JUnit XML."""

import collections
import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args
from xml.etree import ElementTree

from lpemu.core.verdict import EVIDENCE_NOTES, json_safe

Status = Literal["pass", "fail", "blind", "missing", "unreadable"]

_MOST_SHOWN_OF_A_STATUS = 10


class Outcome(NamedTuple):
    name: str
    status: Status
    # The verdict's text unless it passed, or why there is none.
    details: str = ""
    evidence: str | None = None
    exact: bool = False
    margin: float | None = None
    # If a failure was explained: the name of its likeliest cause, and what was found.
    cause: str = ""
    finding: str = ""


@dataclass(frozen=True, repr=False)
class SuiteReport:
    suite: str
    outcomes: tuple[Outcome, ...]
    allow_missing: bool = False

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        found = collections.Counter(outcome.status for outcome in self.outcomes)
        return {status: found[status] for status in get_args(Status)}

    @property
    def causes(self) -> dict[str, list[Outcome]]:
        """The failures that were explained, the commonest cause first."""
        groups = collections.defaultdict(list)
        for outcome in (outcome for outcome in self.outcomes if outcome.cause):
            groups[outcome.cause].append(outcome)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    @property
    def status(self) -> Status:
        """The gravest among the cases. Missing outputs can be allowed, but not all of them."""
        excused = self.allow_missing and self.counts["missing"] < len(self.outcomes)
        order: tuple[Status, ...] = ("fail", "missing", "unreadable", "blind")
        return next((x for x in order if self.counts[x] and not (excused and x == "missing")), "pass")

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = []
        for cause, cases in self.causes.items():
            names = ", ".join(x.name for x in cases[:_MOST_SHOWN_OF_A_STATUS])
            more = ", …" * (len(cases) > _MOST_SHOWN_OF_A_STATUS)
            lines += [
                f"{cause}, in {len(cases):,} of the cases: {names}{more}",
                f"  {cases[0].name}: {cases[0].finding}",
            ]
        for status in get_args(Status)[1:]:
            chosen = [outcome for outcome in self.outcomes if outcome.status == status and not outcome.cause]
            for outcome in chosen[:_MOST_SHOWN_OF_A_STATUS]:
                reason = _headline(outcome) if status in ("fail", "unreadable") else ""
                lines.append(f"{status:<11}{outcome.name}  {reason}".rstrip())
            if len(chosen) > _MOST_SHOWN_OF_A_STATUS:
                lines.append(f"{status:<11}and {len(chosen) - _MOST_SHOWN_OF_A_STATUS:,} more")
        passed = [outcome for outcome in self.outcomes if outcome.status == "pass"]
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        headline = {"pass": "PASS", "blind": "BLIND"}.get(self.status, "FAIL")
        lines.append(f"{headline}: {len(self.outcomes):,} cases of {self.suite}: {counts}")
        if passed:
            exact, margin = sum(x.exact for x in passed), max(x.margin or 0 for x in passed)
            lines.append(
                f"  passes    {exact:,} have the same bits; the closest call uses {margin:.0%} of its limits"
            )
        evidence = collections.Counter(outcome.evidence for outcome in self.outcomes)
        lines += [f"  evidence  {evidence[x]:,} {note}" for x, note in EVIDENCE_NOTES.items() if evidence[x]]
        remarks = collections.Counter(line for outcome in passed for line in outcome.details.splitlines())
        lines += [f"  note      in {count:,} passes: {remark}" for remark, count in remarks.items()]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        cases = json_safe([outcome._asdict() for outcome in self.outcomes])
        return {
            "suite": self.suite,
            "status": self.status,
            "ok": self.ok,
            "counts": self.counts,
            "cases": cases,
        }

    def to_junit(self) -> bytes:
        """A wrong output is a failure. A missing, unreadable or blind one is an error of that type."""
        skip_missing = self.allow_missing and self.status != "missing"
        tags = {"fail": "failure", "missing": "skipped" if skip_missing else "error"}
        root, name, totals = (
            ElementTree.Element("testsuites"),
            _in_xml(self.suite),
            collections.Counter[str](),
        )
        suite = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(self.outcomes)))
        for outcome in self.outcomes:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=outcome.name)
            if outcome.status != "pass":
                tag = tags.get(outcome.status, "error")
                totals[tag] += 1
                trouble = ElementTree.SubElement(
                    case, tag, type=outcome.status, message=_in_xml(_headline(outcome))
                )
                trouble.text = _in_xml(outcome.details)
            if outcome.evidence is not None:
                ElementTree.SubElement(
                    case, "system-out"
                ).text = f"evidence: {EVIDENCE_NOTES[outcome.evidence]}"
        for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            suite.set(attribute, str(totals[tag]))
        ElementTree.indent(root)
        return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _headline(outcome: Outcome) -> str:
    return outcome.details.partition("\n")[0].removeprefix("FAIL: ")


def _in_xml(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
