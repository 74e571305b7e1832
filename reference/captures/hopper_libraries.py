"""Holds the recipes of cuBLAS and of attention kernels against a Hopper GPU, and captures a sample.

    python -m reference.captures.hopper_libraries --cases 400 --shapes 2000 -o reference/captures

It needs PyTorch with CUDA, Triton and fa3-fwd.
The exit code is 1 if a bit differs where a recipe claims to be measured.
"""

import argparse
import collections
import importlib.metadata
import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import torch

import lpemu as lp
from lpemu.core.outputs import differing
from lpemu.formats.arrays import codes_of
from lpemu.formats.convert import to_float32
from lpemu.native.threads import thread_count
from reference.captures.library_calls import call, call_gemm, kernels_of
from reference.captures.library_cases import (
    ATTENTION,
    RECIPES,
    SAMPLE,
    digest_of_inputs,
    problem_of,
    random_case,
)

_SURVEY_SEEDS, _SHAPES_AT_ONCE = 1 << 20, 500


def compare(case):
    """The case, with how it came out. Outside a recipe's confirmed shapes, a mismatch goes to `identify`."""
    problem, recipe = problem_of(case), RECIPES[case["family"]]
    try:
        out, lse = call(case, problem)
    except (RuntimeError, ValueError) as error:
        return case | {"outcome": "refused by PyTorch", "error": str(error)[:100], "values": 0}
    result = lp.emulate(problem, recipe)
    wrong = int(differing(to_float32(out), to_float32(result.out)).sum())
    if lse is not None and lp.get_recipe(recipe).lse_formula != "flash":
        # Its logarithm is not modelled, so the LSE need only pass.
        wrong += lp.check(problem, out, recipe, lse).status == "fail"
    elif lse is not None:
        # The library marks rows without weight, and NaN, with +Inf.
        wrong += int(differing(lse, result.lse)[np.isfinite(result.lse)].sum())
    report = case | {"values": out.size, "differing": wrong}
    if result.evidence == "measured":
        return report | {"outcome": "confirmed shape: " + ("BITS DIFFER" if wrong else "same bits")}
    if not wrong:
        return report | {"outcome": "other shape: same bits"}
    report["verdicts"] = [lp.check(problem, out, known).status for known in (recipe, None)]
    if lp.identify(problem, out, start=recipe).found:
        return report | {"outcome": "other shape: same bits under an identified recipe"}
    kernels = kernels_of([lambda: call(case, problem)])[0]
    return report | {"outcome": "other shape: not reproduced", "kernels": kernels}


def survey(family, first):
    """Of random shapes that count as confirmed: how many, and those that are not one unsplit Hopper kernel."""
    cases = []
    for seed in range(first, first + _SHAPES_AT_ONCE):
        case = random_case(family, seed, largest=8192, most_work=1 << 40)
        problem = problem_of(case, hollow=True)
        if lp.get_recipe(RECIPES[family]).resolved(problem).evidence == "measured":
            cases.append(case)

    def launch(case):
        try:
            call_gemm(case, problem_of(case, hollow=True), hollow=True)
        except (RuntimeError, ValueError):
            case["refused"] = True

    launched = kernels_of([lambda case=case: launch(case) for case in cases])
    run = [
        case | {"kernels": kernels}
        for case, kernels in zip(cases, launched, strict=True)
        if "refused" not in case
    ]
    return len(run), [x for x in run if len(x["kernels"]) != 1 or "nvjet" not in x["kernels"][0][0]]


def capture_sample(path, versions):
    problems = {name: problem_of(case) for name, case in SAMPLE.items()}
    launched = kernels_of([lambda name=name: call(SAMPLE[name], problems[name]) for name in SAMPLE])
    arrays, notes = {}, {}
    for (name, problem), kernels in zip(problems.items(), launched, strict=True):
        out, lse = call(SAMPLE[name], problem)
        arrays[name] = codes_of(out if lse is None else out[:1])
        arrays |= {} if lse is None else {f"{name}.lse": lse[:1]}
        notes[name] = {"inputs": digest_of_inputs(problem), "kernels": kernels}
    np.savez_compressed(path, **arrays, notes=json.dumps({"versions": versions, "cases": notes}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=400, help="random calls to compare, for each family")
    parser.add_argument(
        "--shapes", type=int, default=2000, help="further GEMM shapes to trace, for each family"
    )
    parser.add_argument(
        "--family", action="append", choices=RECIPES, help="only these; the others' counts stay"
    )
    parser.add_argument("--log", type=Path, help="write each case and its outcome here, as lines of JSON")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="the folder for the sample and the counts"
    )
    options = parser.parse_args()
    cublas = next(
        x for x in importlib.metadata.distributions() if x.name.replace("_", "-").startswith("nvidia-cublas")
    )
    versions = {
        "gpu": torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "cublas": cublas.version,
        "cudnn version": str(torch.backends.cudnn.version()),
        **{f"{name} version": importlib.metadata.version(name) for name in ("triton", "fa3-fwd")},
    }
    counts = {family: collections.Counter() for family in options.family or RECIPES}
    workers = thread_count()
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", LPEMU_THREADS="1")
    with (
        multiprocessing.get_context("spawn").Pool(workers) as pool,
        open(options.log or os.devnull, "w") as log,
    ):
        surveys = [
            (family, pool.apply_async(survey, (family, _SURVEY_SEEDS + first)))
            for family in counts.keys() - set(ATTENTION)
            for first in range(0, options.shapes, _SHAPES_AT_ONCE)
        ]
        cases = [random_case(family, seed) for seed in range(options.cases) for family in counts]
        reports = pool.imap_unordered(compare, cases)
        capture_sample(options.output / "hopper_libraries.npz", versions)
        for family, job in surveys:
            traced, odd = job.get()
            counts[family].update({"traced shapes": traced, "traced shapes: OTHER KERNEL": len(odd)})
            log.writelines(f"{json.dumps(case)}\n" for case in odd)
        for report in reports:
            print(json.dumps(report), file=log, flush=True)
            tally = counts[report["family"]]
            tally[report["outcome"]] += 1
            tally["confirmed shape: values"] += report["values"] * report["outcome"].startswith("confirmed")
            tally["other shape: CHECK FAILS"] += "fail" in report.get("verdicts", ())
    earlier = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    summary = json.dumps(
        earlier | versions | {family: dict(sorted((+tally).items())) for family, tally in counts.items()},
        indent=1,
    )
    (options.output / "hopper_libraries.json").write_text(f"{summary}\n", encoding="utf-8")
    print(summary)
    return int(any(outcome[-1].isupper() for tally in counts.values() for outcome in +tally))


if __name__ == "__main__":
    sys.exit(main())
