import numpy as np
import pytest

import lpemu as lp
from lpemu.kinds.attention.emulate.units import choose_units
from lpemu.targets.matmul import Operand, multiply
from lpemu.targets.record import Exp2, Unit
from lpemu.targets.rules import AlignedSum, ExactSum, LateC


@pytest.mark.parametrize(
    "rule",
    [
        ExactSum(64),
        AlignedSum(128, 9),
        *(AlignedSum(128, 9, "down", late_c=LateC(), groups=groups) for groups in (2, 8)),
        AlignedSum(128, 9, late_c=LateC(), groups=4, interleaved=True),
    ],
)
def test_a_long_unscaled_step_takes_a_group_of_p_as_if_padded_with_zeros(rule):
    target, problem = lp.Target("long", (Unit(("e4m3fn",), rule),), Exp2("rdna")), lp.random_attention()
    recipe, format = lp.get_recipe("ck-gfx1250").replace(target=target).resolved(problem), problem.formats[0]
    a, b = problem.q[0, 0, :20, :32], problem.v[0, 0, :32, :20]
    scaled = multiply(choose_units(problem, recipe, format).pv, Operand(a, format), Operand(b, format))
    np.testing.assert_array_equal(scaled, lp.matmul(a, b, target=target))
