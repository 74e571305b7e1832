import pytest

import lpemu as lp

torch = pytest.importorskip("torch")


def test_only_an_error_like_a_further_rounding_hints_at_a_cast():
    x, weight = torch.randn(2, 16, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    problem = lp.Op(lambda x, weight: (x.float().sigmoid() * weight).bfloat16(), x, weight)
    right = x.float().sigmoid() * weight
    spoilt = right.clone()
    spoilt[3, 7] *= 1.02
    verdicts = [lp.check(problem, out.bfloat16()) for out in (x.sigmoid() * weight, right * 1.003, spoilt)]
    assert [verdict.status for verdict in verdicts] == ["fail"] * 3
    assert ["same cast in the reference" in repr(verdict) for verdict in verdicts] == [True, False, False]
