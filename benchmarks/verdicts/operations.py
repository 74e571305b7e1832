"""How well lp.Op judges: other people's kernels, planted faults, the kinds of its own, and its cost.

python -m benchmarks.verdicts.operations [kernels faults kinds cost torch] [--device cuda] [--only TEXT] [--save FILE]

On a CPU, Triton's kernels run as AMD machine code.
"""

import argparse
import contextlib
import json
import sys
from collections import Counter

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import lpemu as lp
from benchmarks.verdicts.operations_corpus import DTYPES, OPERATIONS, inputs_of

PARTS = ("kernels", "faults", "kinds", "cost", "torch")


def is_close(found, expected) -> bool:
    """What `torch.testing.assert_close` says with its defaults, of the reference as it runs in its own dtypes."""
    try:
        torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), check_dtype=False)
    except AssertionError:
        return False
    return True


def kernels(options) -> int:
    """Prints a row for each operation, and gives the number of false alarms."""
    print(
        "| Operation | Cases | Blind | Fail in bf16 | in fp16 | Largest share of a limit | assert_close's |"
    )
    sample, alarms = {}, 0
    for name, operation in OPERATIONS.items():
        if not any(part in name for part in options.only):
            continue
        counts, margin = Counter(), 0.0
        for format in DTYPES:
            passed = []
            for seed in range(options.seed, options.seed + options.cases):
                inputs = inputs_of(name, format, seed, options.device)
                op, eager = lp.Op(operation.reference, *inputs), operation.reference(*inputs)
                is_emulated = operation.needs_gpu and options.device == "cpu"
                # Liger's cross entropy asks for 32 waves, which must then have 32 lanes.
                arch = "gfx1250" if "cross entropy" in name else "gfx950"
                with lp.amdgpu.triton(arch) if is_emulated else contextlib.nullcontext():
                    out = operation.kernel(*inputs)
                verdict = lp.check(op, out, allow=operation.takes)
                counts.update([verdict.status, (verdict.status, format), is_close(out, eager)])
                margin = max(margin, verdict.margin)
                if verdict.ok:
                    passed.append((verdict.elements, seed, tree_leaves(out)))
                elif options.verbose:
                    print(f"{name}, {format}, seed {seed}: {verdict}")
            for _, seed, outputs in sorted(passed, key=lambda case: case[:2])[:1]:
                for number, x in enumerate(outputs):
                    key = json.dumps(
                        [name, format, seed, number, str(x.dtype).removeprefix("torch."), x.shape]
                    )
                    sample[key] = x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        alarms += 0 if operation.flaw else counts["fail"]
        label = f"{name} ({operation.flaw})" if operation.flaw else name
        by_format = " | ".join(str(counts["fail", format]) for format in DTYPES)
        cases = len(DTYPES) * options.cases
        print(
            f"| {label} | {cases} | {counts['blind']} | {by_format} | {margin:.2f} | {counts[False]} |",
            flush=True,
        )
    if options.save:
        np.savez_compressed(options.save, **sample)
    return alarms


def saved_outputs(path) -> dict[tuple[str, str, int], list[torch.Tensor]]:
    """What `--save` wrote, by operation, format and seed."""
    cases = {}
    for key, data in np.load(path).items():
        name, format, seed, _, dtype, shape = json.loads(key)
        tensor = torch.from_numpy(data).view(getattr(torch, dtype)).reshape(shape)
        cases.setdefault((name, format, seed), []).append(tensor)
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; the default is the first four")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int, default=50, help="for each operation and format")
    parser.add_argument("--seed", type=int, default=3000, help="the first one")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the operations' names")
    parser.add_argument(
        "--save", help="keep the smallest passing outputs, as reference/captures/operations-NAME.npz"
    )
    parser.add_argument(
        "--verbose", action="store_true", help="print each verdict that is not as it should be"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    # Otherwise cuDNN would take that shortcut.
    torch.backends.cudnn.allow_tf32 = False
    from benchmarks.verdicts import operations_cost, operations_faults, operations_kinds, operations_torch

    runs = (
        kernels,
        operations_faults.main,
        operations_kinds.main,
        operations_cost.main,
        operations_torch.main,
    )
    wrong = [dict(zip(PARTS, runs, strict=True))[part](options) for part in options.parts or PARTS[:4]]
    return int(any(wrong))


if __name__ == "__main__":
    sys.exit(main())
