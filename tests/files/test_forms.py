import io
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import lpemu as lp
from lpemu.files.golden import make_golden
from lpemu.files.submission import CheckOptions, judge_submission, read_submission


class Torch:
    """torch, which skips a test only once the test uses it."""

    def __getattr__(self, name):
        return getattr(pytest.importorskip("torch"), name)


torch = Torch()

SHAPE = (2, 3, 5, 8)


def values(format, shape=SHAPE):
    return lp.cast(np.random.default_rng(0).normal(size=shape), format)


def codes(array):
    return array.view(f"u{array.itemsize}")


def as_torch(array):
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(getattr(torch, array.dtype.name))


def as_view(array):
    """The same values as a strided window on a larger storage."""
    storage = as_torch(np.zeros((array.shape[-1] + 3, *array.shape[:-1]), array.dtype))
    window = storage[2:-1].movedim(0, -1)
    window.copy_(as_torch(array))
    return window


def padded(array, last=True):
    rows = array.reshape(-1, array.shape[-1]).view(np.uint8)
    data = np.pad(rows, ((0, 0), (0, 7)), constant_values=0xFF).tobytes()
    return data if last else data[:-7]


def text(array, pattern="%g", end="\n"):
    return "".join(pattern % x + end for x in array.astype(np.float64).ravel()).encode()


# Each form: its file's name, how to write it, and the options that it needs.
FORMS = {
    "npy": ("o.npy", np.save),
    "fortran": ("o.npy", lambda path, x: np.save(path, np.asfortranarray(x))),
    "codes": ("o.npy", lambda path, x: np.save(path, codes(x))),
    "signed codes": ("o.npy", lambda path, x: np.save(path, x.view(f"i{x.itemsize}"))),
    "bytes": ("o.npy", lambda path, x: np.save(path, x.view(np.uint8))),
    "big-endian codes": ("o.npy", lambda path, x: np.save(path, codes(x).astype(f">u{x.itemsize}"))),
    "big-endian floats": ("o.npy", lambda path, x: np.save(path, x.astype(np.float32).astype(">f4"))),
    "float64": ("o.npy", lambda path, x: np.save(path, x.astype(np.float64))),
    "flat": ("o.npy", lambda path, x: np.save(path, x.ravel())),
    "merged heads": ("o.npy", lambda path, x: np.save(path, x.reshape(1, -1, *x.shape[2:]))),
    "npz": ("o.npz", lambda path, x: np.savez(path, x)),
    "compressed npz": ("o.npz", lambda path, x: np.savez_compressed(path, note="text", O=x, other=x[:1])),
    "safetensors": ("o.safetensors", lambda path, x: save_file({"anything": x}, path)),
    "safetensors as bin": ("o.bin", lambda path, x: save_file({"y": x}, path)),
    "pt": ("o.pt", lambda path, x: torch.save(as_torch(x), path)),
    "pt view in a dict": ("o.bin", lambda path, x: torch.save({"step": 3, "out": as_view(x)}, path)),
    "pt parameter": ("o.pth", lambda path, x: torch.save([torch.nn.Parameter(as_torch(x).float())], path)),
    "raw": ("o.bin", lambda path, x: x.tofile(path)),
    "raw without a suffix": ("o", lambda path, x: x.tofile(path)),
    "raw big-endian": ("o.bin", lambda path, x: codes(x).byteswap().tofile(path), {"big_endian": True}),
    "raw fp32": ("o.bin", lambda path, x: x.astype(np.float32).tofile(path), {"file_format": "fp32"}),
    "pitch": ("o.bin", lambda path, x: path.write_bytes(padded(x)), "pitch"),
    "pitch, short last row": ("o.bin", lambda path, x: path.write_bytes(padded(x, False)), "pitch"),
    "ck text": ("o.txt", lambda path, x: path.write_bytes(text(x))),
    "windows text": (
        "O.TXT",
        lambda path, x: path.write_bytes(b"\xef\xbb\xbf" + text(x, " %.9g", "\r\n") + b"\r\n"),
    ),
    "numpy text": (
        "o.txt",
        lambda path, x: np.savetxt(path, x.astype(float).reshape(-1, x.shape[-1]), header="o"),
    ),
    "csv": (
        "o.csv",
        lambda path, x: np.savetxt(path, x.astype(float).reshape(-1, x.shape[-1]), delimiter=","),
    ),
}


def written(form, folder, array):
    name, write, options = (*FORMS[form], {})[:3]
    write(folder / name, array)
    return folder / name, {"pitch": array.shape[-1] * array.itemsize + 7} if options == "pitch" else options


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_bits(form, tmp_path):
    for format in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "fp16", "bf16", *["fp32"] * (form != "ck text")):
        array = values(format)
        array[0, 0, 0, :2] = lp.cast(np.array([-0.0, np.nan]), format)
        path, options = written(form, tmp_path, array)
        read = lp.read_output(path, SHAPE, format, exact=True, **options).values
        assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, SHAPE, array.tobytes())


@pytest.fixture(scope="module", params=["e4m3fn", "bf16", "fp32"])
def golden(request):
    problem = lp.random_attention(
        format="bf16", batch=1, heads=2, queries=20, keys=70, dim=32, sink=True, out_format=request.param
    )
    return make_golden(problem, "ck-gfx1250")


@pytest.fixture(scope="module")
def clean(golden):
    outs = {"pass": golden.out, "fail": lp.inject(golden.problem, golden.recipe, "sink-dropped").out}
    return [(out, status, lp.check(golden.problem, out, golden.recipe)) for status, out in outs.items()]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_verdict_of_a_clean_npy(golden, clean, form, tmp_path):
    for out, status, expected in clean:
        path, options = written(form, tmp_path, out)
        options = CheckOptions(**options)
        verdict, remarks = judge_submission(golden, read_submission(golden, path, {}, options), options)
        assert verdict.status == status
        if form == "ck text" and out.dtype == np.float32:
            assert not verdict.exact
            assert "6 significant digits" in remarks[0]
        else:
            assert verdict == expected


@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", "e8m0", "fp16", "bf16"])
def test_six_digits_recover_every_narrow_value(format, tmp_path):
    every = np.arange(1 << lp.get_format(format).bits, dtype=f"u{lp.get_format(format).code_bytes}")
    every = every[~np.isnan(lp.decode(every, format))]
    (tmp_path / "o.txt").write_bytes(text(lp.decode(every, format)))
    assert np.array_equal(
        codes(lp.read_output(tmp_path / "o.txt", every.shape, format, exact=True).values), every
    )


def test_a_coarse_dump_gets_the_doubt_of_its_last_digit_and_no_more(tmp_path):
    near = np.float32([1.2345678, -987.65432, 1.2345678, 1e-30 / 3])
    (tmp_path / "o.txt").write_text("1.23457\n-987.654\n1.23459\n3.33333e-31\n")
    reading = lp.read_output(tmp_path / "o.txt", (4,), "fp32", near=near)
    assert reading.digits == 6
    assert np.array_equal(reading.values, np.float32([near[0], near[1], 1.234585, near[3]]))
    with pytest.raises(ValueError, match=r"6 significant digits, too few to compare fp32 bits; print 9"):
        lp.read_output(tmp_path / "o.txt", (4,), "fp32", exact=True)


@pytest.mark.parametrize(("format", "pattern"), [("bf16", "%.3g"), ("fp16", "%f"), ("fp32", "%f")])
def test_other_coarse_dumps_are_not_taken_for_wrong_bits(format, pattern, tmp_path):
    array = lp.cast(np.array([1234.5678, 0.00123456, 1 / 3]), format)
    (tmp_path / "o.txt").write_bytes(text(array, pattern))
    with pytest.raises(ValueError, match=f"too few to compare {format} bits"):
        lp.read_output(tmp_path / "o.txt", (3,), format, exact=True)


def test_fp4_is_read_packed_or_not(tmp_path):
    expected = np.array([[0.5, 1, -6, 3]] * 2)
    pairs = np.array([[0x21, 0x5F]] * 2, np.uint8)
    tensor = torch.from_numpy(pairs).view(torch.float4_e2m1fn_x2)
    pytest.importorskip("safetensors.torch").save_file({"o": tensor}, tmp_path / "a.safetensors")
    torch.save(tensor, tmp_path / "b.pt")
    pairs.tofile(tmp_path / "c.bin")
    np.save(tmp_path / "d.npy", pairs)
    np.save(tmp_path / "e.npy", expected.astype(ml_dtypes.float4_e2m1fn))
    expected.astype(ml_dtypes.float4_e2m1fn).tofile(tmp_path / "f.bin")
    for path in tmp_path.iterdir():
        assert np.array_equal(lp.read_output(path, (2, 4), "e2m1").values.astype(float), expected)


def test_wider_values_are_never_rounded_into_a_match(tmp_path):
    off = values("bf16").astype(np.float32) * np.float32(1.0001)
    np.save(tmp_path / "o.npy", off)
    assert np.array_equal(lp.read_output(tmp_path / "o.npy", SHAPE, "bf16").values, off)


def npy_header(shape, descr="<f4"):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def safetensors_header(**entry):
    header = json.dumps({"o": {"dtype": "BF16", "shape": SHAPE, "data_offsets": [0, 480]} | entry}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(480)


def zipped(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("o.npy", content)
    return stream.getvalue()


class Hostile:
    def __reduce__(self):
        return pytest.fail, ("a user's pickle was run",)


BF16 = values("bf16")
REFUSED = [
    ("o.npy", npy_header((10**7, 10**7)), r"claims the shape \[10000000, 10000000\]"),
    ("o.npy", npy_header((2**30,)), r"has shape \[1073741824\], but \[2, 3, 5, 8\] is expected"),
    ("o.npz", zipped(npy_header((10**7, 10**7))), "claims the shape"),
    ("o.safetensors", safetensors_header(shape=[10**7] * 2), "claims the shape"),
    ("o.safetensors", safetensors_header(shape=[2**30], data_offsets=[0, 2**31]), "cut short"),
    ("o.safetensors", safetensors_header(shape=[2**30]), "but has 480 bytes"),
    ("o.safetensors", safetensors_header(shape=[-2, -120]), "not a list of sizes"),
    ("o.safetensors", safetensors_header(dtype="C64"), "dtype 'C64'"),
    ("o.safetensors", safetensors_header(data_offsets=None), "damaged"),
    ("o.safetensors", b"\xff" * 99, "does not start like"),
    ("o.pt", lambda path: torch.save(torch.zeros(1).expand(10**7, 10**7), path), "claims the shape"),
    ("o.pt", lambda path: torch.save({"o": Hostile()}, path), "other objects are never loaded"),
    ("o.pt", pickle.dumps(Hostile(), 2), "other objects are never loaded"),
    ("o.pt", lambda path: torch.save({"step": 1}, path), "holds no tensor"),
    ("o.pt", lambda path: torch.save(torch.eye(2).to_sparse(), path), "sparse"),
    ("o.npy", lambda path: np.save(path, np.full(SHAPE, Hostile())), "pickled objects"),
    ("o.npy", npy_header(SHAPE) + bytes(100), "needs 960 bytes, but has 100: it is cut short"),
    ("o.npy", npy_header(SHAPE)[:30], "header is damaged"),
    ("o.npy", BF16.tobytes(), "raw bytes belong in a .bin"),
    ("o.npy", b"", "is empty"),
    ("o.npy", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("o.npz", zipped(npy_header(SHAPE))[:-30], "cut short, damaged"),
    ("o.npz", lambda path: np.savez(path, a=BF16, b=BF16), r"2 tensors \(a, b\)"),
    ("o.npy", lambda path: np.save(path, BF16.swapaxes(1, 2)), "another order or layout"),
    ("o.npy", lambda path: np.save(path, BF16.reshape(2, 5, 24)), "another order or layout"),
    ("o.npy", lambda path: np.save(path, BF16.astype(np.float16)), "holds fp16, but bf16 is expected"),
    ("o.npy", lambda path: np.save(path, np.zeros(SHAPE, int)), "neither floats nor the 16-bit codes"),
    ("o.bin", bytes(7), "has 7 bytes, but .* takes 480: it is cut short"),
    ("o.bin", bytes(960), "if it holds fp32, give that format; if its rows are padded, give the pitch 32"),
    ("o.txt", text(BF16)[:-30], r"lists 23\d numbers, but \[2, 3, 5, 8\] has 240"),
    ("o.txt", b"1\n2\nthree\n", "line 3 has 'three'"),
    ("o.txt", text(BF16).replace(b".", b","), "decimal"),
    ("o.txt", text(BF16).decode().encode("utf-16"), "not UTF-8"),
    ("o.txt", b"0\n" * 10**6, "far too many"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), REFUSED, ids=[f"{x[0]} {x[2][:30]}" for x in REFUSED]
)
def test_a_refusal_names_the_file_and_the_cause(name, content, message, tmp_path):
    path = tmp_path / name
    content(path) if callable(content) else path.write_bytes(content)
    with pytest.raises(ValueError, match=message) as refusal:
        lp.read_output(path, SHAPE, "bf16")
    assert str(refusal.value).startswith(str(path))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("form", ["npy", "npz", "compressed npz", "safetensors", "pt"])
def test_damage_anywhere_gives_values_or_a_message(form, tmp_path):
    path, _ = written(form, tmp_path, BF16)
    data, refused = path.read_bytes(), 0
    for place in range(0, len(data), 7):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x45]) + data[place + 1 :])
        try:
            assert lp.read_output(path, SHAPE, "bf16").values.shape == SHAPE
        except ValueError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused > 5


def test_fn_and_fnuz_are_never_mixed_up_silently(tmp_path):
    path, _ = written("safetensors", tmp_path, values("e4m3fnuz"))
    with pytest.raises(ValueError, match=r"holds e4m3fnuz, but e4m3fn is expected.*factor of 2"):
        lp.read_output(path, SHAPE, "e4m3fn")
    relabelled = lp.read_output(path, SHAPE, "e4m3fn", file_format="e4m3fn").values
    assert relabelled.tobytes() == values("e4m3fnuz").tobytes()
    np.save(tmp_path / "q.npy", values("e4m3fnuz"))
    with pytest.raises(ValueError, match="q holds bare 8-bit codes, in which e4m3fn and e4m3fnuz"):
        lp.read_inputs(tmp_path / "q.npy", "q")


def test_inputs_come_from_any_mixture_of_files(tmp_path):
    q, k, v, bias = values("e4m3fnuz"), values("e5m2"), values("bf16"), values("fp16", (5, 5))
    np.savez(tmp_path / "both.npz", Query=q, K=k, unrelated=np.array(["text"]))
    (tmp_path / "a, b.bin").write_bytes(padded(v))
    (tmp_path / "dump.txt").write_bytes(text(bias))
    (tmp_path / "more").mkdir()
    torch.save(torch.tensor([1, 2]), tmp_path / "more" / "sink.pt")
    save_file({"x": v, "y": bias}, tmp_path / "two.safetensors")
    sources = [
        f"{tmp_path}/both.npz,format=e4m3fnuz",
        f"v={tmp_path}/a, b.bin,format=bf16,shape=2x3x5x8,pitch=23",
        f"bias={tmp_path}/dump.txt,shape=5x5,format=fp16",
        f"alibi={tmp_path}/two.safetensors,tensor=y",
        tmp_path / "more",
    ]
    found = lp.read_inputs(sources, ["q", "k", "v", "bias", "alibi", "sink"], required="qkv")
    for name, array in {
        "q": q,
        "k": k,
        "v": v,
        "bias": bias,
        "alibi": bias,
        "sink": np.array([1, 2]),
    }.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        assert found[name].tobytes() == array.tobytes()
    for bad, message in [
        ([sources[0]], "no tensor 'v', only q, k, unrelated"),
        ([sources[0], sources[0]], "q is given twice"),
        ([f"v={tmp_path}/a, b.bin"], "does not say its shape or format"),
        ([f"w={tmp_path}/dump.txt"], "unknown input 'w'"),
        ([f"v={tmp_path}/dump.txt,shape=5*5"], "shape=2x4x128x64"),
        ([f"v={tmp_path}/dump.txt,dtype=bf16"], "choose from format, shape"),
        ([f"v={tmp_path}/two.safetensors,tensor=x,shape=2x5x3x8"], "another order or layout"),
    ]:
        with pytest.raises(ValueError, match=message):
            lp.read_inputs(bad, "qkv", required="qkv")


def test_a_pt_file_is_refused_where_torch_could_run_it(tmp_path, monkeypatch):
    torch.save(torch.ones(2), tmp_path / "o.pt")
    monkeypatch.setattr("torch.__version__", type(torch.__version__)("2.9.1+cu128"))
    with pytest.raises(ValueError, match=r"can run code from a \.pt file"):
        lp.read_output(tmp_path / "o.pt", (2,), "fp32")
