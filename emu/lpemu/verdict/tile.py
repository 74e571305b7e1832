"""The verdict on a tile transfer, which moves bits and so has no tolerance."""

import math
from typing import Any

import numpy as np

from lpemu.tiles.transfer import Transfer, TransferCheck, check
from lpemu.verdict.verdict import Finding, Verdict


def judge(transfer: Transfer, observed: Any) -> Verdict:
    return verdict_of(transfer, check(transfer, observed))


def verdict_of(transfer: Transfer, checked: TransferCheck) -> Verdict:
    """A transfer is blind if it would also pass had nothing been moved."""
    count = int(np.count_nonzero(checked.wrong))
    idle = transfer.memory if transfer.tile is not None else np.zeros_like(transfer.result())
    return Verdict(
        status="fail" if count else "blind" if check(transfer, idle).ok else "pass",
        exact=not count,
        problem=transfer.describe(),
        against="every outcome that the PTO ISA allows",
        evidence=None,
        elements=checked.wrong.size,
        differing=count,
        reason=""
        if count or not check(transfer, idle).ok
        else "the transfer would also pass had nothing been moved",
        findings=(
            Finding(
                "bits",
                math.inf if count else 0.0,
                "; ".join(map(str, checked.mismatches)) or "none differ",
                "proof",
            ),
        ),
    )
