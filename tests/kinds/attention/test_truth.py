import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpemu as lp
from lpemu.formats.arrays import dtype_of
from lpemu.kinds.attention.problem import heads_first
from reference import attention as slow
from tests.kinds.attention.cases import draw_problem, pick

FORMAT_OF_DTYPE = {"float32": "fp32", "float16": "fp16", "uint16": "bf16", "uint8": "e4m3fn"}


@pytest.mark.parametrize("n", range(13))
def test_the_truth_equals_cks_host_attention(shared, n):
    vectors = np.load(shared("ck/vectors/attention_host.npz"))
    case = json.loads(str(vectors["meta"]))[n]
    arrays = {name.split("_")[1]: vectors[name] for name in vectors if name.startswith(f"c{n}_")}
    format = lp.get_format(FORMAT_OF_DTYPE[arrays["q"].dtype.name])
    problem = lp.Attention(
        *(arrays[name].view(dtype_of(format))[None] for name in "qkv"),
        scale=case["scale_s"] or None,
        mask=case["mask"],
        sink=arrays.get("sink"),
        bias=arrays.get("bias"),
        alibi=arrays.get("slopes"),
        **{f"{name}_descale": case["descale"] for name in "qkv"},
    )
    truth = lp.truth(problem)
    # The host works in float32, and narrows P to a 16-bit input type.
    tolerance = format.epsilon / 2 if format.bits == 16 else 1e-5
    assert (abs(truth.out[0] - arrays["o"]) <= tolerance * arrays["absmag"]).all()
    np.testing.assert_allclose(truth.lse[0], arrays["lse"], rtol=2e-6, atol=2e-6)


def by_the_formula(problem, sequence, head, i):
    kv_head = head // (problem.heads // problem.kv_heads)
    q, k, v = (slow.Tensor(problem, name, sequence, head if name == "q" else kv_head) for name in "qkv")

    def real(tensor, position):
        return np.array([x.value for x in tensor.row(position)]) * tensor.descale(position)

    logits = {}
    for j in range(k.length):
        if slow.allowed(problem.mask, q.length, k.length, i, j):
            logit = real(q, i) @ real(k, j) * (problem.scale or problem.dim**-0.5)
            logits[j] = problem.softcap * math.tanh(logit / problem.softcap) if problem.softcap else logit
            if problem.bias is not None:
                whole = np.broadcast_to(problem.bias, (*problem.lse_shape, problem.key_columns))
                logits[j] += float(whole[q.batch, head, q.start + i, j])
            if problem.alibi is not None:
                distance = slow.alibi_distance(problem.mask, q.length, k.length, i, j)
                logits[j] += float(problem.alibi[sequence, head]) * distance
    lse = np.logaddexp.reduce(
        [*logits.values(), -np.inf if problem.sink is None else float(problem.sink[head])]
    )
    weighted = (math.exp(logit - lse) * real(v, j) for j, logit in logits.items() if logit > -np.inf)
    return sum(weighted, np.zeros(problem.v_dim)), lse


@settings(max_examples=60)
@given(st.integers(0, 2**32 - 1))
def test_the_truth_follows_the_formula_under_every_option(seed):
    rng = np.random.default_rng(seed)
    problem = draw_problem(rng, pick(rng, "e4m3fn", "bf16"), pick(rng, "none", "mixed", "bs"))
    truth = lp.truth(problem)
    for index, (batch, queries, _) in enumerate(problem.sequences):
        for i in rng.permutation(queries.length)[:2].tolist():
            head = int(rng.integers(problem.heads))
            out, lse = by_the_formula(problem, index, head, i)
            place = (batch, head, queries.start + i)
            np.testing.assert_allclose(heads_first(truth.out, problem.out_layout)[place], out, atol=1e-9)
            np.testing.assert_allclose(truth.lse[place], lse, atol=1e-9)
