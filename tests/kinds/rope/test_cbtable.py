from dataclasses import replace

import pytest

import lpemu as lp
from lpemu.kinds.rope.generate import random_rope

CLEAN = "math_fidelity 3\napprox 0\ndst_accum_mode 1\n" + "".join(
    f"cb {index} Float16_b 32 32 16 4\n" for index in (0, 1, 2, 3, 4, 5, 16)
)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "rope.cbtable").write_bytes(text if isinstance(text, bytes) else text.encode())
        return lp.read_cbtable(tmp_path / "rope.cbtable", **options)

    return read


def test_a_clean_table(read):
    recipe = read(CLEAN, target="wormhole")
    assert (recipe.fidelity, recipe.dst_bits, recipe.target.name, recipe.evidence) == (
        3,
        32,
        "wormhole",
        "simulator",
    )
    assert {buffer.index: buffer.tile_bytes for buffer in recipe.buffers} == dict.fromkeys(
        (0, 1, 2, 3, 4, 5, 16), 2048
    )


def test_the_defaults_are_hifi4_and_a_16_bit_dst(read):
    assert read(CLEAN[CLEAN.index("cb") :]) == replace(
        read(CLEAN), fidelity=4, dst_bits=16, description="The Tensix kernel at HiFi4, 16-bit Dst"
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", " \t"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("\n", "# cb 0 Float32 × 2\n\n  "),
        "# 2 µs\n".encode("cp1252") + CLEAN.encode(),
        CLEAN.replace("cb 16", "cb 0x10").replace("mode 1", "mode -7").replace("approx 0", "approx 1"),
        CLEAN.replace(" 32 32 16 4", ""),
        CLEAN.replace("16 4", "16 4 0 0").rstrip(),
        "math_fidelity 0\n" + CLEAN,
        "\n".join(reversed(CLEAN.split("\n"))),
    ],
    ids=range(12),
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == read(CLEAN)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Math_Fidelity 4", "did you mean 'math_fidelity'"),
        ("math_fidelity 1", "must be 0 \\(LoFi\\), 2, 3 or 4"),
        ("math_fidelity HiFi4", "2, 3 or 4 \\(HiFi2 to HiFi4\\), as a number"),
        ("math_fidelity", "takes one value"),
        ("approx 0 1", "takes one value"),
        ("approx 1.0", "whole number"),
        ("cb 016 Float32", "no leading zero"),
        ("cb 7", "2 to 8 values"),
        ("cb 7 Float32 32 32 16 4 0 0 0", "2 to 8 values"),
        ("cb 7 float16_b", "did you mean 'Float16_b'"),
        ("cb 64 Float32", "from 0 to 63"),
        ("cb 0x10 Float32", "already declared on line 10"),
        ("cb 7 Float32 32 24", "multiple of 16"),
        ("cb 7 Float32 32 0", "multiple of 16"),
        ("cb 7 Float32 32 32 16 0", "num_faces"),
        ("cb 7 Float32 32 32 16 3", "num_faces"),
        ("cb 7 Float32 256", "tile_rows must be from 0 to 255"),
        ("cb 7 Float32 128 128 16 8", "65535 bytes"),
    ],
)
def test_an_error_names_its_line(read, line, message):
    with pytest.raises(ValueError, match=f"rope.cbtable, line 12: .*{message}"):
        read(f"{CLEAN}# a form feed \f ends no line\n{line}\n".replace("\n", "\r\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("math_fidelity 4\n", "no cb line"),
        (CLEAN.replace("cb 5", "cb 6"), r"needs cb 5 \(partner\*sin\)"),
        (CLEAN.replace("2 Float16_b", "2 Float16"), r"line 6: cb 2 \(cos\) is Float16"),
        (CLEAN.replace("Float16_b", "Float32") + "cb 9 Float16", "line 4: .* unpacked as Float16, like cb 9"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("#" * (1 << 21), "longer than"),
    ],
    ids=range(6),
)
def test_tables_that_cannot_serve(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_stated_tile_size_must_agree(read):
    wide_tables = CLEAN.replace("2 Float16_b", "2 Float32").replace("16 Float16_b", "16 Bfp8_b")
    assert (
        read(wide_tables, reader_tile_bytes={0: 2048, 2: 4096}, writer_tile_bytes=1088).evidence == "assumed"
    )
    with pytest.raises(
        ValueError, match=r"line 6: cb 2 \(cos\) has Float32 tiles of 4096 .* reader moves 2048"
    ):
        read(wide_tables, reader_tile_bytes=2048)
    with pytest.raises(ValueError, match=r"line 10: cb 16 .* 1088 bytes, but the writer moves 1024"):
        read(wide_tables, writer_tile_bytes=1024)
    with pytest.raises(ValueError, match="buffer of the reader 16"):
        read(CLEAN, reader_tile_bytes={16: 2048})


@pytest.mark.parametrize(
    ("target", "message"), [("sm90", "not a Tensix core"), ("wormhole-lofi", "only the chip")]
)
def test_the_target_is_a_chip(read, target, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN, target=target)


@pytest.mark.parametrize(("geometry", "size"), [("16 32 16 2", 1024), ("32 32 16 2", 2048)])
def test_tiles_that_the_simulator_did_not_run_are_assumed(read, geometry, size):
    recipe = read(CLEAN.replace("32 32 16 4", geometry, 1))
    assert recipe.buffers[0].tile_bytes == size and "cb 0 on line 4" in recipe.confirmed
    assert lp.emulate(random_rope(tokens=2), recipe).evidence == "assumed"
    assert read(f"{CLEAN}cb 7 Float16_b {geometry}").evidence == "simulator"
