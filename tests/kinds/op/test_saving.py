"""Fuzzing with an Op, and files that hold its arguments and no code."""

import functools
import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional

import lpemu as lp
from lpemu.cli.main import main
from lpemu.testing import Fuzzer, fuzz
from lpemu.testing.plugin import session

FROZEN = Path(__file__).with_name("v2-op-scaled-softmax.safetensors")


def scaled_softmax(x, scale=1.0):
    return (x.float() * scale).softmax(-1).to(x.dtype)


@st.composite
def problems(draw, reference=scaled_softmax):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    x = torch.randn(draw(st.integers(1, 8)), draw(st.integers(2, 100)), generator=generator)
    return lp.Op(reference, x.bfloat16(), scale=draw(st.sampled_from([1.0, 0.5])))


def drops_the_tail(p):
    (x,), weights = p.args, (p.args[0].float() * p.kwargs["scale"]).exp()
    return (weights / weights[:, : max(x.shape[1] // 32 * 32, 32)].sum(-1, keepdim=True)).to(x.dtype)


def test_a_failure_shrinks_is_saved_and_replays(tmp_path, monkeypatch):
    fuzzer = Fuzzer(drops_the_tail, failures=tmp_path)
    failure = fuzzer.run(problems(), 30, shrink_seconds=5).failure
    assert failure.problem.args[0].shape == (1, 33) and failure.replay.endswith(", problems)")
    assert fuzzer.rerun(failure.golden_file, problems()).status == "fail"
    assert Fuzzer(lambda p: scaled_softmax(*p.args, **p.kwargs)).rerun(failure.golden_file, problems()).ok
    with pytest.raises(ValueError, match="holds no code"):
        fuzzer.rerun(failure.golden_file)
    monkeypatch.setattr(session, "replay", str(failure.golden_file))
    with pytest.raises(AssertionError, match="FAIL at case 1"):
        fuzz(problems(), isolate=False)(drops_the_tail)()
    monkeypatch.setattr("lpemu.testing.replay.EXAMPLES", 3)
    with pytest.raises(pytest.skip.Exception, match="does not draw"):
        fuzz(problems(lambda x, scale: x), isolate=False)(drops_the_tail)()
    changed = functools.wraps(scaled_softmax)(lambda x, scale: scaled_softmax(-x, scale))
    with pytest.raises(ValueError, match="has changed"):
        fuzzer.rerun(failure.golden_file, problems(changed))


@fuzz(problems(), device="cpu", examples=5)
def test_a_kernel_in_its_own_process_gets_the_arguments(p):
    return functional.softmax(p.args[0].float().mul_(p.kwargs["scale"]), -1).bfloat16()


def test_a_case_that_no_file_can_hold_still_fails_and_says_why(tmp_path):
    op = lp.Op(lambda x, activation: activation(x), torch.ones(4), lambda x: x.exp())
    failure = Fuzzer(lambda p: p.args[0], failures=tmp_path).run(st.just(op), 1).failure
    assert "args.1 is a function" in failure.unsaved and not list(tmp_path.iterdir())


def test_a_file_keeps_every_kind_of_argument_and_the_random_numbers(normal, tmp_path):
    def reference(x, others, *, options):
        noisy = (
            functional.dropout(x.clamp(max=options["top"]), 0.5)
            + others[0].float() * others[1][0] * others[2].imag[0]
        )
        return noisy.sum().to(options["dtype"]), noisy > 0, torch.autograd.grad(noisy.sum(), x)[0]

    x, codes = normal(6, 4).T.requires_grad_(), normal(1, 6).to(torch.float8_e4m3fn).expand(4, 6)
    turn = torch.tensor([1 + 2j, 3j])
    options = {"top": float("inf"), "dtype": torch.float16, "name": "x", "nothing": None}
    op = lp.Op(reference, x, [codes, (torch.tensor(3), True), turn], options=options)
    lp.save(path := tmp_path / "case.safetensors", op)
    torch.rand(1)
    golden = lp.load(path)
    for copy in (golden.problem, pickle.loads(pickle.dumps(op))):
        assert copy.kwargs == {"options": options} and copy.args[1][1] == (3, True)
        assert torch.equal(copy.args[1][2], turn)
        assert (copy.args[0].stride(), copy.args[1][0].stride()) == ((1, 4), (0, 1))
        assert lp.check(copy.with_reference(reference), golden.expected).ok
    assert "args.1.0" in lp.export(golden, tmp_path / "export")["tensors"]


def test_a_frozen_file_opens_and_the_commands_say_that_it_holds_no_code(capsys):
    golden, data = lp.load(FROZEN), FROZEN.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    assert set(header) == {"__metadata__", "args.0", "out"}
    out = functional.softmax(golden.problem.args[0].float() * 0.5, -1).bfloat16()
    assert all(lp.check(golden.problem.with_reference(scaled_softmax), x).ok for x in (out, golden.expected))
    assert main(["show", "--brief", str(FROZEN)]) == 0
    assert main(["verify", str(FROZEN)]) == 2 and "holds no code" in capsys.readouterr().err
