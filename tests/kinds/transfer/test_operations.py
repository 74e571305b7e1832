"""The worked examples of the PTO ISA and its TileOP library, and the slow twin."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

from lpemu import tiles
from lpemu.kinds.transfer.strategies import tile_transfers
from lpemu.tiles import ByteOffsets, ByteStride, ElementOffsets, ElementStride, Indexed, Strided, Table
from reference import tiles as slow

FORMS = {
    ByteOffsets: "byte",
    ElementOffsets: "element",
    tiles.RowIndices: "row",
    tiles.LinearIndices: "linear",
}


@pytest.fixture
def memory():
    return np.arange(10, 18, dtype=np.uint16)


@pytest.mark.parametrize(
    ("element", "columns", "stride"),
    [
        ("FP16", 64, 128),
        ("FP16", 512, 1024),
        ("FP32", 8, 32),
        ("E3M2", 5, 5),
        ("E2M1X2", 64, 32),
        ("S4X2", 5, 3),
    ],
)
def test_an_element_stride_in_bytes(element, columns, stride):
    assert ElementStride(columns).in_bytes(element) == stride


def test_an_element_count_as_a_byte_stride_fetches_from_half_the_row():
    flat = np.arange(32 * 64, dtype=np.float16)
    row, column = np.indices((32, 64))
    for stride in (None, ByteStride(128), ElementStride(64)):
        assert_array_equal(
            tiles.load(flat, Strided("fp16", (32, 64), stride)), flat[64 * row + column], strict=True
        )
    assert_array_equal(tiles.load(flat, Strided("fp16", (32, 64), ByteStride(64))), flat[32 * row + column])


def test_the_default_stride_is_the_physical_row_and_zero_is_not_the_default(memory):
    assert tiles.load(memory, Strided("u16", (2, 3), physical=(2, 4))).tolist() == [
        [10, 11, 12],
        [14, 15, 16],
    ]
    assert tiles.load(memory, Strided("u16", (2, 2), ByteStride(0))).tolist() == [[10, 11], [10, 11]]


def test_a_negative_stride_wraps_around(memory):
    for stride in (ByteStride(-4), ByteStride(2**64 - 4), ElementStride(-2)):
        assert tiles.load(memory, Strided("u16", (2, 2), stride, base=4)).tolist() == [[12, 13], [10, 11]]


def test_a_4_bit_store_keeps_the_other_nibble_and_the_gaps():
    memory = bytearray(b"\xff" * 6)
    tile = np.array([[1, -2, 3], [4, 5, -8]], ml_dtypes.int4)
    access = Strided("s4x2", (2, 3), ByteStride(3))
    tiles.store(memory, access, tile)
    assert memory.hex(" ") == "e1 f3 ff 54 f8 ff"
    assert_array_equal(tiles.load(memory, access), tile, strict=True)


def test_the_gather_example(memory):
    def gather(index, mask=None):
        return tiles.gather(memory, Indexed("u16", ByteOffsets(index), base=4, mask=mask), "zero").tolist()

    assert gather([0, 6, -4, 6]) == [[12, 15, 10, 15]]
    assert gather([0, 12, -4, 1], [1, 0, 1, 0]) == [[12, 0, 10, 0]]
    with pytest.raises(tiles.AlignmentFault, match="address 0x5"):
        gather([1])
    with pytest.raises(tiles.PageFault, match="address 0x10"):
        gather([12])


def test_an_unsigned_index_is_not_sign_extended(memory):
    with pytest.raises(tiles.PageFault) as fault:
        tiles.gather(memory, Indexed("u16", ByteOffsets(np.array([0, 2**32 - 4], np.uint32)), base=4))
    assert (fault.value.address, fault.value.lane) == (2**32, (0, 1))


@pytest.mark.parametrize(
    ("element", "most", "least"),
    [
        ("fp16", 65504, -65504),
        ("e4m3", 448, -448),
        ("e5m2", 57344, -57344),
        ("s8", 127, -128),
        ("u32", 2**32 - 1, 0),
    ]
    + [
        (name, top, -top)
        for name, bits in (("fp32", 23), ("hf32", 11), ("tf32", 10), ("bf16", 7))
        for top in [(2 - 2.0**-bits) * 2.0**127]
    ]
    + [("fp64", np.finfo(np.float64).max, np.finfo(np.float64).min)],
)
def test_pads_fill_masked_lanes_and_the_physical_tile(element, most, least):
    access = Indexed(element, ByteOffsets([0, 99, 0]), mask=[1, 0, 1], physical=(2, 4))
    for pad, value in (("max", most), ("min", least)):
        assert tiles.gather(bytes(8), access, pad).astype(np.float64).tolist() == [
            [0, value, 0, value],
            [value] * 4,
        ]


def test_the_ascend_policies(memory):
    def rows(policy):
        return Indexed("u16", tiles.RowIndices([1, 4], 2, table=Table(3, policy)))

    assert tiles.gather(memory, rows("clamp")).tolist() == [[12, 13], [14, 15]]
    assert tiles.gather(memory, rows("wrap")).tolist() == [[12, 13], [12, 13]]
    assert tiles.gather(memory, rows("zero"), "max").tolist() == [[12, 13], [0, 0]]
    tiles.scatter(memory, rows("skip"), np.array([[1, 2], [3, 4]], np.uint16))
    assert memory.tolist() == [10, 11, 1, 2, 14, 15, 16, 17]
    assert tiles.gather(memory, Indexed("u16", ElementOffsets([9, 0], Table(8, "clamp")))).tolist() == [
        [17, 10]
    ]


def test_a_prefetch_gives_its_footprint_and_faults_like_a_load():
    memory = tiles.Memory(bytes(64), start=0x1000)
    assert tiles.prefetch(memory, Strided("fp32", (2, 3), ElementStride(8), 0x1004)) == [
        range(0x1004, 0x1010),
        range(0x1024, 0x1030),
    ]
    assert tiles.prefetch(memory, Strided("u4", (3, 5), ElementStride(5), 0x1000)) == [range(0x1000, 0x1009)]
    with pytest.raises(tiles.PageFault):
        tiles.prefetch(memory, Strided("fp32", (3, 3), ElementStride(8), 0x1004))


def test_a_store_reaches_a_torch_tensor():
    torch = pytest.importorskip("torch")
    memory = torch.zeros(4, dtype=torch.bfloat16)
    tiles.store(memory, Strided("bf16", (2, 1), ElementStride(2)), torch.ones(2, 1, dtype=torch.bfloat16))
    assert memory.tolist() == [1, 0, 1, 0]


def slow_lanes(access):
    element, (rows, columns) = access.element, access.shape
    stride = access.stride if isinstance(access, Strided) else getattr(access.index, "stride", None)
    pitch = stride.elements if isinstance(stride, ElementStride) else access.physical[1]
    stride = stride.bytes if isinstance(stride, ByteStride) else (pitch * element.bits + 7) // 8
    if isinstance(access, Strided):
        return slow.strided(access.base, stride, rows, columns, element.bits)
    index = access.index.index.ravel().tolist()
    lanes = slow.indexed(FORMS[type(access.index)], access.base, index, columns, stride, element.bits // 8)
    return (
        lanes
        if access.mask is None
        else [lane if on else None for lane, on in zip(lanes, access.mask.flat, strict=True)]
    )


def perform(transfer, memory):
    read, write = (
        (tiles.load, tiles.store) if isinstance(transfer.access, Strided) else (tiles.gather, tiles.scatter)
    )
    return (
        read(memory, transfer.access)
        if transfer.tile is None
        else write(memory, transfer.access, transfer.tile)
    )


@settings(max_examples=500)
@given(tile_transfers(max_rows=9, max_columns=17, faults=True))
def test_every_operation_equals_the_slow_twin(transfer):
    access, memory, before = transfer.access, transfer.memory.copy(), transfer.memory.data.tobytes()
    arguments = before, memory.start, slow_lanes(access), access.element.bits
    try:
        codes = slow.read(*arguments)
    except slow.Fault as expected:
        with pytest.raises(
            {"alignment": tiles.AlignmentFault, "page": tiles.PageFault}[expected.args[0]]
        ) as fault:
            perform(transfer, memory)
        assert fault.value.address == expected.args[1]
        assert memory.data.tobytes() == before
        return
    tile = perform(transfer, memory)
    if transfer.tile is None:
        valid = tile[: access.shape[0], : access.shape[1]]
        assert valid.view(f"u{tile.itemsize}").ravel().tolist() == [code or 0 for code in codes]
    else:
        assert memory.data.tobytes() == slow.written(*arguments, transfer.tile.ravel().tolist())


@settings(max_examples=150)
@given(tile_transfers(("store", "scatter"), max_rows=9, max_columns=17))
def test_the_check_accepts_any_order_of_lanes_and_nothing_else(transfer):
    access, memory, rng = transfer.access, transfer.memory, np.random.default_rng(0)
    lanes, codes = slow_lanes(access), transfer.tile.ravel().tolist()
    order = rng.permutation(len(lanes))
    shuffled = [lanes[n] for n in order], access.element.bits, [codes[n] for n in order]
    after = bytearray(slow.written(memory.data.tobytes(), memory.start, *shuffled))
    assert tiles.check(transfer, after).ok

    offset = int(rng.integers(len(after)))
    after[offset] ^= 1 << int(rng.integers(8))
    found = slow.read(after, memory.start, lanes, access.element.bits)
    winners = [(lane, code) for lane, code, held in zip(lanes, codes, found, strict=True) if code == held]
    replayed = slow.written(
        memory.data.tobytes(),
        memory.start,
        [x for x, _ in winners],
        access.element.bits,
        [x for _, x in winners],
    )
    legal = {lane for lane, _ in winners} == set(filter(None, lanes)) and replayed == after
    verdict = tiles.check(transfer, after)
    assert verdict.ok == legal
    assert verdict.wrong[offset] != legal


def test_the_check_of_a_scatter_names_what_was_allowed(memory):
    transfer = tiles.Transfer(memory, Indexed("u16", ByteOffsets([2, 2, 4])), np.array([1, 2, 3], np.uint16))
    assert transfer.result().view(np.uint16)[1] == 2
    for winner, ok in ((1, True), (2, True), (1 + 2, False), (11, False)):
        memory[1:3] = winner, 3
        assert tiles.check(transfer, memory).ok == ok
    assert (
        str(tiles.check(transfer, memory))
        == "fail: 2 of 16 bytes are wrong\n  address 0x2 holds 0xb, not 0x1 or 0x2"
    )


def test_only_a_null_pad_may_hold_anything(memory):
    access = Indexed("u16", ByteOffsets([0, 2, 4]), mask=[1, 0, 1], physical=(1, 4))
    for observed in ([10, 7, 12, 0], [10, 0, 12, 7]):
        assert tiles.check(tiles.Transfer(memory, access), np.array(observed, np.uint16))
        assert not tiles.check(tiles.Transfer(memory, access, pad="zero"), np.array(observed, np.uint16))
    assert not tiles.check(tiles.Transfer(memory, access), np.array([10, 0, 13, 0], np.uint16))


ROW = Strided("u16", (1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Strided("fp16", (32, 64), 128), "stride 128 has no unit"),
        (lambda: tiles.LinearIndices([0], 128), "no unit"),
        (lambda: tiles.RowIndices([0], 4, 128), "no unit"),
        (lambda: Indexed("fp16", np.zeros(2, np.int32)), "wrap it in ByteOffsets"),
        (lambda: ByteOffsets(np.zeros(2, np.int16)), "int16"),
        (lambda: Indexed("u4", ByteOffsets([0])), "no 4-bit type"),
        (lambda: Indexed("u8", ByteOffsets([0]), mask=[2]), "only 0 and 1"),
        (lambda: Indexed("u8", ByteOffsets([0]), mask=[1, 1]), "mask has shape"),
        (lambda: Strided("fp16", (2, 3)), "no power of two"),
        (lambda: Strided("fp16", (2, 3), physical=(2, 3)), "powers of two"),
        (lambda: Strided("fp16", (1 << 20, 1 << 20)), "a tile may have"),
        (lambda: Strided("fp17", (2, 2)), "unknown element type"),
        (lambda: tiles.store(bytes(4), ROW, np.zeros(2, np.uint16)), "read-only"),
        (lambda: tiles.store([0, 0], ROW, np.zeros(2, np.uint16)), "not list"),
        (lambda: tiles.store(np.zeros(8)[::2], ROW, np.zeros(2, np.uint16)), "contiguous"),
        (lambda: tiles.store(bytearray(4), ROW, np.zeros(2, np.float16)), "must be uint16"),
        (lambda: tiles.store(bytearray(4), ROW, np.zeros(3, np.uint16)), "this access needs"),
        (lambda: tiles.store(bytearray(4), Strided("u4", (1, 1)), np.array([16], np.uint8)), "4-bit code"),
        (lambda: tiles.gather(bytes(4), ROW), "as Indexed"),
        (lambda: tiles.load(b"", ROW), "outside the 0 bytes"),
        (lambda: tiles.gather(bytes(4), Indexed("e8m0", ByteOffsets([0])), "max"), "no pad 'max'"),
        (
            lambda: tiles.gather(bytes(4), Indexed("u8", tiles.LinearIndices([0, 1], ElementStride(1)))),
            "at least",
        ),
        (lambda: tiles.gather(bytes(4), Indexed("u8", ElementOffsets([-1], Table(4, "wrap")))), "negative"),
        (
            lambda: tiles.gather(bytes(4), Indexed("u8", ElementOffsets([0], Table(4, "skip")))),
            "for a scatter",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
