"""Keeps a sample of a GPU run for the tests: `python -m reference.captures.other_kernels FOLDER`.

The folder is the `--output` of benchmarks.verdicts.others. For each kernel this keeps the two smallest runs that
passed, and the smallest that named a shortcut. Real inputs cannot be made again from a seed, so they are left out.
"""

import json
import sys
from pathlib import Path

import numpy as np

STORED = Path(__file__).with_suffix(".npz")
_KEPT = {"pass": 2, "named": 1}


def main(folder: Path) -> None:
    outputs = np.load(folder / "outputs.npz")
    keys = {tuple(json.loads(key)[0]): key for key in outputs}
    runs = [run for run in json.loads((folder / "runs.json").read_text()) if run["fault"] is None]
    runs.sort(key=lambda run: run["case"]["queries"] * run["case"]["keys"] * run["case"]["dim"])
    groups: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        case = run["case"]
        if case["kind"] != "real" and tuple(case.values()) in keys:
            groups.setdefault((case["kernel"], run["status"]), []).append(keys[tuple(case.values())])
    kept = (key for (_, status), group in groups.items() for key in group[: _KEPT.get(status, 0)])
    np.savez_compressed(STORED, **{key: outputs[key] for key in kept})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
