"""The machine's state, as the handlers of instructions and the compiled loops share it.

A wave is an array of 32-bit words. Before it lie the kernel's constants, so that an operand is always an offset.
"""

from typing import NamedTuple

from lpemu.formats.codec import Codec
from lpemu.native.arguments import F32s, F64s, I32s, I64s, U8s, U32s
from lpemu.targets.product import BoundUnit

VCC, TTMP, M0, EXEC = 106, 108, 124, 126
# `null` reads as ZEROS, and writes to SINK.
SCC, ZEROS, SINK = 144, 160, 176
MODE, PC, STATUS, NUMBER, MACHINE, JUMP_TARGET, REGISTER_COUNT = 192, 193, 194, 195, 196, 198, 200
VECTORS = 208
# On CDNA the accumulation registers follow the others.
FIRST_ACCUMULATOR = 256
# The offsets that a handler gets.
ROW_WORDS = 12

# A wave's STATUS. From FAULTED on, the launch cannot go on without Python.
RUNNING, AT_BARRIER, ENDED, JUMPING, CHANGING_MODE, FAULTED = range(6)
OUTSIDE, READ_ONLY, UNWRITTEN, RACE_WITH_WRITE, RACE_WITH_READ, TRAP, UNMODELLED, ASTRAY = range(
    FAULTED, FAULTED + 8
)

GLOBAL, LDS, SCRATCH, FLAT = range(4)
READ, WRITE, ATOMIC_READ, ATOMIC_WRITE, SCALAR_READ = range(5)
# The upper halves of the flat addresses of LDS and of scratch. gfx1250 puts the lane's number into the latter.
SHARED_APERTURE, PRIVATE_APERTURE, APERTURE_LANE = 0x10000, 0x20000000, 63 << 20

# MODE's bits that change a result: rounding, subnormals, DX10_CLAMP and IEEE; and FP16_OVFL.
_FLOAT_BITS, _FP16_OVERFLOW = 0x3FF, 1 << 23
MODE_KEYS = 2 * (_FLOAT_BITS + 1)


def mode_key(mode: int) -> int:
    return mode & _FLOAT_BITS | (mode & _FP16_OVERFLOW) >> 13


# A mark on a byte of LDS is one of these, or a wave's number plus FIRST_WAVE.
NOBODY, BEFORE_BARRIER, SEVERAL, FIRST_WAVE = range(4)
# Triton masks a lane's write to LDS by giving it this address, where the hardware drops it.
MASKED_ADDRESS = 0x7FFFFFFF

# Machine.cursor: the workgroups left to run, whether the first has begun, whose turn it is, the steps taken, and
# whether the workgroup has masked a write to LDS.
GROUP, END_GROUP, BEGUN, TURN, STEPS, HAS_MASKED, CURSOR_WORDS = range(7)
# Machine.fault
FAULT_LANE, FAULT_SPACE, FAULT_ADDRESS, FAULT_SIZE, FAULT_WRITES, FAULT_OTHER_WAVE = range(6)
# A row of Machine.regions: its addresses, where it lies from `anchor` on, and whether it may be written.
REGION_START, REGION_END, REGION_PLACE, REGION_WRITABLE, REGION_WORDS = range(5)


class Machine(NamedTuple):
    """One thread's means to run workgroups, one after another."""

    # For each mode's key, where its handlers and rows start, or −1.
    columns: I64s
    handlers: I64s
    # For each address in rising order, the instruction that a jump to it lands on.
    addresses: I64s
    landings: I64s
    address_count: int
    ran: U8s

    lanes: int
    wave_count: int
    wave_words: int
    # Each wave's first words and its v0, as a workgroup starts.
    start: U32s
    waves: U32s
    wave_stride: int
    waves_address: int
    rows_address: int
    grid_x: int
    grid_y: int
    # The registers that get the workgroup's x, y and z.
    id_places: I64s

    regions: I64s
    region_count: int
    anchor: U8s
    lds: U8s
    lds_bytes: int
    checks_lds: bool
    # For each byte of LDS, who wrote and who read it since the last barrier.
    writers: U8s
    readers: U8s
    scratch: U8s
    scratch_bytes: int

    cursor: I64s
    fault: I64s


class Move(NamedTuple):
    """Moves up to `sizes[lane]` bytes between each lane's address and data[word, lane]."""

    machine: I64s
    wave: U32s
    space: int
    access: int
    lanes: int
    addresses: I64s
    sizes: I32s
    data: U32s


class TensorMove(NamedTuple):
    """gfx1250's move of a tile between memory and LDS. `words` are the descriptor's four groups."""

    machine: I64s
    wave: U32s
    stores: bool
    words: U32s


class MatrixOperand(NamedTuple):
    registers: U32s
    bits: int
    codec: Codec
    # For integers, whether they have a sign.
    signed: bool
    # The k of each slot of each group of lanes.
    places: I32s
    # [block, line]
    scales: F32s


class MatrixStep(NamedTuple):
    """d = a·b + d, for a square of `size`."""

    unit: BoundUnit
    integers: bool
    lanes: int
    size: int
    depth: int
    padded_depth: int
    a: MatrixOperand
    b: MatrixOperand
    c: F32s
    d: F32s
    # Where each run of 16 lanes of c and d lies among the unit's sums.
    sum_places: I32s
    rows: F32s
    columns: F32s
    sums: F32s
    scratch: F64s
