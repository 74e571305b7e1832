import dataclasses
from pathlib import Path

import pytest

import lpemu as lp
from lpemu.core.recipe_text import recipe_as_toml
from lpemu.core.recipes import named_recipes

CLAIMS = {"name": "", "description": "", "evidence": None, "confirmed": ""}


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "mine.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return lp.get_recipe(path)

    return read


def without_claims(recipe):
    cases = tuple(case for case in recipe.cases if "evidence" not in case.then)
    return dataclasses.replace(recipe, cases=cases, **CLAIMS)


@pytest.mark.parametrize("name", [*named_recipes(), "wormhole-hifi2", "sm90"])
def test_a_printed_recipe_reads_back_without_its_evidence(read, name):
    copy = read(recipe_as_toml(lp.get_recipe(name)))
    assert without_claims(copy) == without_claims(lp.get_recipe(name))
    assert (copy.name, copy.evidence, copy.confirmed) == ("mine", "assumed", "")


def test_text_in_a_recipe_stays_a_comment(read):
    recipe = lp.GemmRecipe(target="sm90", description='"x"\nsplits = 9\x7f é')
    assert read(recipe_as_toml(recipe)).splits is None


def test_a_changed_base_is_no_longer_measured(read):
    problem = lp.random_gemm()
    assert lp.emulate(problem, "cublas-sm90").evidence == "measured"
    recipe = read('\ufeffbase = "cublas-sm90"\r\npromote_every = 64\r\n').resolved(problem)
    assert (recipe.promote_every, recipe.k_tile, recipe.evidence) == (64, 128, "assumed")


def test_cases_set_any_field_and_come_before_the_bases(read):
    recipe = read(
        'base = "cublas-sm90"\n[[cases]]\nwhen = { min_k = 256 }\nthen = { tile_order = "descending", k_tile = 32 }'
    )
    long, short = (recipe.resolved(lp.random_gemm(m=1, n=1, k=k)) for k in (256, 255))
    assert (long.tile_order, long.k_tile, long.promote_every) == ("descending", 32, 128)
    assert (short.tile_order, short.k_tile) == ("ascending", 128)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it needs base"),
        ('base = "cublas"', "unknown base recipe"),
        ("base = 3", "base recipe must be one of"),
        ('family = "gemm"', "lacks the field 'target'"),
        ('base = "sm90"\nsplit = 2', "did you mean 'splits'"),
        ('base = "sm90"\nsplits = "2"', "must be a whole number"),
        ('base = "sm90"\nsplits = 0', "splits must be from 1"),
        ('base = "sm90"\nk_order = [0, 0]', "each of 0 to 1 once"),
        ('base = "sm90"\ntarget = "sm91"', "unknown target"),
        ('base = "sm90"\n[[cases]]\nwhen = {}\nthen = { target = "sm80" }', "cannot set its target"),
        ("base = sm90", "line 1"),
        ('base = "sm90"'.encode("utf-16"), "save it as UTF-8"),
        ("x = " + "[" * 5000, "recursion"),
        ("#" * (1 << 21), "at most 1048576 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, text, message):
    with pytest.raises(ValueError, match=f"mine.toml.*{message}"):
        read(text)


def test_a_recipe_of_another_kind_is_refused():
    with pytest.raises(ValueError, match="computes attention; for gemm use cublas-sm90"):
        lp.emulate(lp.random_gemm(), "ck-gfx1250")


@pytest.mark.parametrize("record", [lp.AttentionRecipe, lp.GemmRecipe])
def test_the_manual_lists_every_field(record):
    page = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert [field.name for field in dataclasses.fields(record) if f"`{field.name}`" not in page] == []


FLASH, CUBLAS, TENSIX = map(lp.get_recipe, ("torch-flash-sm90", "cublas-sm90", "blackhole"))


@pytest.mark.parametrize(
    ("recipe", "evidence"),
    [
        (dataclasses.replace(FLASH, key_tile=32), "assumed"),
        (dataclasses.replace(FLASH, description="mine", sum_lanes=2), "assumed"),
        (dataclasses.replace(FLASH, name="mine"), "measured"),
        (FLASH.replace(target="sm90"), "measured"),
        (FLASH.replace(key_tile=32), "assumed"),
        (FLASH.replace(splits=1, out_rounding="nearest_even"), "measured"),
        (FLASH.replace(evidence="assumed"), "assumed"),
        (FLASH.replace(key_tile=32, evidence="measured"), "measured"),
        (dataclasses.replace(CUBLAS, promote_every=64), "assumed"),
        (TENSIX, "simulator"),
        (dataclasses.replace(TENSIX, splits=2), "assumed"),
    ],
)
def test_evidence_follows_from_the_fields(recipe, evidence):
    makers = {
        "attention": lambda: lp.random_attention(format="bf16", keys=9),
        "gemm": lambda: lp.random_gemm(format="bf16"),
    }
    assert lp.emulate(makers[recipe.family](), recipe).evidence == evidence


def test_a_resolved_recipe_leaves_no_choice_open_and_vouches_for_no_other_problem():
    resolved = FLASH.resolved(lp.random_attention(format="bf16", keys=9))
    assert resolved.evidence == "measured" and resolved.replace(key_tile=None).key_tile is None
    assert lp.emulate(lp.random_attention(format="bf16", keys=9, sink=True), resolved).evidence == "assumed"
    with pytest.raises(TypeError, match="key_tile must be a whole number"):
        dataclasses.replace(resolved, key_tile=None)
