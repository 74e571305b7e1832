import numpy as np
import pytest

import lpemu as lp
from lpemu.suites.matrix import Suite

RECIPE = 'recipe = "ck-gfx1250"\n'


@pytest.fixture
def suite(tmp_path):
    def suite(text):
        (tmp_path / "suite.toml").write_text(text)
        return Suite(tmp_path / "suite.toml")

    return suite


def test_a_matrix_with_seeds_exclusions_and_extras(suite):
    cases = suite(
        RECIPE
        + """
        seeds = [3, 4]
        [options]
        dim = 32
        [matrix]
        mask = ["0", "b:-1,0"]
        sink = [false, true]
        size = { short = { queries = 5, keys = 9 } }
        [[exclude]]
        mask = "0"
        sink = true
        [[exclude]]
        size = "short"
        mask = ["b:-1,0"]
        sink = false
        seed = 4
        [[include]]
        name = "../wide one"
        dim = 64
        mask = "0"
        sink = true
        seed = 9
        """
    )
    rows = dict(cases.rows())
    assert list(rows) == [
        "mask0-nosink-short-seed3",
        "mask0-nosink-short-seed4",
        "b__1_0-nosink-short-seed3",
        "b__1_0-sink-short-seed3",
        "b__1_0-sink-short-seed4",
        "___wide_one",
    ]
    assert len(cases) == 6
    expected = lp.random_attention(4, dim=32, mask="b", sink=True, queries=5, keys=9)
    assert list(cases)[4].golden().out.tobytes() == lp.emulate(expected, "ck-gfx1250").out.tobytes()
    assert (rows["___wide_one"]["dim"], rows["___wide_one"]["seed"]) == (64, 9)


def test_cks_flags_add_up(suite):
    cases = suite(
        RECIPE
        + 'options.ck = "-b=1 -h=1 -s=8 -d=32"\n[matrix]\nck = ["-prec=fp8", "-prec=bf16 -num_splits=2"]\n'
        'more = [{ ck = "-mask=t" }]'
    )
    assert [case.name for case in cases] == ["precfp8-maskt", "precbf16_num_splits2-maskt"]
    made = [case.golden() for case in cases]
    assert [(x.problem.formats[0].name, str(x.problem.mask), x.recipe.splits) for x in made] == [
        ("e4m3fn", "t", 1),
        ("bf16", "t", 2),
    ]


def test_one_suite_holds_every_kind_and_its_own_files(suite, tmp_path):
    (tmp_path / "mine.toml").write_text('base = "ck-gfx1250"\nkey_tile = 64\n')
    np.savez(tmp_path / "qkv.npz", **dict.fromkeys("qkv", np.linspace(-1, 1, 640).reshape(1, 1, 20, 32)))
    np.savez(tmp_path / "ab.npz", a=np.ones((3, 32)), b=np.ones((32, 4)))
    text = """include = [
        { recipe = "sm90", inputs = "ab.npz", quantize = "row", target = "sm89" },
        { recipe = "rope-float32", tokens = 2, pairing = "interleaved" },
        { recipe = "mine.toml", inputs = "qkv.npz", quantize = "bs", sink = true },
    ]"""
    gemm, rope, attention = (case.golden() for case in suite(text))
    assert (gemm.out.shape, gemm.recipe.target.name, rope.problem.pairing) == ((3, 4), "sm89", "interleaved")
    assert (attention.recipe.key_tile, attention.problem.descales) == (64, "bs")
    np.savez(tmp_path / "qkv.npz", **dict.fromkeys("qkv", np.ones((1, 1, 20, 32))))
    assert list(suite(text))[2].origin != attention.origin


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[matrix]\ndim = [32]", "needs a recipe"),
        ("recipe = 'ck-gfx125'", "did you mean 'ck-gfx1250'"),
        ("recipe = ", "line 1|end of document"),
        (RECIPE + "dim = 32", r"go under \[options\]"),
        (RECIPE + "matrix.dims = [32]", "did you mean 'dim'"),
        (
            RECIPE + "matrix.dim = [32, 64]\nmatrix.layout = ['bhsd', 'bsdh']",
            "case dim32-bsdh: unknown layout",
        ),
        (RECIPE + "matrix.dim = [32, '64']", "dim must be a whole number"),
        (RECIPE + "matrix.dim = 32", "must list its values"),
        (RECIPE + "matrix.dim = []", "must list its values"),
        (RECIPE + "matrix.mask = ['b:1,0', 'B:1:0']", "both be called"),
        (RECIPE + "matrix.dim = [32]\nmatrix.size = [{dim = 64}]", "both set dim"),
        (RECIPE + "matrix.dim = [32]\nexclude = [{dims = 32}]", "did you mean 'dim'"),
        (RECIPE + "matrix.dim = [32, 64]\nexclude = [{dim = '32'}]", "unknown dim in"),
        (RECIPE + "matrix.dim = [32]\nexclude = [{dim = 32}]", "leave no case"),
        (RECIPE + "exclude = [{}]", "would drop every case"),
        (RECIPE + "seeds = [1, 1]", "both be called"),
        (RECIPE + "options.scale = nan", "no dates, inf or nan"),
        (RECIPE + "seeds = 999999\nmatrix.dim = [1, 2]", "1,999,998 cases"),
    ],
)
def test_a_slip_is_named_before_any_work(suite, text, message):
    with pytest.raises(ValueError, match=message):
        suite(text)
