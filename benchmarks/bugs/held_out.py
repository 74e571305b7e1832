"""The half of the bugs that measures `explain`. Do not read it, or tune on it, while changing `explain`."""

from benchmarks.bugs import cases
from benchmarks.bugs.record import Bug

BUGS = [
    # Attention
    Bug(
        name="key-tail-unmasked",
        story="The last tile of keys is loaded with zeros past the end, but their scores are never masked.",
        case=cases.attention(queries=96, keys=200, heads=4, format="fp16"),
        edits=[("visible = keys < kv_len", "visible = np.ones(tile_n, bool)")],
        cause=(
            "56 more keys of zeros (200 to 255, the padding of the last tile) lie in every row's "
            "denominator, with score 0"
        ),
    ),
    Bug(
        name="tile-count-rounded-down",
        story="The count of key tiles is rounded down, so the partial tile on the diagonal is skipped.",
        case=cases.attention(queries=128, keys=424, batch=2, dim=128, causal=True),
        edits=[("ceil_div(key_stop, tile_n)", "key_stop // tile_n")],
        cause=(
            "the newest keys are left out: those from 320 on in rows 24 to 63, and those from 384 on in "
            "rows 88 to 127"
        ),
    ),
    Bug(
        name="window-one-short",
        story="The window's left edge is compared with > where it needs >=.",
        case=cases.attention(queries=256, keys=256, heads=4, kv_heads=2, causal=True, window=96),
        edits=[("keys >= positions - window", "keys > positions - window")],
        cause=(
            "the window is one key short (95 to the left, not 96): each row i from 96 on misses key i - 96"
        ),
    ),
    Bug(
        name="sink-in-every-split",
        story="Every split of the keys adds the sink to its own denominator.",
        case=cases.attention(queries=8, keys=768, heads=8, kv_heads=1, causal=True, sink=4.0, splits=3),
        edits=[("if sinks is not None and split == 0:", "if sinks is not None:")],
        cause="the sink is counted 3 times, once per split, as if its logit were higher by ln 3",
    ),
    Bug(
        name="merge-in-wrong-base",
        story="The merge takes the splits' base-2 LSEs for natural logarithms.",
        case=cases.attention(queries=16, keys=1024, heads=4, dim=128, q_gain=2.0, splits=4),
        edits=[("weights = np.exp2(lses", "weights = np.exp(lses")],
        cause=(
            "the 4 splits of 256 keys are merged with wrong weights: each split's sum is raised to the "
            "power log2(e)"
        ),
    ),
    Bug(
        name="k-descale-by-local-tile",
        story="K's block descale is indexed by the tile's number within its split.",
        case=cases.attention(queries=48, keys=512, heads=4, kv_heads=2, dim=128, format="e4m3fn", splits=2),
        edits=[("k_descale[entry, kv_head, tile]", "k_descale[entry, kv_head, tile - split_start]")],
        cause="K's blocks 4 to 7 (keys 256 to 511) use the descales of blocks 0 to 3",
    ),
    Bug(
        name="masked-tile-makes-nan",
        story="The running maximum is subtracted even while it is -Inf.",
        case=cases.attention(queries=320, keys=320, causal=True, window=100, tile_m=128, tile_n=32),
        edits=[("shift = np.where(new_peak == -np.inf, F32(0), new_peak)", "shift = new_peak")],
        cause=(
            "NaN comes from -Inf minus -Inf in the softmax of rows whose window hides the whole first "
            "tile of keys that they walk: rows 132 to 255 and 260 to 319"
        ),
    ),
    # Paged attention
    Bug(
        name="last-page-read-whole",
        story=(
            "The keys are bounded by the count of pages, not by the context's length, so the last page's "
            "stale slots are attended."
        ),
        case=cases.paged(contexts=[37, 128, 250, 91], format="fp16", tile_size=16),
        edits=[
            (
                "context = context_lengths[sequence]",
                "context = ceil_div(context_lengths[sequence], page_size) * page_size",
            )
        ],
        cause=(
            "the unused slots of each last page are attended: 11 more keys in sequence 0, 6 in sequence 2"
            " and 5 in sequence 3"
        ),
    ),
    Bug(
        name="unused-v-slots-unmasked",
        story=(
            "V is loaded without a mask, and a weight of zero does not cancel the NaN in slots that were "
            "never written."
        ),
        case=cases.paged(contexts=[64, 45, 160, 203], heads=4, kv_heads=4, unused=float("nan")),
        edits=[("                cached_v = np.where(in_context[:, None], cached_v, F32(0))\n", "")],
        cause=(
            "NaN in the V cache's unused slots, past the context in the last page of sequences 1 and 3, "
            "is multiplied by a weight of zero"
        ),
    ),
    Bug(
        name="k-scale-applied-to-v",
        story="The fp8 cache's values are dequantized with K's scale.",
        case=cases.paged(contexts=[90, 333], heads=8, kv_heads=4, scales="head"),
        edits=[("cached_v *= v_scales[", "cached_v *= k_scales[")],
        cause=(
            "V uses K's descale in place of its own, so each KV head's output is off by k_descale / v_descale"
        ),
    ),
    Bug(
        name="window-start-rounded-up",
        story=(
            "The first tile of a sliding window is found by rounding up, which skips the tile that the "
            "window's edge cuts."
        ),
        case=cases.paged(contexts=[300, 100, 533], window=127, page_size=32, fill="uniform"),
        edits=[
            (
                "walk_start = oldest // tile_size * tile_size",
                "walk_start = ceil_div(oldest, tile_size) * tile_size",
            )
        ],
        cause=(
            "the window's oldest keys, up to the next multiple of 32, are left out: 172 to 191 in "
            "sequence 0, and 405 to 415 in sequence 2"
        ),
    ),
    # GEMM
    Bug(
        name="scales-restart-in-each-split",
        story="Block scales are indexed from the start of the split, not from the start of K.",
        case=cases.gemm(m=96, n=256, k=768, format="e4m3fn", scales="block", splits=2),
        edits=[
            ("scale_column = k_start // scale_depth", "scale_column = (k_start - k_begin) // scale_depth")
        ],
        cause="blocks 3 to 5 of K (k from 384 on) use the scales of blocks 0 to 2, in both A and B",
    ),
    Bug(
        name="accumulator-kept-between-tiles",
        story="A persistent worker does not clear its accumulator before its next tile.",
        case=cases.gemm(m=192, n=256, k=160),
        edits=[("            accumulator.fill(0)\n", "")],
        cause=(
            "four 64 × 64 tiles (rows 128 to 191 of columns 128 to 191, and all rows of columns 192 to "
            "255) also hold the result of an earlier tile (the three of columns 0 to 63, and rows 0 to 63"
            " of columns 64 to 127)"
        ),
    ),
    Bug(
        name="short-band-not-clipped",
        story=(
            "The grouped order of tiles takes the last band to be as tall as the others, so some tiles "
            "are never computed."
        ),
        case=cases.gemm(m=384, n=256, k=128, format="fp16", out_format="fp32"),
        edits=[("band_height = min(band, tiles_m - band_start)", "band_height = band")],
        cause="rows 256 to 383 of columns 128 to 255 are never written, and stay zero",
    ),
    Bug(
        name="b-scale-strides-swapped",
        story=(
            "B's matrix of block scales is read with its two strides taken for those of a column-major "
            "matrix."
        ),
        case=cases.gemm(m=64, n=384, k=512, format="e4m3fn", scales="block", out_format="fp16"),
        edits=[
            (
                "b_scales[b_lines // b_scale_lines, scale_column]",
                "b_scales.ravel()[scale_column * len(b_scales) + b_lines // b_scale_lines]",
            )
        ],
        cause=(
            "B's 3 × 4 block scales are read in the transposed layout: block (n, k) takes flat entry 3k +"
            " n, not 4n + k"
        ),
    ),
    Bug(
        name="fp4-high-nibble-first",
        story="The fp4 weights are unpacked with the high nibble first.",
        case=cases.mx_gemm(m=40, n=160, k=256, b_format="e2m1", out_format="fp32"),
        edits=[("[packed & 0xF, packed >> 4]", "[packed >> 4, packed & 0xF]")],
        cause="the two fp4 elements of each byte of B are swapped: k = 2j with k = 2j + 1",
    ),
    Bug(
        name="alpha-scales-c-too",
        story="The epilogue adds beta · c before it multiplies by alpha.",
        case=cases.gemm(m=128, n=112, k=192, fill="uniform", alpha=0.75, beta=2.0),
        edits=[("result += F32(beta) * c[", "result += F32(alpha) * F32(beta) * c[")],
        cause="c is multiplied by alpha * beta = 1.5, not by beta = 2",
    ),
    # Quantizers
    Bug(
        name="butterfly-one-step-short",
        story="The reduction across lanes starts one step late, as for a wave of half the width.",
        case=cases.quantizer(rows=64, columns=1024, scales="row", input_format="fp16", fill="heavy-tailed"),
        edits=[("distance = lanes // 2", "distance = lanes // 4")],
        cause=(
            "each row's scale comes from the peak of its first half only (columns 0 to 511), and larger "
            "elements of the second half clamp"
        ),
    ),
    Bug(
        name="codes-under-unrounded-scale",
        story="The elements are divided by the block's scale before it is rounded to e4m3.",
        case=cases.quantizer(rows=64, columns=384, scales="nvfp4"),
        edits=[("divisors = stored.astype(F32) * tensor_scale", "divisors = wanted * tensor_scale")],
        cause=(
            "the scales are right, but the codes are computed with the unrounded scale (peak / 6), not "
            "with the stored e4m3 one"
        ),
    ),
    Bug(
        name="scales-stored-by-column",
        story="The scales are stored column-major, where the caller expects them row-major.",
        case=cases.quantizer(rows=24, columns=768, scales="group", format="e5m2", fill="uneven-rows"),
        edits=[("x.shape[1]), scales[..., 0]", "x.shape[1]), scales[..., 0].T.reshape(len(x), -1)")],
        cause="the codes are right, but the 24 × 6 scales are written in the transposed layout",
    ),
]
