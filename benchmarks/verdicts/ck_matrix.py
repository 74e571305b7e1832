"""Scores the verdict and `explain` on CK's matrix of cases: `python -m benchmarks.verdicts.ck_matrix [--seed N]`."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import lpemu as lp
from benchmarks.verdicts.ck_trials import CK_MATRIX, JUDGES, Run, matrix_problem, pick, trials

SAMPLE = Path(__file__).resolve().parents[3] / "shared/samples/smollm2-layer12.safetensors"
# The limits were set on other seeds.
HELD_OUT_SEED = 2028


def real_problems(path: Path, rng: np.random.Generator) -> Iterator[lp.Attention]:
    tensors = load_file(path)
    for kind in ("pt", "ph", "bs"):
        for out_format in ("e4m3fn", "bf16", "fp32"):
            options = {
                "mask": pick(rng, ("b", "b:128,0,4")),
                "sink": pick(rng, (None, 2.0)),
                "out_format": out_format,
            }
            yield lp.quantize_attention(*(tensors[name] for name in "qkv"), kind, **options)


def rejected(runs: list[Run], judge: str) -> str:
    return f"{sum(run.statuses[judge] == 'fail' for run in runs):,}"


def report(runs: list[Run]) -> str:
    groups = {
        "Sound variants of the recipe": ("sound", True),
        "Sound kernels with other recipes": ("other kernel", True),
        "Faults that the case exposes": ("fault", True),
        "Faults below that size, or with no effect": ("fault", False),
        **{kind.capitalize(): (kind, True) for kind in ("gain 1.003", "row × 1.25", "gain 1.05")},
    }
    lines = [f"| Rejected | of | {' | '.join(JUDGES)} |", "|---" * (len(JUDGES) + 2) + "|"]
    for title, key in groups.items():
        chosen = [run for run in runs if (run.kind, run.exposed) == key]
        counts = [
            "–" if (key[0], judge) == ("other kernel", "recipe") else rejected(chosen, judge)
            for judge in JUDGES
        ]
        lines.append(f"| {title} | {len(chosen):,} | {' | '.join(counts)} |")
    explained = [run for run in runs if run.kind == "fault" and run.suspects is not None]
    first = sum(run.suspects[:1] == (run.label,) for run in explained)
    tied = sum(run.label in run.suspects[1:] for run in explained)
    noise = [run for run in runs if run.kind == "noise"]
    sound = [run for run in runs if run.kind in ("sound", "other kernel")]
    with_recipe = max(run.margins["recipe"] for run in sound if run.kind == "sound")
    return "\n".join(
        [
            *lines,
            "",
            f"True fault first: {first} of {len(explained)}; reported as a tie with the first in {tied} more.",
            f"Plain noise with a suspect: {sum(bool(run.suspects) for run in noise)} of {len(noise)}.",
            f"Largest share of a limit that a sound run used: {with_recipe:.2f} with the recipe, "
            f"{max(run.margins['no recipe'] for run in sound):.2f} without.",
            f"Blind: {sum('blind' in run.statuses.values() for run in runs)} runs.",
        ]
    )


def mistakes(runs: list[Run]) -> Iterator[str]:
    wanted = {"sound": ("pass", "pass"), "other kernel": (None, "pass"), "gain 1.05": ("fail", "fail")}
    for run in runs:
        statuses = zip(JUDGES, wanted.get(run.kind, ("fail", None)), strict=False)
        wrong = [
            f"{judge}: {run.statuses[judge]}"
            for judge, status in statuses
            if status not in (None, run.statuses[judge])
        ]
        if run.suspects is not None and (
            run.label not in run.suspects if run.kind == "fault" else run.suspects
        ):
            wrong.append(f"suspects {run.suspects}")
        if wrong and run.exposed:
            yield f"{run.kind}, {run.label}: {', '.join(wrong)}. {run.detail}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=HELD_OUT_SEED)
    parser.add_argument("--cases", type=int, default=len(CK_MATRIX), help="run a random part of the matrix")
    parser.add_argument("--sample", type=Path, default=SAMPLE, help="safetensors file with real q, k and v")
    options = parser.parse_args()
    rng, runs = np.random.default_rng(options.seed), []
    entries = [CK_MATRIX[index] for index in rng.permutation(len(CK_MATRIX))[: options.cases]]
    problems = (matrix_problem(entry, rng) for entry in entries)
    if not options.sample.exists():
        print(f"{options.sample} is missing, so no real input is run", file=sys.stderr)
    for source in (real_problems(options.sample, rng) if options.sample.exists() else (), problems):
        for problem in source:
            runs += (new := trials(problem, rng, faults=6, explained=1))
            for mistake in mistakes(new):
                print(mistake, file=sys.stderr, flush=True)
    print(report(runs))


if __name__ == "__main__":
    main()
