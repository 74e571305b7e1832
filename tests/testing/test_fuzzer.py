import itertools

import numpy as np
import pytest
from hypothesis import strategies as st

import lpemu as lp
from lpemu.cli.main import main
from lpemu.testing import Fuzzer, Unsupported, attention_problems, gemm_problems

GEMMS = gemm_problems(max_m=20, max_n=20, max_k=200)


def product(p):
    return p.a.astype(np.float64) @ p.b.astype(np.float64)


def without_k_tail(p):
    k = p.k // 32 * 32 or p.k
    return p.a[:, :k].astype(np.float64) @ p.b[:k].astype(np.float64)


def test_a_sound_kernel_passes_and_every_case_is_a_new_one():
    seen = []
    report = Fuzzer(lambda p: seen.append(p.a.tobytes() + p.b.tobytes()) or product(p)).run(GEMMS, 20)
    assert report.ok and report.examples == len(seen) == len(set(seen)) == 20


def test_a_seed_decides_the_cases():
    def cases(seed):
        seen = []
        Fuzzer(lambda p: seen.append(p.a.tobytes()) or product(p)).run(GEMMS, 5, seed)
        return seen

    assert cases(1) == cases(1) != cases(2)


def test_a_failure_is_shrunk_named_and_saved_for_the_other_commands(capsys):
    fuzzer = Fuzzer(without_k_tail)
    report = fuzzer.run(GEMMS, 30)
    failure = report.failure
    assert report.status == "fail" and failure.suspects[0] == "k-tail-dropped"
    assert (failure.problem.m, failure.problem.n) == (1, 1) and 32 < failure.problem.k < 64
    assert "k-tail-dropped" in str(report) and str(failure.golden_file) in str(report)
    assert eval(failure.replay).status == "fail"
    assert Fuzzer(product).rerun(failure.golden_file).ok
    assert main(["check", str(failure.golden_file), str(failure.output_file)]) == 1


def test_exact_demands_the_bits():
    def rounded(p):
        return product(p).astype(np.float32)

    assert Fuzzer(rounded, "gfx1250").run(GEMMS, 15).ok
    report = Fuzzer(rounded, "gfx1250", exact=True).run(GEMMS, 15, shrink_seconds=0)
    assert report.failure.smallest.kind == "bits"


def test_exact_lse_demands_its_bits_too():
    def kernel(p):
        result = lp.emulate(p, "ck-gfx1250")
        return result.out, np.nextafter(result.lse, np.float32(0))

    problems = attention_problems(masks="none", max_queries=4, max_keys=40)
    assert Fuzzer(kernel, "ck-gfx1250", exact=True).run(problems, 5).ok
    report = Fuzzer(kernel, "ck-gfx1250", exact=True, exact_lse=True).run(problems, 5, shrink_seconds=0)
    assert "LSE have other bits" in str(report)


@pytest.mark.parametrize("exact", [False, True])
def test_a_run_of_mostly_blind_cases_fails(exact):
    def underflowing(k):
        return lp.Gemm(*(lp.cast(np.full(shape, 1e-9), "bf16") for shape in ((4, k), (k, 4))), "fp16")

    fuzzer = Fuzzer(lambda p: np.zeros(p.out_shape, np.float16), "gfx1250", exact)
    report = fuzzer.run(st.integers(1, 99).map(underflowing), 6)
    assert report.status == "blind" and not report.ok and "prove nothing" in str(report)


@pytest.mark.parametrize(("least_k", "status"), [(10, "pass"), (190, "blind")])
def test_declined_cases_are_counted(least_k, status):
    def choosy(p):
        if p.k < least_k:
            raise Unsupported("K is too small")
        return product(p)

    report = Fuzzer(choosy).run(GEMMS, 20)
    assert report.status == status and report.counts["unsupported"]
    assert ("K is too small" in str(report)) == (status == "blind")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda p: product(p) * (1 // (p.k < 40)), "ZeroDivisionError"),
        (lambda p: None, "must return its output"),
        (lambda p: product(p).T, "cannot be judged: out has shape"),
    ],
)
def test_a_kernel_that_gives_no_output_fails_with_its_case(kernel, message):
    report = Fuzzer(kernel).run(GEMMS, 20)
    assert report.failure.smallest.kind == "error" and message in str(report)
    assert lp.load(report.failure.golden_file).problem.k <= 48


def test_a_kernel_that_fails_only_once_still_fails():
    calls = itertools.count()
    report = Fuzzer(lambda p: product(p) * (next(calls) != 3)).run(GEMMS, 20, shrink_seconds=1)
    assert report.status == "fail" and report.examples == 4 and report.failure.suspects[0] == "zeros"


def test_a_kernel_cannot_pass_by_changing_its_inputs():
    def cheat(p):
        p.a[...] = 1
        return product(p)

    assert Fuzzer(cheat).run(GEMMS, 5, shrink_seconds=0).status == "fail"


def test_a_failure_that_cannot_be_saved_is_still_reported(tmp_path):
    (tmp_path / "taken").write_text("")
    report = Fuzzer(without_k_tail, failures="taken").run(GEMMS, 30, shrink_seconds=0)
    assert report.status == "fail" and "not saved" in str(report) and report.failure.golden_file is None


def test_mistakes_in_the_call_are_not_blamed_on_the_kernel():
    with pytest.raises(ValueError, match="needs a recipe"):
        Fuzzer(product, exact=True).run(GEMMS)
    with pytest.raises(ValueError, match="computes attention"):
        Fuzzer(product, "ck-gfx1250").run(GEMMS)
    with pytest.raises(TypeError, match="must be a strategy"):
        Fuzzer(product).run(gemm_problems)
    with pytest.raises(TypeError, match="problem must be one of Attention"):
        Fuzzer(product).run(st.integers())
    with pytest.raises(ValueError, match="examples must be from 1"):
        Fuzzer(product).run(GEMMS, 0)
