"""A kernel's instructions as the machine runs them: for each, a handler and a row of its operands' places."""

import numpy as np

from lpemu.amdgpu import state
from lpemu.amdgpu.archs import Arch
from lpemu.amdgpu.errors import UnknownInstruction
from lpemu.amdgpu.handlers import Translation, addresses_of, translate
from lpemu.amdgpu.listing import Line
from lpemu.amdgpu.operands import Slot
from lpemu.amdgpu.syntax import Instruction, constant_bits, parse
from lpemu.amdgpu.table import meanings
from lpemu.formats.arrays import Array
from lpemu.targets.record import Evidence

# The widest operand. Handlers take an operand's width from the instruction's name, so there is room for any.
_WIDEST = 32
_NAMES_SHOWN = 8


class Column:
    """The rows and handlers under one float mode."""

    def __init__(self, translations: list[Translation], rows: Array) -> None:
        addresses = addresses_of(translations)
        self.translations, self.rows = translations, rows
        self.handlers = np.array([addresses[x.name] for x in translations], np.int64)


class Program:
    def __init__(self, name: str, arch: Arch, lines: list[Line], mode: int) -> None:
        self.name, self.arch = name, arch
        table, self.lines, landings = meanings(), list[Line](), {}
        for n, line in enumerate(lines):
            landings[line.address] = len(self.lines)
            if table.get(line.text.split(" ", 1)[0].removesuffix("_e32"), True) is not None:
                self.lines.append(line)
            # Nothing may run off the end of a function.
            if n + 1 == len(lines) or not 0 < lines[n + 1].address - line.address <= 20:
                self.lines.append(line._replace(text="s_trap"))
        if not lines:
            raise ValueError(f"{name} has no instructions")
        self.addresses = np.array(sorted(landings), np.int64)
        self.landings = np.array([landings[address] for address in sorted(landings)], np.int64)
        self._parsed = [parse(line.text) for line in self.lines]
        last = max(
            (
                x.last
                for parts in self._parsed
                for part in parts
                for x in part.operands
                if x.shape.kind == "vector"
            ),
            default=0,
        )
        # Registers that are only reached by indexing follow the one that is named.
        self.register_count = last + 1 + _WIDEST
        self._landing, self._constants = landings, dict[int, int]()
        self.columns: dict[int, Column] = {}
        self.add_mode(state.mode_key(mode))

    @property
    def constants(self) -> Array:
        """They lie before a wave, the first nearest to it."""
        return np.array([*self._constants][::-1], np.uint64).view(np.uint32)

    def evidence_of(self, ran: Array) -> dict[str, Evidence]:
        """By name, for the instructions that are marked."""
        translations = next(iter(self.columns.values())).translations
        names = ((part.form.name, n) for n in np.flatnonzero(ran).tolist() for part in self._parsed[n])
        return dict(sorted({name: translations[n].evidence for name, n in names}.items()))

    def add_mode(self, key: int) -> None:
        translations, unknown = [], dict[str, None]()
        for parts in self._parsed:
            try:
                translations.append(translate(tuple(part.form for part in parts), self.arch, key))
            except UnknownInstruction as error:
                unknown[
                    "words that the disassembler does not know"
                    if str(error) in (".long", "<unknown>")
                    else str(error)
                ] = None
        if unknown:
            more = f" and {len(unknown) - _NAMES_SHOWN} more" * (len(unknown) > _NAMES_SHOWN)
            raise UnknownInstruction(
                f"cannot run {self.name} for {self.arch.name}: it uses {', '.join([*unknown][:_NAMES_SHOWN])}{more}"
            )
        rows = np.zeros((len(self.lines), state.ROW_WORDS), np.int32)
        for row, parts, translation in zip(rows, self._parsed, translations, strict=True):
            row[: len(translation.slots)] = [self._word(parts[slot.part], slot) for slot in translation.slots]
        self.columns[key] = Column(translations, rows)

    def _word(self, instruction: Instruction, slot: Slot) -> int:
        if isinstance(slot.key, str):
            return (instruction.numbers.get(slot.key, 0) + (1 << 31)) % (1 << 32) - (1 << 31)
        if slot.type == "address":
            return self._constant(slot.key)
        operand = instruction.operands[slot.key]
        if slot.type == "target":
            if int(operand.constant) not in self._landing:
                raise ValueError(f"{self.name} branches to an address where it has no instruction")
            return self._landing[int(operand.constant)]
        if operand.constant:
            return self._constant(constant_bits(operand.constant, slot.type))
        return (
            state.VECTORS + operand.first * self.arch.wave
            if operand.shape.kind == "vector"
            else operand.first
        )

    def _constant(self, bits: int) -> int:
        return self._constants.setdefault(bits, -2 * (len(self._constants) + 1))
