"""The half of the bugs that `explain` may be tuned on."""

from benchmarks.bugs import cases
from benchmarks.bugs.record import Bug

BUGS = [
    # Attention
    Bug(
        name="accumulator-not-rescaled",
        story="When the running maximum grows, the row sum is rescaled but the output accumulator is not.",
        case=cases.attention(queries=80, keys=320, dim=128, format="fp16"),
        edits=[("        self.acc *= rescale\n", "")],
        cause=(
            "the online softmax does not rescale its accumulator: tiles of 64 keys before a row's maximum"
            " weigh too much in the numerator"
        ),
    ),
    Bug(
        name="kv-head-by-remainder",
        story="A query head finds its KV head by a remainder, not by a quotient.",
        case=cases.attention(queries=72, keys=72, batch=2, heads=8, kv_heads=2, causal=True, fill="uniform"),
        edits=[("kv_head = head // (heads // kv_heads)", "kv_head = head % kv_heads")],
        cause=(
            "query head h reads KV head h % 2, not h // 4: heads 1 and 3 read KV head 1, and heads 4 and "
            "6 read KV head 0"
        ),
    ),
    Bug(
        name="scale-from-padded-dim",
        story="The softmax scale is computed from the head dim after padding to a power of two.",
        case=cases.attention(queries=150, keys=150, heads=3, dim=96, format="fp16", causal=True),
        edits=[
            ("scale = F32(1 / math.sqrt(dim))", "scale = F32(1 / math.sqrt(1 << (dim - 1).bit_length()))")
        ],
        cause="the softmax scale is 1/sqrt(128), not 1/sqrt(96): 0.866 times the right one",
    ),
    Bug(
        name="softcap-before-scale",
        story="The soft cap is applied to the raw products, before the softmax scale.",
        case=cases.attention(queries=128, keys=192, q_gain=2.0, causal=True, softcap=30.0),
        edits=[
            (
                "F32(softcap) * np.tanh(scores / F32(softcap))",
                "scale * F32(softcap) * np.tanh(scores / scale / F32(softcap))",
            )
        ],
        cause=(
            "the soft cap acts before the scale, so that scores are capped at 3.75 (30 times the scale), "
            "not at 30"
        ),
    ),
    Bug(
        name="causal-from-top-left",
        story=(
            "The causal mask aligns the first query with the first key, although there are more keys than"
            " queries."
        ),
        case=cases.attention(queries=100, keys=164, batch=2, heads=2, causal=True, fill="heavy-tailed"),
        edits=[("diagonal = kv_len - q_len", "diagonal = 0")],
        cause="the causal mask is aligned top-left, not bottom-right: row i misses keys i + 1 to i + 64",
    ),
    Bug(
        name="alibi-slope-by-kv-head",
        story="ALiBi's slope is looked up by the KV head, not by the query head.",
        case=cases.attention(
            queries=128, keys=128, heads=8, kv_heads=4, format="fp16", causal=True, alibi=True
        ),
        edits=[("slopes[head]", "slopes[kv_head]")],
        cause="head h uses the ALiBi slope of head h // 2, so that only head 0 is right",
    ),
    Bug(
        name="last-v-tile-stale",
        story=(
            "The pipeline's last step does not wait for its load of V, and reads the buffer's contents "
            "from two tiles before."
        ),
        case=cases.attention(queries=64, keys=576, heads=2, dim=128),
        edits=[
            (
                "load_rows(v[entry, kv_head], tile * tile_n, tile_n)",
                "load_rows(v[entry, kv_head], (tile - 2 * (tile == split_stop - 1)) * tile_n, tile_n)",
            )
        ],
        cause="keys 512 to 575 have the right weights, but take the values of keys 384 to 447",
    ),
    # Paged attention
    Bug(
        name="offset-in-page-lost",
        story=(
            "The slot within a page is taken from the lane alone, which is right only if pages are no "
            "larger than a tile."
        ),
        case=cases.paged(contexts=[192, 70, 301], page_size=64, dim=128),
        edits=[("slots = logical % page_size", "slots = np.arange(tile_size) % page_size")],
        cause=(
            "slots 32 to 63 of every page are read from slots 0 to 31 of that page, for K and V: the "
            "first half counts twice and the second is missing"
        ),
    ),
    Bug(
        name="table-stride-from-own-length",
        story=(
            "The block table's row stride is taken from the sequence's own count of pages, not from the "
            "table's width."
        ),
        case=cases.paged(contexts=[160, 160, 128], queries=[4, 4, 4], format="fp16"),
        edits=[
            (
                "table[sequence * table_stride + table_column]",
                "table[sequence * ceil_div(context, page_size) + table_column]",
            )
        ],
        cause=(
            "sequence 2 reads the block table 4 entries early: it sees sequence 1's last 4 pages and then"
            " its own first 4, and misses its own keys 64 to 127"
        ),
    ),
    Bug(
        name="last-partition-dropped",
        story="The count of partitions is rounded down, so the last, partial one is never launched.",
        case=cases.paged(contexts=[1100, 512, 200, 790], heads=4, kv_heads=1, dim=128),
        edits=[
            (
                "partitions = ceil_div(context - walk_start, partition)",
                "partitions = max(1, (context - walk_start) // partition)",
            )
        ],
        cause=(
            "the keys after the last whole 256 are left out: 1024 to 1099 in sequence 0, and 768 to 789 "
            "in sequence 3"
        ),
    ),
    Bug(
        name="token-scale-of-first-slot",
        story="K's scales are per token, but the kernel loads one per page, from the first slot.",
        case=cases.paged(contexts=[120, 75], queries=[24, 9], heads=4, scales="token"),
        edits=[("k_scales[pages, slots, cache_head]", "k_scales[pages, 0, cache_head]")],
        cause="every key uses the K descale of the first token of its page of 16",
    ),
    # GEMM
    Bug(
        name="split-k-remainder-dropped",
        story="The tiles of K per split are rounded down, and no split takes the remainder.",
        case=cases.gemm(m=48, n=192, k=896, format="fp16", out_format="fp16", splits=4),
        edits=[("steps_per_split = ceil_div(tiles_k, splits)", "steps_per_split = tiles_k // splits")],
        cause="k from 768 to 895 is left out of every output",
    ),
    Bug(
        name="bias-in-every-split",
        story="Every split of K adds the bias.",
        case=cases.gemm(m=32, n=320, k=512, fill="uniform", bias=True, splits=4),
        edits=[("if bias is not None and split == 0:", "if bias is not None:")],
        cause="the bias is added 4 times, once per split",
    ),
    Bug(
        name="row-descale-without-tile-offset",
        story="The epilogue loads A's row descales without the tile's offset.",
        case=cases.gemm(m=160, n=144, k=384, format="e4m3fn", scales="row"),
        edits=[("a_descale[a_lines][:, None]", "a_descale[np.arange(block_m)][:, None]")],
        cause="row i from 64 on uses the descale of A's row i % 64",
    ),
    Bug(
        name="mx-scale-byte-not-selected",
        story=(
            "Four of A's MX scales are loaded in one register, and every instruction selects its first byte."
        ),
        case=cases.mx_gemm(m=80, n=96, k=512, b_format="e2m1", tile=(64, 64, 128)),
        edits=[("a_scales[a_lines, scale_column]", "a_scales[a_lines, scale_column & ~3]")],
        cause=(
            "block j of A uses the scale of block 4 * (j // 4): blocks 1 to 3 use block 0's, 5 to 7 use "
            "block 4's, and so on"
        ),
    ),
    Bug(
        name="k-tail-reads-next-row",
        story="The last tile of K is loaded without a mask, and runs on into each operand's next row.",
        case=cases.gemm(m=100, n=120, k=296, format="fp16", out_format="fp16"),
        edits=[("return np.where(depths < depth, tile, F32(0))", "return tile")],
        cause=(
            "the sum runs 24 past the end of K (296 to 319): output (i, j) also holds the first 24 "
            "products of A's row i + 1 and B's column j + 1"
        ),
    ),
    Bug(
        name="empty-expert-shifts-weights",
        story=(
            "The weights are indexed by the position in the list of experts that have rows, not by the "
            "expert's number."
        ),
        case=cases.grouped_gemm(group_sizes=[40, 75, 0, 22, 63], n=128, k=256),
        edits=[
            ("for expert in busy_experts:", "for position, expert in enumerate(busy_experts):"),
            ("experts[expert]", "experts[position]"),
        ],
        cause=(
            "the groups after the empty one use the previous group's matrix: rows 115 to 136 use matrix "
            "2, not 3, and rows 137 to 199 use matrix 3, not 4"
        ),
    ),
    # Quantizers
    Bug(
        name="peak-without-abs",
        story="The group's peak is its largest value, not its largest magnitude.",
        case=cases.quantizer(rows=48, columns=512, scales="group"),
        edits=[("peaks = np.abs(groups).reshape(", "peaks = groups.reshape(")],
        cause=(
            "the scale comes from the signed maximum: it is too small in groups whose largest magnitude "
            "is negative, and those elements clamp"
        ),
    ),
    Bug(
        name="mx-element-exponent-rounded-up",
        story="The element format's largest exponent is found by rounding the logarithm up.",
        case=cases.quantizer(rows=96, columns=256, scales="mx", fill="uneven-rows"),
        edits=[("math.floor(math.log2(largest_value(dtype)))", "math.ceil(math.log2(largest_value(dtype)))")],
        cause=(
            "every scale is half the right one (its exponent is 1 too low: 9 is subtracted, not 8), so "
            "each block's large elements clamp"
        ),
    ),
    Bug(
        name="cast-without-clamp",
        story=(
            "The scaled elements are cast without a clamp, though the OCP rule leaves some above the "
            "largest value."
        ),
        case=cases.quantizer(rows=40, columns=320, scales="mx", input_format="fp32"),
        edits=[("np.clip(scaled_groups, -limit, limit).astype(dtype)", "scaled_groups.astype(dtype)")],
        cause="the cast does not saturate: elements above 464 after scaling become NaN, not 448",
    ),
]
