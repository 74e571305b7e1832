"""Every number that decides a verdict. docs/verdict.md has this table, with what each one means.

A derived one stands as its formula. `python -m benchmarks.calibration` measures the calibrated ones.
tests/judge/test_constants.py fails if any of them moves fourfold, either way.
"""

import math

# Chosen: what the verdict promises.

# The chance that one test fails a careful kernel, however many elements, rows or heads it covers.
FALSE_ALARM = 1e-6
# Shortcuts pass unasked up to this many times a careful kernel's error, in the whole output and in one head.
MOST_RATIO = 4.0
MOST_HEAD_RATIO = 16.0
# The same, in any one head, for shortcuts that the output follows only in the size of their error.
MOST_UNCONFIRMED = 3.0
# A head that could be this far off, and still pass, is blind.
BLIND_GAIN = 0.1
# Unasked, what a shortcut's replay leaves open may be this many times a careful kernel's error.
MOST_DOUBT = 1.0

# Derived.

# The RMS relative error of rounding to nearest, in steps at 1, for values spread evenly over log(x): 0.21.
ROUNDING_RMS = math.sqrt(1 / 12 * 3 / 8 / math.log(2))
# Values just above a power of two err by 1/√12 of a step, which is this many times as much: 1.36.
WORST_BINADE = math.sqrt(1 / 12) / ROUNDING_RMS
# Rounding moves the mean of a smooth density by step²/12 for each unit of its logarithmic slope.
ROUNDING_BIAS = 1 / 12
# Two roundings of values that lie d apart differ by a step with chance d/step. For a normal d, the variance of
# their difference is that of one rounding, times this, times the RMS of d over that of one rounding: 2.76.
FLIP_RATE = math.sqrt(12 * 2 / math.pi)
# A shortcut's noise is fitted in steps of 2, so it may be this much more than the fit.
DOUBT_MARGIN = math.sqrt(2)

# Calibrated.

# What a 16-bit matrix unit cuts from each product, relative to the running sum: the worst measured unit's.
CUT_PER_PRODUCT = 2.0**-24
# The RMS error of a float32 logit, relative to the sizes of the numbers that make it.
LOGIT_ERROR = 2.0**-24
# The relative error of a fast polynomial exp, which kernels use where P is narrowed afterwards.
FAST_EXP_ERROR = 2.0**-13
# The float32 steps by which a GPU's logarithm may move a row's summary whose output has the emulation's bits.
SUMMARY_STEPS = 16
# How far the size of a shortcut's systematic error may lie from that of its replay.
STRENGTH_DOUBT = 1 / 3
