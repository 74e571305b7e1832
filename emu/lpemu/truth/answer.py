"""The entry point for the truth of any problem."""

from typing import Any

from lpemu.base.kinds import kind_of, module_for
from lpemu.native.float_mode import ieee_mode
from lpemu.problems.result import Result


@ieee_mode
def truth(problem: Any) -> Result:
    """The float64 answer for the problem's exact inputs. Its last bits depend on the CPU's BLAS."""
    result: Result = module_for("truth", kind_of(problem)).truth(problem)
    return result
