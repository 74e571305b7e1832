"""What the meaning of an instruction works with: its operands and modifiers, and the wave."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lpemu.amdgpu import state
from lpemu.amdgpu.archs import Arch
from lpemu.amdgpu.errors import UnknownInstruction
from lpemu.amdgpu.syntax import Form, Shape
from lpemu.amdgpu.values import Code, Value, joined, where
from lpemu.native.routine import Routine
from lpemu.targets.record import Evidence, weakest

# They choose caches, scopes and the reuse of operands, and change no result.
_HINTS = {"nt", "nv", "sc0", "sc1", "glc", "slc", "th", "scope", "matrix_a_reuse", "matrix_b_reuse"}
_ROUNDINGS = ("nearest_even", "up", "down", "toward_zero")


class Mode(NamedTuple):
    """The MODE register, by its key."""

    key: int

    def rounding(self, type: str) -> str:
        return _ROUNDINGS[self.key >> (0 if type == "f32" else 2) & 3]

    def flushes(self, type: str, result: bool) -> bool:
        return type != "bf16" and not self.key >> (4 if type == "f32" else 6) + result & 1

    @property
    def clamps_nan(self) -> bool:
        return bool(self.key >> 8 & 1)

    @property
    def ieee(self) -> bool:
        return bool(self.key >> 9 & 1)

    @property
    def saturates(self) -> bool:
        return bool(self.key >> 10)


class Slot(NamedTuple):
    """What a word of an instruction's row holds, for one `part` of a dual issue.

    That is the place of operand `key` if it is read as `type`; the number of modifier `key`; or the place of the
    constant `key`, if `type` is "address"; or its index among the instructions, if `type` is "target".
    """

    part: int
    key: int | str
    type: str


class Address(int):
    """An address in this process, which compiled code that is kept for others must not contain."""


class Handler:
    """The code of one form of instruction, as it is being written."""

    def __init__(self, arch: Arch, mode: Mode) -> None:
        self.arch, self.mode, self.code = arch, mode, Code()
        self.slots: dict[Slot, None] = {}
        # Results are stored last, since a destination may be a source too.
        self.stores: list[tuple[str, Value, Value | None]] = []
        self.evidence: Evidence = "published" if arch.is_cdna else "assumed"
        self.is_atomic = False
        # The arrays that its addresses point into.
        self.kept: list[Any] = []

    def finished(self) -> Code:
        for pointer, value, mask in self.stores:
            old = None if mask is None else self.code.load(pointer, value.type, value.lanes)
            self.code.store(pointer, value if mask is None or old is None else where(mask, value, old))
        return self.code


class Operands:
    def __init__(self, handler: Handler, form: Form, part: int = 0) -> None:
        self.handler, self.name, self.shapes, self.part = handler, form.name, form.shapes, part
        self.code, self.arch, self.mode, self.lanes = (
            handler.code,
            handler.arch,
            handler.mode,
            handler.arch.wave,
        )
        self._modifiers, self._asked = dict(form.modifiers), set(_HINTS)
        self.mask_type = f"u{self.lanes}"
        # The lanes that are written. DPP takes some away.
        self.active = self.special(state.EXEC, self.mask_type).view("bool")

    def modifier(self, name: str) -> str | None:
        self._asked.add(name)
        return self._modifiers.get(name)

    def has(self, name: str) -> bool:
        return self.modifier(name) is not None

    def listed(self, name: str, default: int = 0) -> list[int]:
        """A list such as op_sel:[0,1], made long enough for any operand."""
        given = self.modifier(name)
        return [*(map(int, given.strip("[]").split(",")) if given else ()), *[default] * 6]

    def require_all_modifiers_used(self) -> None:
        if unused := sorted(self._modifiers.keys() - self._asked):
            raise UnknownInstruction(f"{self.name} with {unused[0]}")

    def rests_on(self, evidence: Evidence) -> None:
        self.handler.evidence = weakest((self.handler.evidence, evidence))

    def word(self, key: int | str, type: str = "") -> Value:
        """A word of the instruction's row."""
        is_operand = isinstance(key, int) and type != "address"
        slot = Slot(self.part, range(len(self.shapes))[key] if is_operand else key, type)  # type: ignore[index]
        self.handler.slots[slot] = None
        return self.code.load(self.code.at("%row", list(self.handler.slots).index(slot)), "i32")

    def place(self, index: int, type: str = "u32", writes: bool = False) -> str:
        """The pointer to an operand's first register."""
        if self.shapes[index].kind == "off":
            return self.code.at("%wave", state.SINK if writes else state.ZEROS)
        return self.code.at("%wave", self.word(index, type))

    def is_vector(self, index: int) -> bool:
        return self.shapes[index].kind == "vector"

    def registers(self, index: int, count: int, type: str = "u32") -> list[Value]:
        """An operand's registers as they are. `type` says how to read a constant."""
        lanes, first = self.lanes if self.is_vector(index) else 1, self.place(index, type)
        return [self.code.load(self.code.at(first, n * lanes), "u32", lanes) for n in range(count)]

    def read(self, index: int, type: str = "u32") -> Value:
        """An integer of 32 or 64 bits, with no modifier."""
        if self.shapes[index] != Shape(self.shapes[index].kind):
            raise UnknownInstruction(f"{self.name} with a modifier on an operand")
        words = self.registers(index, 2 if type.endswith("64") else 1, type)
        return (joined(*words) if len(words) > 1 else words[0]).to(type)

    def set_registers(self, index: int, words: Sequence[Value], everywhere: bool = False) -> None:
        lanes, first = self.lanes if self.is_vector(index) else 1, self.place(index, writes=True)
        mask = self.active if lanes > 1 and not everywhere else None
        for n, word in enumerate(words):
            self.handler.stores.append((self.code.at(first, n * lanes), word.bits.spread(lanes), mask))

    def write(self, index: int, value: Value) -> None:
        self.set_registers(index, words_of(value))

    def special(self, offset: int, type: str = "u32") -> Value:
        return self.code.load(self.code.at("%wave", offset), type)

    def set_special(self, offset: int, value: Value | int) -> None:
        value = self.code.constant([value], "u32") if isinstance(value, int) else value
        self.handler.stores.append((self.code.at("%wave", offset), value, None))

    def stop_if(self, condition: Value, status: int) -> None:
        place = self.code.at("%wave", state.STATUS)
        self.code.store(place, where(condition, status, self.code.load(place, "u32")))

    @property
    def lane(self) -> Value:
        return self.code.constant(range(self.lanes), "u32")

    def spilled(self, *values: Value, size: int = 0) -> str:
        """A pointer to the values, one after another, in at least `size` bytes."""
        sizes = [x.lanes * x.width // 8 for x in values]
        memory = self.code.allocate(max(size, sum(sizes)))
        for n, value in enumerate(values):
            self.code.store(self.code.at(memory, sum(sizes[:n]), "i8"), value)
        return memory

    def call(self, routine: Routine, job: tuple[Any, ...], count: int = 1) -> None:
        """In `job`, an array's place may be taken by a pointer, and a number's by a value."""
        leaves = list(self._leaves(job))
        words = self.code.allocate(8 * len(leaves))
        for n, leaf in enumerate(leaves):
            self.code.lines.append(f"store {leaf}, ptr {self.code.at(words, n, 'i64')}")
        callee = self.code.emit(f"inttoptr i64 {self._address(routine.address).scalar} to ptr")
        unread = self.code.allocate(8)
        self.code.emit(f"call i32 {callee}(ptr {unread}, ptr {unread}, ptr {words}, i64 0, i64 {count})")

    def _address(self, address: int) -> Value:
        return self.code.load(self.code.at("%wave", self.word(address, "address")), "u64")

    def _leaves(self, field: Any) -> Iterator[str]:
        if isinstance(field, tuple):
            for inner in field:
                yield from self._leaves(inner)
        elif isinstance(field, np.ndarray):
            self.handler.kept.append(field)
            yield str(self._address(field.ctypes.data))
        elif isinstance(field, Address):
            yield str(self._address(field))
        elif isinstance(field, float):
            yield f"i64 {struct.unpack('I', struct.pack('f', field))[0]}"
        else:
            yield (
                f"ptr {field}"
                if isinstance(field, str)
                else str(field)
                if isinstance(field, Value)
                else f"i64 {int(field)}"
            )


def words_of(value: Value) -> list[Value]:
    bits = value.bits
    return [bits.to("u32"), (bits >> 32).to("u32")] if value.width == 64 else [bits.to("u32")]
