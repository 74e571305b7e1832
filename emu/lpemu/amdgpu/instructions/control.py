"""Branches, barriers and the mode."""

import re

from lpemu.amdgpu import state
from lpemu.amdgpu.errors import UnknownInstruction
from lpemu.amdgpu.operands import Operands
from lpemu.amdgpu.table import define, inserted, without_effect
from lpemu.amdgpu.values import Value, where

# Every access completes at once, and no instruction has to wait for another.
without_effect(
    "{s,v,ds}_nop s_clause s_delay_alu s_waitcnt s_sleep s_setprio{,_inc_wg} s_set_vgpr_msb s_sendmsg s_code_end "
    "s_wait_{alu,idle,xcnt,kmcnt,dscnt,expcnt,asynccnt,tensorcnt} s_wait_{load,store}cnt{,_dscnt} s_icache_inv "
    "s_dcache_{inv,wb} buffer_{inv,wbl2} global_{inv,wb,wbinv} {global,flat}_prefetch_b8 "
    "s_prefetch_{inst,data}{,_pc_rel} s_set_gpr_idx_off"
)
# Its partner, s_barrier_wait, stands for both.
without_effect("s_barrier_signal")


@define("s_barrier{,_wait}")
def _barrier(on: Operands) -> None:
    on.set_special(state.STATUS, state.AT_BARRIER)
    if on.shapes:
        # Other numbers are for named barriers and clusters.
        number = on.read(0) & 0xFFFF
        on.set_special(state.STATUS, where(number == 0xFFFF, number.like(state.AT_BARRIER), state.UNMODELLED))


define("s_endpgm")(lambda on: on.set_special(state.STATUS, state.ENDED))
define("s_trap s_sethalt")(lambda on: on.set_special(state.STATUS, state.TRAP))
# Hand-written kernels use it to switch vector instructions back on, after it has switched them off.
define("s_setvskip")(lambda on: on.stop_if(on.read(0) >> on.read(1) & 1 != 0, state.UNMODELLED))


@define("s_branch s_cbranch_{scc0,scc1,vccz,vccnz,execz,execnz}")
def _branch(on: Operands) -> None:
    target, condition = on.word(0, "target"), on.name.split("_")[-1]
    if condition != "branch":
        register = {"s": state.SCC, "v": state.VCC, "e": state.EXEC}[condition[0]]
        is_set = on.special(register, "u32" if register == state.SCC else on.mask_type) != 0
        target = where(is_set if condition.endswith(("1", "nz")) else ~is_set, target, on.special(state.PC))
    on.set_special(state.PC, target)


@define("s_{get,set,swap}{pc_b64,_pc_i64}")
def _program_counter(on: Operands) -> None:
    """The listing adds the next instruction's address as a last operand."""
    if "set" not in on.name:
        on.write(0, on.read(-1, "u64"))
    if "get" not in on.name:
        on.set_special(state.JUMP_TARGET, on.read(-2, "u64"))
        on.set_special(state.STATUS, state.JUMPING)


def _hardware_field(on: Operands) -> tuple[str, int, int]:
    found = re.fullmatch(r"\((?:HW_REG_(?:WAVE_)?)?(\w+)(?:, (\d+), (\d+))?\)", on.modifier("hwreg") or "")
    # The second pair holds hints to the scheduler; the third, that the launch has no clusters.
    if not found or found[1] not in ("MODE", "1", "SCHED_MODE", "26", "IB_STS2", "28"):
        raise UnknownInstruction(f"{on.name} of hwreg{on.modifier('hwreg')}")
    return "MODE" if found[1] == "1" else found[1], int(found[2] or 0), int(found[3] or 32)


def _set_mode(on: Operands, value: Value, first: int, count: int) -> None:
    on.set_special(state.MODE, inserted(on.special(state.MODE), value, first, count))
    on.set_special(state.STATUS, state.CHANGING_MODE)


@define("s_setreg{,_imm32}_b32")
def _set_register(on: Operands) -> None:
    register, first, count = _hardware_field(on)
    if register == "MODE":
        _set_mode(on, on.read(0), first, count)


@define("s_getreg_b32")
def _get_register(on: Operands) -> None:
    register, first, count = _hardware_field(on)
    on.write(0, on.special(state.MODE if register == "MODE" else state.ZEROS).field(first, count))


define("s_round_mode")(lambda on: _set_mode(on, on.read(0), 0, 4))
define("s_denorm_mode")(lambda on: _set_mode(on, on.read(0), 4, 4))
