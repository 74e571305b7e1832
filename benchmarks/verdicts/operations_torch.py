"""torch's own catalogue of operators and test inputs, each operator as its own reference. It needs `expecttest`."""

import itertools
import warnings
from collections import defaultdict

import torch

import lpemu as lp

_SAMPLES, _EVERY = 40, 4
# Their outputs are undefined, sparse, or need a GPU's compiler.
_LEFT_OUT = ("empty", "sparse", "jiterator")


def _gradient(function):
    def backward(x, *args, **kwargs):
        y = function(x, *args, **kwargs)
        y = y[0] if isinstance(y, tuple | list) else y
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
        return torch.autograd.grad(y, x, grad, allow_unused=True)

    return backward


def _outcome(function, samples) -> str:
    outcome = "no usable sample"
    for sample in samples:
        try:
            torch.manual_seed(0)
            out = function(sample.input, *sample.args, **sample.kwargs)
        except (RuntimeError, TypeError, AttributeError):
            continue
        try:
            torch.manual_seed(0)
            if lp.check(lp.Op(function, sample.input, *sample.args, **sample.kwargs), out).status == "fail":
                return "fail"
            outcome = "pass"
        except (ValueError, TypeError) as error:
            if "no elements" not in str(error) and "must return" not in str(error):
                return "refused"
    return outcome


def main(options) -> int:
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    print("\n| Dtype | Pass | Operators that pass | Refused | Fail |")
    for dtype, is_backward in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        names = defaultdict(list)
        for entry in op_db:
            has = entry.supported_backward_dtypes if is_backward else entry.supported_dtypes
            is_left_out = any(word in entry.name for word in _LEFT_OUT) or (
                is_backward and not entry.supports_autograd
            )
            if dtype in has(options.device) and not is_left_out:
                samples = entry.sample_inputs(options.device, dtype, requires_grad=is_backward)
                function = _gradient(entry.op) if is_backward else entry.op
                names[_outcome(function, list(itertools.islice(samples, 0, _SAMPLES, _EVERY)))].append(
                    entry.name
                )
        counts = " | ".join(str(len(names[outcome])) for outcome in ("pass", "refused", "fail"))
        print(
            f"| {dtype} | {'backward' if is_backward else 'forward'} | {counts} |", *names["fail"], flush=True
        )
    return 0
