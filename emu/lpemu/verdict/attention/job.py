"""The arguments of the observer that derives attention's limits from each tile's weights."""

from typing import NamedTuple

from lpemu.formats.codec import Codec
from lpemu.native.arguments import F32s
from lpemu.targets.product import BoundUnit

# Rows of the table that the observer fills, each with one value per query row. With w a key's weight, a the
# most by which a sound kernel's weight differs from it, and G that key's pull on the row's gain:
(
    AMPLITUDE,  # Σ a
    AMPLITUDE_SQUARED,  # Σ a²
    GAIN_BOUND,  # Σ a·|G|
    GAIN_VARIANCE,  # Σ a²·G²
    SCORE_ERROR,  # Σ w·(the error of the key's logit)
    SCORE_GAIN,  # the gain if every logit is low by its error
    COHERENT_GAIN,  # Σ a·G, the gain if all errors agree in sign
    LIVE_KEYS,  # how many keys have w > 0
    SHRINK,  # the gain lost to an accumulator that truncates below its own leading bit
    UNSCALED_GAIN,  # the gain when P is rounded with no scale; and with two other scales
    FULL_RANGE_GAIN,
    ODD_SCALE_GAIN,
    FLOOR_BIAS,  # the mean over the columns of what flooring the products can lose
    FLOOR_GAIN,  # that loss, along the row
    FLOOR_BY_SIGN,  # its further gain where a column's values share a sign: tiny negative terms lose the most
    OWN_GAIN,  # with a recipe, the gain that the emulation's own rounding of P gave
    FREE_BOUND,  # and GAIN_BOUND for any rounding, measured from the unrounded P
    NOISE,  # the sum over the columns of Σ a²·v²
    ROW_SUMS,
) = range(19)


class Model(NamedTuple):
    """What is unknown. Relative errors of p are in natural units."""

    # Whether the kernel's own rounding of P is known, so that only codes near a tie can differ.
    knows_rounding: bool
    every_code_may_flip: bool
    p_codec: Codec
    p_least: float
    # An error of each logit that is the same for all, and the relative error of the sums in float32.
    fixed_error: float
    sum_error: float
    # How often a logit is rounded at the size of the row's maximum: a few times, and once more in each tile.
    roundings: float
    # The weight of all keys whose p underflows float32.
    flushed_weight: float
    # What the second product loses of each term: relative to its largest term, and to the accumulator.
    floor_step: float
    shrink_step: float
    # What a few terms of a tile may lose even if most are exact, relative to its largest term.
    stray_floor: float
    sigmas: float


class LimitJob(NamedTuple):
    model: Model
    unit: BoundUnit
    row_count: int
    dim: int
    qk_depth: int
    v_dim: int
    key_extent: int
    # Per row: the reference [rows, v_dim] and its norm; LSE and the largest logit in log2 units; and what
    # takes a score's size to the error of a logit.
    reference: F32s
    norms: F32s
    log2_lse: F32s
    log2_peak: F32s
    score_error: F32s
    channels: F32s
    # Per key, the factor from a code's value to V over `v_norms`, which is per KV head.
    v_factors: F32s
    v_norms: F32s
    scales_scores: bool
    # Scales per row of Q and K, and keys per scale of V, for MX.
    mx_blocks: int
    mx_block: int
    limits: F32s
    sums: F32s
    # One thread's memory; arrays over lanes are [panel, index, lane].
    directions: F32s
    lane_errors: F32s
    lane_sums: F32s
    key_sizes: F32s
    value_sizes: F32s
    column_sizes: F32s
    column_sums: F32s
    values: F32s
    squares: F32s
    pulls: F32s
    amplitudes_squared: F32s
    bounds: F32s
    variances: F32s
    floors: F32s
    shared: F32s
