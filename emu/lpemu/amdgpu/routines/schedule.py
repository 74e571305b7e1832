"""Runs workgroups. Each wave runs until a barrier or the end of its turn, in an order that nothing else affects."""

from lpemu.amdgpu import state
from lpemu.amdgpu.state import BEGUN, GROUP, PC, ROW_WORDS, RUNNING, STATUS, STEPS, TURN, VECTORS, Machine
from lpemu.native.compiler import call_routine, compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import Pointer, full, i64, load, minimum, pointer_to, store, u8, u32

# A wave that spins must let the others run. Between calls, Python looks for a hang and for Ctrl-C.
_TURN_STEPS, _CALL_STEPS = 1 << 14, 1 << 16
# A kernel whose races go unreported may count on its waves keeping pace with one another.
_STEPS_ABREAST = 4
_mode_key = compiled(state.mode_key)


@compiled
def _wave(machine: Machine, number: int) -> Pointer:
    return pointer_to(machine.waves, number * machine.wave_stride, u32)


@compiled
def _clear(memory: Pointer, count: int, byte: int = 0) -> None:
    for place in range(0, count, 4 * LANES):
        store(memory, place, full(byte, u8, 4))


@compiled
def _begin(machine: Machine) -> None:
    rest, x = divmod(machine.cursor[GROUP], machine.grid_x)
    z, y = divmod(rest, machine.grid_y)
    filled = VECTORS + machine.lanes
    for number in range(machine.wave_count):
        wave = _wave(machine, number)
        _clear(pointer_to(wave, filled, u8), 4 * (machine.wave_words - filled))
        for place in range(0, filled, LANES):
            store(wave, place, load(machine.start, number * filled + place))
        wave[machine.id_places[0]], wave[machine.id_places[1]], wave[machine.id_places[2]] = x, y, z
        wave[state.TTMP + 9], wave[state.TTMP + 7] = x, z << 16 | y
    # All ones is a NaN in nearly every format.
    _clear(machine.lds, machine.lds_bytes, 255)
    _clear(machine.writers, machine.lds_bytes)
    _clear(machine.readers, machine.lds_bytes)
    _clear(machine.scratch, machine.scratch_bytes * machine.lanes * machine.wave_count)
    machine.cursor[BEGUN], machine.cursor[TURN], machine.cursor[state.HAS_MASKED] = 1, 0, 0
    # So that Python gets its turn even among workgroups that do next to nothing.
    machine.cursor[STEPS] += machine.wave_count


@compiled
def _jump(machine: Machine, wave: Pointer) -> None:
    target, low, high = pointer_to(wave, state.JUMP_TARGET, i64)[0], 0, machine.address_count
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if machine.addresses[middle] <= target else (low, middle)
    if machine.addresses[low] == target:
        wave[PC], wave[STATUS] = machine.landings[low], RUNNING
    else:
        wave[STATUS] = state.ASTRAY


@compiled
def _take_turn(machine: Machine, number: int) -> None:
    wave, steps = _wave(machine, number), 0
    address = machine.waves_address + 4 * number * machine.wave_stride
    most = _TURN_STEPS if machine.checks_lds else _STEPS_ABREAST
    while steps < most:
        column = machine.columns[_mode_key(i64(wave[state.MODE]))]
        if wave[STATUS] == state.JUMPING:
            _jump(machine, wave)
        if wave[STATUS] == state.CHANGING_MODE and column >= 0:
            wave[STATUS] = RUNNING
        if wave[STATUS] != RUNNING:
            break
        while wave[STATUS] == RUNNING and steps < most:
            place = column + i64(wave[PC])
            machine.ran[place - column] = 1
            wave[PC] += 1
            call_routine(machine.handlers[place], (0,), address, machine.rows_address + 4 * ROW_WORDS * place)
            steps += 1
    machine.cursor[STEPS] += steps


@compiled
def _end_round(machine: Machine) -> None:
    """A barrier waits only for the waves that have not ended."""
    waiting = ended = 0
    for number in range(machine.wave_count):
        waiting += _wave(machine, number)[STATUS] == state.AT_BARRIER
        ended += _wave(machine, number)[STATUS] == state.ENDED
    machine.cursor[TURN] = 0
    if ended == machine.wave_count:
        machine.cursor[GROUP] += 1
        machine.cursor[BEGUN] = 0
    elif ended + waiting == machine.wave_count:
        for number in range(machine.wave_count):
            if _wave(machine, number)[STATUS] == state.AT_BARRIER:
                _wave(machine, number)[STATUS] = RUNNING
        for place in range(0, machine.lds_bytes, LANES):
            store(machine.writers, place, minimum(load(machine.writers, place), state.BEFORE_BARRIER))
        _clear(machine.readers, machine.lds_bytes)


def run(machine: Machine, start: int, stop: int) -> None:
    """Goes on from the cursor for a while. It stops early at a wave that faults, or whose mode has no handlers yet."""
    last_step = machine.cursor[STEPS] + _CALL_STEPS
    while machine.cursor[GROUP] < machine.cursor[state.END_GROUP] and machine.cursor[STEPS] < last_step:
        if not machine.cursor[BEGUN]:
            _begin(machine)
        _take_turn(machine, machine.cursor[TURN])
        wave = _wave(machine, machine.cursor[TURN])
        if wave[STATUS] >= state.FAULTED or machine.columns[_mode_key(i64(wave[state.MODE]))] < 0:
            return
        machine.cursor[TURN] += 1
        if machine.cursor[TURN] == machine.wave_count:
            _end_round(machine)
