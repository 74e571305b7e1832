"""Every access of a kernel to memory goes through here, and is checked first."""

from lpemu.amdgpu import state
from lpemu.amdgpu.state import (
    FIRST_WAVE,
    GLOBAL,
    LDS,
    NOBODY,
    READ,
    REGION_WORDS,
    SCRATCH,
    SEVERAL,
    STATUS,
    WRITE,
    Machine,
    Move,
    TensorMove,
)
from lpemu.native.compiler import compiled, record_reader
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Pointer,
    any_lane,
    convert,
    i32,
    i64,
    lane_numbers,
    largest,
    load,
    pointer_to,
    store,
    u8,
    u32,
    where,
)

# A compiler may widen a scalar load, within its alignment.
_SCALAR_SLACK = 16
_MOST_OFFSET = 1 << 23
_machine_at = record_reader(Machine)


@compiled
def _fail(
    machine: Machine, wave: Pointer, status: int, place: tuple[int, int, int, int], writes: bool
) -> None:
    """`place` is the lane, the space, the address and the size."""
    wave[STATUS] = status
    machine.fault[state.FAULT_LANE], machine.fault[state.FAULT_SPACE] = place[0], place[1]
    machine.fault[state.FAULT_ADDRESS], machine.fault[state.FAULT_SIZE] = place[2], place[3]
    machine.fault[state.FAULT_WRITES] = writes


@compiled
def _region_of(machine: Machine, address: int, size: int) -> int:
    """The offset of the row that holds all these bytes, or −1."""
    for row in range(0, machine.region_count * REGION_WORDS, REGION_WORDS):
        if (
            machine.regions[row + state.REGION_START]
            <= address
            <= machine.regions[row + state.REGION_END] - size
        ):
            return row
    return -1


@compiled
def _lds_status(machine: Machine, wave: Pointer, access: int, address: int, size: int, new: Pointer) -> int:
    """Checks and marks an access of up to LANES bytes. A write that changes nothing races with nothing."""
    if not 0 <= address <= machine.lds_bytes - size:
        return state.OUTSIDE
    if not machine.checks_lds:
        return state.RUNNING
    me, touched = wave[state.NUMBER] + FIRST_WAVE, lane_numbers() < size
    writers, readers = load(machine.writers, address), load(machine.readers, address)
    other_wrote = touched & (writers >= FIRST_WAVE) & (writers != me)
    if access == WRITE:
        changes = touched & (load(machine.lds, address) != load(new, 0))
        other_wrote |= touched & (writers == SEVERAL)
        other_read = (readers != NOBODY) & (readers != me)
        if any_lane(changes & (other_wrote | other_read)):
            was_written = any_lane(changes & other_wrote)
            others = (
                where(changes & other_wrote, writers, 0)
                if was_written
                else where(changes & other_read, readers, 0)
            )
            machine.fault[state.FAULT_OTHER_WAVE] = largest(convert(others, i32)) - FIRST_WAVE
            return state.RACE_WITH_WRITE if was_written else state.RACE_WITH_READ
        store(machine.writers, address, where(other_wrote, SEVERAL, where(touched, me, writers)))
    elif access != state.ATOMIC_WRITE:
        # What a masked load leaves undefined is read all the same, and then thrown away.
        if any_lane(other_wrote | touched & (writers == NOBODY) & (machine.cursor[state.HAS_MASKED] == 0)):
            machine.fault[state.FAULT_OTHER_WAVE] = (
                largest(convert(where(other_wrote, writers, 0), i32)) - FIRST_WAVE
            )
            return state.RACE_WITH_WRITE if any_lane(other_wrote) else state.UNWRITTEN
        if access == READ:
            alone = (readers == NOBODY) | (readers == me)
            store(machine.readers, address, where(touched & ~alone, SEVERAL, where(touched, me, readers)))
    return state.RUNNING


@compiled
def _copy(job: Move, lane: int, memory: Pointer, size: int, writes: bool) -> None:
    words, data = pointer_to(memory, 0, u32), pointer_to(job.data, lane, u32)
    if size == 16 and not writes:
        for word in range(4):
            data[word * job.lanes] = words[word]
    elif size == 16:
        for word in range(4):
            words[word] = data[word * job.lanes]
    else:
        done = 0
        while done + 4 <= size:
            if writes:
                words[done >> 2] = data[(done >> 2) * job.lanes]
            else:
                data[(done >> 2) * job.lanes] = words[done >> 2]
            done += 4
        last = pointer_to(data, (done >> 2) * job.lanes, u8)
        while done < size:
            if writes:
                memory[done] = last[done & 3]
            else:
                last[done & 3] = memory[done]
            done += 1


def move(job: Move, start: int, stop: int) -> None:
    """Behind `data` lies room for one lane's bytes in a row."""
    machine, wave = _machine_at(job.machine), job.wave
    writes = job.access == WRITE or job.access == state.ATOMIC_WRITE
    in_a_row = pointer_to(job.data, 4 * job.lanes, u32)
    low = high = offset = 0
    for lane in range(job.lanes if wave[STATUS] == state.RUNNING else 0):
        address, size, space, status = job.addresses[lane], i64(job.sizes[lane]), job.space, state.RUNNING
        if size <= 0:
            continue
        if space == state.FLAT:
            aperture = address >> 32
            space = (
                LDS
                if aperture == state.SHARED_APERTURE
                else SCRATCH
                if aperture & ~state.APERTURE_LANE == state.PRIVATE_APERTURE
                else GLOBAL
            )
            address = address if space == GLOBAL else address & 0xFFFFFFFF
        if space == LDS:
            if writes and 0 <= address - state.MASKED_ADDRESS < _MOST_OFFSET:
                machine.cursor[state.HAS_MASKED] = 1
                continue
            if writes:
                for word in range(4):
                    in_a_row[word] = job.data[word * job.lanes + lane]
            status = _lds_status(machine, wave, job.access, address, size, pointer_to(in_a_row, 0, u8))
            memory = pointer_to(machine.lds, address, u8)
        elif space == SCRATCH:
            status = state.RUNNING if 0 <= address <= machine.scratch_bytes - size else state.OUTSIDE
            first = (i64(wave[state.NUMBER]) * machine.lanes + lane) * machine.scratch_bytes
            memory = pointer_to(machine.scratch, first + address, u8)
        else:
            if not low <= address <= high - size:
                row = _region_of(machine, address, 1 if job.access == state.SCALAR_READ else size)
                if row < 0:
                    status = state.OUTSIDE
                else:
                    low, high = (
                        machine.regions[row + state.REGION_START],
                        machine.regions[row + state.REGION_END],
                    )
                    offset = machine.regions[row + state.REGION_PLACE] - low
                    if writes and not machine.regions[row + state.REGION_WRITABLE]:
                        status = state.READ_ONLY
                    elif address + size > (high + _SCALAR_SLACK - 1) & -_SCALAR_SLACK:
                        status = state.OUTSIDE
                    else:
                        size = min(size, high - address)
            memory = pointer_to(machine.anchor, address + offset, u8)
        if status != state.RUNNING:
            _fail(machine, wave, status, (lane, space, address, size), writes)
            return
        _copy(job, lane, memory, size, writes)


@compiled
def _field(words: Pointer, first: int, bits: int) -> int:
    unaligned: int = pointer_to(pointer_to(words, 0, u8), first >> 3, i64)[0]
    return (unaligned >> (first & 7)) & ((1 << bits) - 1)


@compiled
def _move_run(job: TensorMove, machine: Machine, address: int, inside: int, place: int, size: int) -> bool:
    """`size` bytes at `place` in LDS, of which the first `inside` lie in the tensor. Returns whether all went well."""
    memory, chunk = machine.anchor, pointer_to(job.words, 32, u8)
    if inside > 0:
        row = _region_of(machine, address, inside)
        if row < 0 or (job.stores and not machine.regions[row + state.REGION_WRITABLE]):
            _fail(
                machine,
                job.wave,
                state.OUTSIDE if row < 0 else state.READ_ONLY,
                (0, GLOBAL, address, inside),
                job.stores,
            )
            return False
        first = (
            address - machine.regions[row + state.REGION_START] + machine.regions[row + state.REGION_PLACE]
        )
        memory = pointer_to(machine.anchor, first, u8)
    size = inside if job.stores else size
    for done in range(0, size, LANES):
        count = min(LANES, size - done)
        for byte in range(0 if job.stores else count):
            chunk[byte] = memory[done + byte] if done + byte < inside else 0
        status = _lds_status(machine, job.wave, READ if job.stores else WRITE, place + done, count, chunk)
        if status != state.RUNNING:
            _fail(machine, job.wave, status, (0, LDS, place + done, count), not job.stores)
            return False
        for byte in range(count):
            if job.stores:
                memory[done + byte] = machine.lds[place + done + byte]
            else:
                machine.lds[place + done + byte] = chunk[byte]
    return True


def move_tensor(job: TensorMove, start: int, stop: int) -> None:
    """The descriptor's fields lie as in Triton's AMD driver. What lies outside the tensor loads as zeros."""
    machine, words = _machine_at(job.machine), job.words
    one, two, three = pointer_to(words, 4, u32), pointer_to(words, 12, u32), pointer_to(words, 16, u32)
    if not _field(words, 0, 2):
        return
    # Gathers, multicasts, barriers in LDS and repeats.
    if _field(words, 30, 2) or _field(one, 0, 16) or _field(one, 18, 2):
        job.wave[STATUS] = state.UNMODELLED
        return
    place, base, element = _field(words, 32, 32), _field(words, 64, 57), 1 << _field(one, 16, 2)
    interval, padding = (
        8 << _field(one, 22, 3),
        4 * (_field(one, 25, 7) + 1) * _field(one, 20, 1) * (not job.stores),
    )
    extents = _field(one, 80, 32), _field(two, 0, 32), _field(two, 32, 32), _field(three, 48, 32)
    tile = _field(one, 128, 16), _field(one, 144, 16), _field(two, 112, 16), _field(three, 80, 16)
    strides = _field(one, 160, 48), _field(one, 208, 48), _field(two, 64, 48), _field(three, 0, 48)
    width, row_count, moved = _field(one, 112, 16) * element, 1, 0
    for axis in range(4):
        row_count = min(row_count * max(tile[axis], 1), machine.lds_bytes + 1)
    for row in range(row_count if width else 0):
        address, inside, rest, done = base, min(width, _field(one, 48, 32) * element), row, 0
        for axis in range(4):
            rest, index = divmod(rest, max(tile[axis], 1))
            address += index * strides[axis] * element
            inside = 0 if tile[axis] and index >= extents[axis] else inside
        while done < width:
            size, there = (
                min(width - done, interval - moved % interval),
                place + moved + moved // interval * padding,
            )
            if not _move_run(job, machine, address + done, max(0, min(size, inside - done)), there, size):
                return
            done, moved = done + size, moved + size
