import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lpemu as lp
from lpemu.testing import attention_problems, fuzz, gemm_problems
from lpemu.testing.plugin import session


def run_pytest(*arguments):
    # Loaded by name, so that it does not matter whether the package's entry point is installed.
    command = [sys.executable, "-m", "pytest", "-p", "lpemu.testing.plugin", "-q", "-rA", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment).stdout


def test_a_users_module_under_pytest():
    shutil.copy(Path(__file__).with_name("kernels_of_a_user.py"), "test_mine.py")
    output = run_pytest(
        "test_mine.py", "--lpemu-examples=12", "--lpemu-seed=1", "--lpemu-failures=my failures"
    )
    assert "3 failed, 3 passed" in output, output
    assert "crashed its process (signal 11" in output and "hung: it gave no result in 0.5 s" in output
    assert re.search(r"test_tiles\[1\]: PASS: 12 cases", output)
    assert re.search(r"test_tiles\[32\]: FAIL at case \d+; suspect k-tail-dropped", output)
    assert len(list(Path("my failures").glob("*.safetensors"))) == 4

    _, *replay = shlex.split(re.search(r"replay +(pytest .*test_tiles.*)", output)[1])
    assert re.search(r"FAIL at case 1\b", run_pytest(*replay))
    Path("test_mine.py").write_text(Path("test_mine.py").read_text().replace("p.k // tile * tile", "p.k"))
    assert "PASS: 1 case " in run_pytest(*replay)


def test_the_plugin_imports_neither_hypothesis_nor_numpy():
    code = "import sys, lpemu.testing.plugin; print({'hypothesis', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.fixture
def torch(require):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    return importlib.import_module("torch")


def torch_attention(torch, use_sink):
    @fuzz(
        attention_problems(sink=True, masks="none", max_queries=20, max_keys=150), device="cpu", examples=10
    )
    def test(p):
        assert p.q.dtype == torch.float8_e4m3fn
        group = p.q.shape[1] // p.k.shape[1]
        k, v = (
            x.float().repeat_interleave(group, 1) * d for x, d in ((p.k, p.k_descale), (p.v, p.v_descale))
        )
        logits = p.q.float() * p.q_descale @ k.mT / p.q.shape[-1] ** 0.5
        sink = p.sink if use_sink and p.sink is not None else torch.full(p.q.shape[1:2], -torch.inf)
        lse = torch.logaddexp(logits.logsumexp(-1), sink[:, None])
        return ((logits - lse[..., None]).exp() @ v).bfloat16(), lse

    return test


def test_a_torch_kernel_without_a_recipe(torch):
    torch_attention(torch, use_sink=True)()
    with pytest.raises(AssertionError, match="suspect sink-dropped"):
        torch_attention(torch, use_sink=False)()


def test_block_scaled_operands_reach_torch_as_codes_and_scales(torch):
    @fuzz(
        gemm_problems(operands="e4m3/e8m0:32", layouts="rcr", k_multiple=32, max_k=96),
        device="cpu",
        examples=5,
    )
    def test(p):
        a, b = (
            x.codes.view(torch.float8_e4m3fn).double()
            * (x.scales.double() - 127).exp2().repeat_interleave(32, 1)
            for x in (p.a, p.b)
        )
        return a @ b.T

    test()


def test_a_missing_gpu_skips(monkeypatch, torch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(pytest.skip.Exception, match="needs a GPU"):
        fuzz(gemm_problems(), device="cuda")(lambda p: p.a @ p.b)()


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="needs a strategy first"):
        fuzz(lambda p: p)
    with pytest.raises(TypeError, match="must take the problem"):
        fuzz(gemm_problems())(lambda: None)


def test_a_replay_of_a_missing_file_is_a_usage_error():
    command = [sys.executable, "-m", "pytest", "-p", "lpemu.testing.plugin", "--lpemu-replay=missing"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--lpemu-replay" in run.stderr and "missing" in run.stderr and "Traceback" not in run.stderr


def test_a_replay_skips_a_test_of_another_kind(monkeypatch):
    lp.save("case", lp.random_gemm(m=2, n=2, k=16), "sm90")
    monkeypatch.setattr(session, "replay", "case")
    with pytest.raises(pytest.skip.Exception, match="for gemm, and this test takes attention"):
        fuzz(attention_problems())(lambda p: p.q)()
