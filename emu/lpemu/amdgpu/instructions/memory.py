"""Loads, stores and atomics, in every address space. Each completes at once."""

import re
from collections.abc import Callable
from typing import NamedTuple

from lpemu.amdgpu import state
from lpemu.amdgpu.floats import FORMATS, narrowed, widened
from lpemu.amdgpu.instructions.conversions import packed, unpacked
from lpemu.amdgpu.operands import Operands, words_of
from lpemu.amdgpu.state import GLOBAL, LDS, READ, WRITE, Move, TensorMove
from lpemu.amdgpu.table import define, inserted
from lpemu.amdgpu.values import Value, joined, larger, smaller, where
from lpemu.native.routine import Routine

_SIZES = {"byte": 1, "short": 2, "dword": 4}
_WHOLE = "{dword,dwordx2,dwordx3,dwordx4,b32,b64,b96,b128}"
_LOADED = "{ubyte,sbyte,ushort,sshort,u8,i8,u16,i16}"
_LOADED_HALVES = "{ubyte,sbyte,short,u8,i8,u16}_d16{,_hi} d16{,_hi}_{u8,i8,b16}"
_STORED = "{byte,short,b8,b16}{,_d16_hi} d16_hi_{b8,b16}"
_VECTOR_SPACES = "{global,flat,scratch,buffer}"


def _each(prefix: str, suffixes: str) -> str:
    return " ".join(f"{prefix}_{suffix}" for suffix in suffixes.split())


class Places(NamedTuple):
    """Each lane's address, and how many bytes from there on it may touch."""

    space: int
    addresses: Value
    sizes: Value


def _size(on: Operands) -> int:
    """Of one lane's access, in bytes."""
    if old := re.search(r"(byte|short|dword)(?:x(\d+))?", on.name):
        return _SIZES[old[1]] * int(old[2] or 1)
    bits = re.search(r"_[buif](\d+)", on.name)
    return 4 if "_pk_" in on.name else int(bits[1]) // 8 if bits else 8 if on.name.endswith("_x2") else 4


def _move(on: Operands, places: Places, access: int, words: list[Value]) -> list[Value]:
    """What was read. `words` are the data to write, or what a read leaves alone."""
    lanes = places.sizes.lanes
    data = on.spilled(*(word.spread(lanes) for word in words), size=4 * max(len(words), 4) * lanes + 16)
    addresses, machine = (
        on.spilled(places.addresses.to("i64").spread(lanes)),
        on.special(state.MACHINE, "u64"),
    )
    job = Move(machine, "%wave", places.space, access, lanes, addresses, on.spilled(places.sizes), data)
    on.call(Routine("lpemu.amdgpu.routines.memory", "move"), job)
    return [on.code.load(on.code.at(data, n * lanes), "u32", lanes) for n in range(len(words))]


def _fetch(on: Operands, places: Places, size: int, access: int = READ) -> list[Value]:
    return _move(on, places, access, [places.sizes.like(0)] * -(-size // 4))


def _where_active(on: Operands, space: int, addresses: Value, size: int) -> Places:
    return Places(space, addresses, on.active.to("u32") * size)


def _in_lds(on: Operands, index: int, size: int, offset: Value | None = None) -> Places:
    return _where_active(on, LDS, on.read(index) + (on.word("offset") if offset is None else offset), size)


def _in_buffer(on: Operands, first: int, size: int) -> Places:
    """The operands from `first` on are the lanes' index and offset, the descriptor, and a scalar offset.

    What lies past the descriptor's range reads as zero and is not written. The scalar offset counts toward
    it, which AMD's hand-written attention relies on.
    """
    indexes, offsets = on.has("idxen"), on.has("offen")
    own = on.registers(first, indexes + offsets) if indexes or offsets else []
    index = (own[0] if indexes else on.lane.like(0)).to("i64")
    offset = ((own[-1] if offsets else on.lane.like(0)) + on.word("offset")).to("i64") + on.read(-1)
    words = on.registers(-2, 4)
    low, high = joined(*words[:2]), joined(*words[2:])
    if on.arch.is_cdna:
        base, stride, records = low.field(0, 48), low.field(48, 14), high.field(0, 32)
        # Swizzling, and adding the lane's number.
        on.stop_if(low >> 63 | high.field(55, 1) != 0, state.UNMODELLED)
    else:
        base, stride, records = low.field(0, 57), high.field(44, 14), low >> 57 | high.field(0, 38) << 7
    room = records.to("i64") - offset & -min(size, 4)
    # Triton's descriptors have this range whatever the array, and it masks a lane with the offset 2³¹.
    # So an offset that was negative is no clipping that the author meant: it goes through, and faults.
    room = where((records == (1 << 31) - 2) & (offset >= 3 << 30), room.like(size), room)
    if indexes:
        room = where(stride == 0, room, (index < records).to("i64") * size)
    sizes = where(on.active, larger(smaller(room, size), 0), 0).to("u32")
    return Places(GLOBAL, offset + index * stride + base, sizes)


def _in_memory(on: Operands, index: int, size: int) -> Places:
    """Operand `index` holds the lanes' addresses. Any scalar base is the last."""
    space = on.name.split("_")[0]
    if space == "buffer":
        return _in_buffer(on, index, size)
    has_base = not on.is_vector(-1) and on.shapes[-1].kind != "off"
    scale = size if on.has("scale_offset") else 1
    if space == "scratch":
        addresses = (on.read(index) * scale + on.read(-1) + on.word("offset")).to("i32")
    elif has_base:
        addresses = (
            on.read(index, "u32" if on.arch.is_cdna else "i32").to("i64") * scale
            + on.read(-1, "i64")
            + on.word("offset")
        )
    else:
        addresses = on.read(index, "i64") + on.word("offset")
    return _where_active(
        on, {"global": GLOBAL, "flat": state.FLAT, "scratch": state.SCRATCH}[space], addresses, size
    )


def _deliver(on: Operands, words: list[Value], size: int) -> None:
    """Extends a byte or a half, and puts it where the name says."""
    if size < 4:
        has_sign = re.search(r"sbyte|sshort|_i8|_i16", on.name)
        words = [words[0].to(f"{'i' if has_sign else 'u'}{8 * size}").to("u32")]
    if "d16" in on.name:
        # With ECC, which all three have, the other half is cleared.
        words = [inserted(words[0].like(0), words[0], 16 * ("_hi" in on.name), 16)]
    on.set_registers(0, words)


def _data(on: Operands, index: int, size: int) -> list[Value]:
    words = on.registers(index, -(-size // 4))
    return [words[0] >> 16] if "_hi" in on.name or on.shapes[index].half == "h" else words


def _into_lds(on: Operands, places: Places, size: int) -> None:
    """CDNA's way: the lanes' data lie one after another from M0 on, in slots of 4 or 16 bytes."""
    slot = 4 if size <= 4 else 16
    addresses = on.lane * slot + on.special(state.M0).field(0, 18) + on.word("offset")
    _move(on, _where_active(on, LDS, addresses, max(size, 4)), WRITE, _fetch(on, places, size))


@define(_each(f"{_VECTOR_SPACES}_load", f"{_WHOLE} {_LOADED} {_LOADED_HALVES}"))
def _load(on: Operands) -> None:
    size = _size(on)
    if on.has("lds"):
        _into_lds(on, _in_memory(on, 0, size), size)
    else:
        _deliver(on, _fetch(on, _in_memory(on, 1, size), size), size)


@define(_each(f"{_VECTOR_SPACES}_store", f"{_WHOLE} {_STORED}"))
def _store(on: Operands) -> None:
    size, data_first = _size(on), on.name.startswith("buffer")
    _move(on, _in_memory(on, int(data_first), size), WRITE, _data(on, int(not data_first), size))


define("global_load_lds_{ubyte,ushort,dword,dwordx3,dwordx4}")(
    lambda on: _into_lds(on, _in_memory(on, 0, _size(on)), _size(on))
)


@define("global_{load_async_to,store_async_from}_lds_b{8,32,64,128}")
def _copy(on: Operands) -> None:
    size, loads = _size(on), "load" in on.name
    in_lds, in_memory = _in_lds(on, int(not loads), size), _in_memory(on, int(loads), size)
    in_memory = in_memory._replace(sizes=where(in_lds.addresses < state.MASKED_ADDRESS, in_lds.sizes, 0))
    source, destination = (in_memory, in_lds) if loads else (in_lds, in_memory)
    _move(on, destination, WRITE, _fetch(on, source, size))


@define("tensor_{load_to,store_from}_lds{,_d2}")
def _move_tensor(on: Operands) -> None:
    groups = [on.registers(n, count) for n, count in enumerate((4, 8, 4, 4)[: len(on.shapes)])]
    words = [word for group in groups for word in group]
    words += [words[0].like(0)] * (32 - len(words))
    job = TensorMove(
        on.special(state.MACHINE, "u64"), "%wave", "store" in on.name, on.spilled(*words, size=256)
    )
    on.call(Routine("lpemu.amdgpu.routines.memory", "move_tensor"), job)


def _scalar_place(on: Operands, size: int) -> Places:
    offset = on.read(2, "i32").to("i64") * (size if on.has("scale_offset") else 1)
    address = on.read(1, "i64") + offset + on.word("offset") & -min(size, 4)
    return Places(GLOBAL, address, on.code.constant([size], "u32"))


@define("s_load_{dword,dwordx2,dwordx4,dwordx8,dwordx16,b32,b64,b96,b128,b256,b512,u8,i8,u16,i16}")
def _load_scalar(on: Operands) -> None:
    _deliver(on, _fetch(on, _scalar_place(on, _size(on)), _size(on), state.SCALAR_READ), _size(on))


@define("s_store_dword{,x2,x4}")
def _store_scalar(on: Operands) -> None:
    _move(on, _scalar_place(on, _size(on)), WRITE, _data(on, 0, _size(on)))


@define(_each("ds_{read,load}", "b{32,64,96,128} {u,i}{8,16} {u8,i8,u16}_d16{,_hi}"))
def _read_lds(on: Operands) -> None:
    _deliver(on, _fetch(on, _in_lds(on, 1, _size(on)), _size(on)), _size(on))


@define(_each("ds_{write,store}", "b{8,16,32,64,96,128} b{8,16}_d16_hi"))
def _write_lds(on: Operands) -> None:
    _move(on, _in_lds(on, 0, _size(on)), WRITE, _data(on, 1, _size(on)))


def _both_in_lds(on: Operands, index: int) -> list[Places]:
    unit = _size(on) * (64 if re.search("st(ride)?64", on.name) else 1)
    return [_in_lds(on, index, _size(on), on.word(name) * unit) for name in ("offset0", "offset1")]


@define("ds_{read2,read2st64,load_2addr,load_2addr_stride64}_b{32,64}")
def _read_two(on: Operands) -> None:
    on.set_registers(0, [word for places in _both_in_lds(on, 1) for word in _fetch(on, places, _size(on))])


@define("ds_{write2,write2st64,store_2addr,store_2addr_stride64}_b{32,64}")
def _write_two(on: Operands) -> None:
    for index, places in enumerate(_both_in_lds(on, 0), 1):
        _move(on, places, WRITE, _data(on, index, _size(on)))


# For each transposing load, the bits of an element, and the (lane, element) that element j of lane i comes from.
_TRANSPOSES: dict[str, tuple[int, Callable[[int, int], tuple[int, int]]]] = {
    "read_b64_tr_b16": (16, lambda i, j: (i & ~15 | 4 * j + i % 16 // 4, i % 4)),
    "read_b64_tr_b8": (8, lambda i, j: (i & ~15 | 2 * j + i % 16 // 8, i % 8)),
    "load_tr16_b128": (16, lambda i, j: (i & ~7 | j, i % 8)),
    "load_tr8_b64": (8, lambda i, j: (i & ~15 | j % 4 + i % 16 // 8 * 4 + j // 4 * 8, i % 8)),
}


@define(" ".join(f"ds_{name}" for name in _TRANSPOSES))
def _read_transposed(on: Operands) -> None:
    (bits, source), size = _TRANSPOSES[on.name.removeprefix("ds_")], _size(on)
    words = _fetch(on, _in_lds(on, 1, size), size)
    everything = on.code.load(on.spilled(*words), "u32", len(words) * on.lanes)
    elements = []
    for j in range(8 * size // bits):
        places = [
            (lane, *divmod(element * bits, 32)) for lane, element in (source(i, j) for i in range(on.lanes))
        ]
        holders = everything.shuffled([word * on.lanes + lane for lane, word, _ in places])
        elements.append(
            holders >> on.code.constant([first for _, _, first in places], "u32") & (1 << bits) - 1
        )
    on.set_registers(0, packed(elements, bits))


def _add_halves(on: Operands, old: Value, data: Value) -> Value:
    format = FORMATS[on.name.rpartition("_")[2]]
    pairs = zip(*(unpacked([x], 16, 2) for x in (old, data)), strict=True)
    return packed(
        [narrowed(on, widened(a, format).to("wide") + widened(b, format), format) for a, b in pairs], 16
    )[0]


# The new value, from the old one, the data and, for a compare-and-swap, what is expected.
_UPDATES: dict[str, Callable[[Value, Value, Value], Value]] = {
    "swap": lambda old, data, _: data,
    "cmpswap": lambda old, data, expected: where(old == expected, data, old),
    "add": lambda old, data, _: old + data,
    "sub": lambda old, data, _: old - data,
    "min": lambda old, data, _: where((data < old) | (old != old), data, old),
    "max": lambda old, data, _: where((data > old) | (old != old), data, old),
    "and": lambda old, data, _: old & data,
    "or": lambda old, data, _: old | data,
    "xor": lambda old, data, _: old ^ data,
    "inc": lambda old, data, _: where(old >= data, 0, old + 1),
    "dec": lambda old, data, _: where((old == 0) | (old > data), data, old - 1),
}
_SYNONYMS = {"wrxchg": "swap", "storexchg": "swap", "cmpst": "cmpswap", "cmpstore": "cmpswap"}
_OPERATIONS = (
    "{" + ",".join((*_UPDATES, *_SYNONYMS, "smin", "umin", "smax", "umax", "min_num", "max_num")) + "}"
)
_TYPES = "{,_x2,_b32,_b64,_u32,_u64,_i32,_i64,_f32,_f64}"


@define(
    f"{{global,flat,buffer}}_atomic_{_OPERATIONS}{_TYPES} ds_{_OPERATIONS}{{,_rtn}}{_TYPES} "
    "{global_atomic,flat_atomic,buffer_atomic,ds}_pk_add{,_rtn}_{f16,bf16}"
)
def _atomic(on: Operands) -> None:
    """The lanes take turns, from the lowest up."""
    name = on.name.removeprefix("ds_").rpartition("atomic_")[2].removeprefix("pk_").split("_")[0]
    size, in_lds = _size(on), on.name.startswith("ds")
    sign = "i" if name in ("smin", "smax") else re.findall(r"_([if])(?:32|64)$|$", on.name)[0] or "u"
    name = name[1:] if name[1:] in ("min", "max") else _SYNONYMS.get(name, name)
    count, in_buffer = size // 4, on.name.startswith("buffer")
    returns = "rtn" in on.name or on.has("sc0") or on.has("glc") or "RETURN" in (on.modifier("th") or "")
    first = 0 if in_buffer else int(returns)
    places = _in_lds(on, first, size) if in_lds else _in_memory(on, first + in_buffer, size)
    if in_lds and name == "cmpswap":
        data, expected = (on.registers(first + n, count) for n in ((2, 1) if on.arch.is_cdna else (1, 2)))
    else:
        given = on.registers(first + (not in_buffer), count * (1 + (name == "cmpswap")))
        data, expected = given[:count], given[-count:]
    on.handler.is_atomic |= not in_lds
    if sign == "f" or "_pk_" in on.name:
        on.rests_on("assumed")

    def typed(words: list[Value]) -> Value:
        return (joined(*words) if count > 1 else words[0]).view(f"{sign}{8 * size}")

    code, zeros = on.code, [on.lane.like(0)] * count
    waiting, found = on.spilled((places.sizes >= size).view(on.mask_type)), on.spilled(*zeros)
    code.lines += ["br label %turn", "turn:"]
    left = code.load(waiting, on.mask_type)
    mine = (left & -left).view("bool")
    alone = places._replace(sizes=mine.to("u32") * size)
    earlier = [code.load(code.at(found, n * on.lanes), "u32", on.lanes) for n in range(count)]
    old = _move(on, alone, state.ATOMIC_READ, earlier)
    new = (
        _add_halves(on, old[0], data[0])
        if "_pk_" in on.name
        else _UPDATES[name](*map(typed, (old, data, expected)))
    )
    _move(on, alone, state.ATOMIC_WRITE, words_of(new))
    for n, word in enumerate(old):
        code.store(code.at(found, n * on.lanes), word)
    code.store(waiting, rest := left & left - 1)
    code.lines += [f"br i1 {(rest != 0).scalar}, label %turn, label %done", "done:"]
    if returns:
        on.set_registers(0, old)
