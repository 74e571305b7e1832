"""The truth is the reference in float64, whatever the reference does; or the reference is refused."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

import lpemu as lp
from lpemu.base.checks import is_refusal


def test_the_reference_sees_its_arguments_unchanged_and_its_casts_do_not_narrow(normal):
    seen = []

    def reference(x, *, power):
        seen.append((x.dtype, x.stride(), x.float().dtype, (x * 2).dtype, power))
        return (x.float() / 3).to(x.dtype).half().pow(power)

    x = normal(8, 6).T[::2]
    op = lp.Op(reference, x, power=3)
    assert seen == [(torch.bfloat16, (2, 6), torch.float32, torch.bfloat16, 3)]
    np.testing.assert_allclose(lp.truth(op).out, (x.double().numpy() / 3) ** 3, rtol=1e-15)
    assert op.outputs["out"].format.name == "fp16"


def updates(x, index):
    out = torch.zeros(5, 4, dtype=x.dtype)
    row = out[1]
    out.index_add_(0, index, x)
    out[2:, 1] *= x[:3, 0]
    row.sub_(1).unsqueeze_(0)
    torch.mul(x[0], 3, out=out[0])
    return out + row, torch.exp(x, out=x.new_empty(0))


def indexing(x, index):
    counts = torch.bincount(index, minlength=5).tolist()
    parts = x[index.argsort(stable=True)].split(counts)
    kept = x[x[:, 0] > x[:, 0].mean().item()]
    return {
        "sums": torch.stack([part.sum(0) for part in parts]),
        "rest": (kept, None, index // 2 + (index & 1)),
    }


def gradients(x, index):
    x = x.detach().requires_grad_()
    loss = functional.cross_entropy(functional.layer_norm(x, (4,)) @ x.T, index)
    loss.backward()
    return loss, x.grad


@torch.inference_mode()
def inferring(x, index):
    return functional.linear(functional.embedding(index, x).view(2, 3, 4), x).var(-1).cumprod(0)


def attending(x, index):
    q = x.view(1, 2, 3, 4)
    return functional.scaled_dot_product_attention(q, q[:, :1], q[:, 1:], is_causal=True, enable_gqa=True)


def rotating(x, index):
    """As in Llama's first code."""
    x = x.to(torch.promote_types(x.dtype, torch.float32)).detach().requires_grad_()
    turns = torch.polar(torch.ones_like(x[:, :2]), x[:, :2].detach() * 9)[index]
    out = torch.view_as_real(torch.view_as_complex(x.reshape(6, 2, 2)) * turns).flatten(1)
    return out, torch.autograd.grad(out, x, x.detach().cos())[0]


def optimizing(x, index):
    weight = x.clone().requires_grad_()
    weight.grad = (
        torch.tensor([x[0, 0], x[1, 1]]).repeat(2) * torch.histc(index.to(x.dtype), 6, 0, 5)[:, None]
    )
    torch.optim.AdamW([weight], 0.1, foreach=True).step()
    return weight.tensor_split(index[1:2])


@pytest.mark.parametrize(
    "reference", [updates, indexing, gradients, inferring, attending, rotating, optimizing]
)
def test_the_truth_is_what_torch_gives_in_float64(reference, normal):
    x, index = normal(6, 4), torch.tensor([4, 1, 1, 0, 3, 2])
    op = lp.Op(reference, x, index)
    expected = op.by_name(reference(x.double(), index))
    assert list(expected) == list(op.outputs)
    for name, truth in lp.truth(op).outputs.items():
        np.testing.assert_allclose(truth, expected[name].detach().numpy(), rtol=1e-12, atol=1e-15)
    assert lp.check(lp.Op(reference, x.float(), index), reference(x.float(), index)).ok


def test_a_reference_that_returns_nothing_gives_the_arguments_that_it_wrote(normal):
    def step(weight, momentum, grad):
        momentum.mul_(0.9).add_(grad)
        weight.add_(momentum, alpha=-0.1)

    tensors = [normal(8, 32) for _ in range(3)]
    before = [x.clone() for x in tensors]
    op = lp.Op(step, *tensors)
    assert all(map(torch.equal, tensors, before))
    step(*tensors)
    assert lp.check(op, tensors[:2]).ok and not lp.check(op, before[:2]).ok


def test_a_module_is_left_as_it_was_and_later_changes_do_not_reach_the_op(normal):
    layer, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).bfloat16(), normal(16, 8)
    layer[0].weight.grad = earlier = torch.ones_like(layer[0].weight)

    def reference(x):
        layer(x).float().sin().sum().backward()
        return layer[0].weight.grad

    op = lp.Op(reference, x)
    assert layer[0].weight.grad is earlier and layer[0].bias.grad is None and earlier.eq(1).all()
    assert not layer[1].running_mean.any() and layer[1].num_batches_tracked == 0
    budget = lp.budget(op).to_dict()
    layer[0].weight.data.zero_(), x.zero_(), op.args[0].zero_()
    assert lp.budget(op).to_dict() == budget and budget["total"]["rms"] > 0


def test_random_numbers_are_those_that_the_next_call_would_draw(normal):
    generator = torch.Generator().manual_seed(5)

    def reference(x):
        return functional.dropout(x, 0.25) + torch.randn(x.shape, generator=generator, dtype=x.dtype)

    x = normal(16, 64)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        op = lp.Op(reference, x)
        first, second = reference(x), reference(x)
    assert lp.check(op, first).ok and lp.check(op, second).status == "fail"


def test_autocast_holds_in_every_run(normal):
    a, b = normal(32, 64, dtype=torch.float32), normal(64, 32, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        op, out = lp.Op(torch.mm, a, b), a @ b
    assert op.outputs["out"].format.name == "bf16" and lp.check(op, out).ok
    assert {stage.name.split()[0] for stage in lp.budget(op) if stage.name.endswith("(bfloat16)")} == {
        "to",
        "mm",
    }


def test_a_tensor_that_a_reference_caches_still_works_outside(normal):
    cache = {}

    def reference(x):
        return x * cache.setdefault("table", torch.arange(8).cos())

    x = normal(4, 8)
    op = lp.Op(reference, x)
    assert torch.allclose(cache["table"] + 0, torch.arange(8).cos()) and lp.check(op, reference(x)).ok


@torch.library.custom_op("lpemu_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def catches_everything(x):
    try:
        return torch.linalg.inv(x.float())
    except ValueError:
        return x


def reads_changed_bits(x):
    x = x.float()
    x.view(torch.int32).add_(1)
    return x * 2


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        (twice, "lpemu_tests.twice"),
        (lambda x: torch.fft.rfft(x.float()).real, "aten._fft_r2c"),
        (torch.special.i0, "i0"),
        (catches_everything, "linalg_inv_ex"),
        (lambda x: torch.from_numpy(np.exp(x.float().numpy())), "Tensor.numpy"),
        (lambda x: x.data_ptr(), "Tensor.data_ptr"),
        (torch.nn.LazyLinear(4), "lazy module.*call it once first"),
        (reads_changed_bits, "view of another dtype"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(reference, name, normal):
    with pytest.raises(ValueError, match=f"cannot follow .*{name}") as caught:
        lp.Op(reference, normal(4, 4))
    assert is_refusal(caught.value)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: lp.Op(x, x), TypeError, "reference must be a function"),
        (lambda x: lp.Op(lambda x: x.sum().item(), x), TypeError, "its out is a float"),
        (lambda x: lp.Op(lambda x: {"y": x, "n": 3}, x), TypeError, "its n is an int; leave it out"),
        (lambda x: lp.Op(lambda x: x.to("meta"), x), ValueError, "meta device"),
        (lambda x: lp.Op(lambda x: x.to_sparse(), x), ValueError, "cannot follow .*sparse"),
        (lambda x: lp.check(lp.Op(torch.exp, x), x.to("meta")), ValueError, "out is on the meta device"),
        (lambda x: lp.check(lp.Op(torch.exp, x), x.to_sparse()), TypeError, "out is a sparse"),
        (lambda x: lp.Op(lambda x: None, x), ValueError, "must return a tensor"),
        (lambda x: lp.Op(torch.exp, x.to_sparse()), ValueError, "sparse"),
        (
            lambda x: lp.check(lp.Op(torch.exp, x), x.T),
            ValueError,
            r"shape \(8, 4\), but the reference's has \(4, 8\)",
        ),
        (
            lambda x: lp.check(lp.Op(torch.exp, x), x.half()),
            TypeError,
            "dtype float16, but the reference's has bfloat16",
        ),
        (lambda x: lp.check(lp.Op(torch.sort, x), x), TypeError, "out1 is missing|out0 is missing"),
        (lambda x: lp.check(lp.Op(torch.exp, x), x, "ck-gfx950"), ValueError, "recipe is given"),
        (lambda x: lp.check(lp.Op(torch.exp, x[:0]), x[:0]), ValueError, "no elements"),
    ],
)
def test_bad_input_is_named(call, error, cause, normal):
    with pytest.raises(error, match=cause) as caught:
        call(normal(4, 8))
    assert is_refusal(caught.value)


_WITHOUT_TORCH = """
import sys
class NoTorch:
    def find_spec(self, name, path, target=None):
        if name == "torch":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoTorch())
import lpemu as lp
from lpemu.core.registry import every_kind
assert "op" in [kind.name for kind in every_kind()]
assert lp.load(sys.argv[1]).problem.describe() == "exp(float32[3])"
try:
    lp.Op(abs, 1)
except ImportError as error:
    print(error)
"""


def test_without_torch_lpemu_works_and_op_says_what_to_install(tmp_path):
    lp.save(tmp_path / "case.safetensors", lp.Op(torch.exp, torch.ones(3)))
    run = subprocess.run(
        [sys.executable, "-c", _WITHOUT_TORCH, tmp_path / "case.safetensors"], capture_output=True
    )
    assert b"pip install torch" in run.stdout, run.stderr


@pytest.mark.parametrize("is_argument", [False, True])
def test_backward_adds_to_a_gradient_that_is_there(is_argument, normal):
    x, weight = normal(8, 64), normal(64).requires_grad_()

    def reference(x, weight=weight):
        (x * weight).square().sum().backward()
        return weight.grad

    once = reference(x).clone()
    op = lp.Op(reference, *(x, weight)[: 1 + is_argument])
    assert torch.equal(weight.grad, once)
    twice, weight.grad = reference(x), None
    for each in (op, op.with_reference(reference)) if is_argument else (op,):
        assert lp.check(each, twice).ok and lp.check(each, once).status == "fail"
    assert weight.grad is None


def test_a_write_that_is_not_returned_is_said_to_be_unjudged(normal):
    def reference(x, residual, returns_both=False):
        out = residual.add_(x) * 2
        return (out, residual) if returns_both else out

    x, residual = normal(8, 64), normal(8, 64)
    op, both = lp.Op(reference, x, residual), reference(x, residual.clone(), True)
    assert "also writes to residual" in str(lp.assert_ok(op, both[0]))
    assert "not judged" not in str(lp.assert_ok(lp.Op(reference, x, residual, True), both))
    with pytest.raises(ValueError, match="return it from the reference"):
        lp.check(op, both)


def test_a_module_keeps_what_a_plain_call_would_leave_in_it(normal):
    class Caching(torch.nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = ((torch.arange(64) * 0.7).to(x.dtype) * 0.3).cos()[None]
            self.last = x * self.table
            return self.last + 1

    x, module, plain = normal(8, 64), Caching(), Caching()
    op, out = lp.Op(module, x), plain(x)
    for _ in range(2):
        for name, kept in vars(copy.deepcopy(module)).items():
            if name in ("table", "last"):
                assert type(getattr(module, name)) is torch.Tensor and torch.equal(kept, getattr(plain, name))
        assert lp.check(op, out).ok and lp.check(op, out * 1.1).status == "fail"
