"""The attention routine's loads: rows into lanes, and tiles of K and V with their scales."""

from lpemu.formats.lanes import decode_run
from lpemu.kinds.attention.emulate.job import AttentionJob, Chunk, Tensor, Tile
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import Block, Pointer, f32, gather, load, pointer_to


@compiled
def per_lane(table: Pointer, indices: Pointer, panel: int) -> Block:
    return gather(table, 0, load(indices, panel * LANES))


@compiled
def _head_start(tensor: Tensor, head_row: int) -> int:
    """Where head `head_row` of [batch·heads] starts."""
    batch, head = divmod(head_row, tensor.heads)
    return batch * tensor.heads * tensor.length * tensor.dim + head * tensor.head_stride


@compiled
def _decode_row(
    tensor: Tensor, head_start: int, position: int, present: bool, values: Pointer, room: int
) -> None:
    """One row of dim values, or zeros."""
    place = head_start + position * tensor.length_stride
    decode_run(tensor.codes, place, tensor.dim if present else 0, tensor.codec, values, room)


@compiled
def load_queries(job: AttentionJob, chunk: Chunk, first_head: int, lane_count: int, panels: int) -> None:
    """Lanes take the chunk's queries for one head after another. Spare lanes repeat the first."""
    work, scoring, q = job.work, job.scoring, job.q
    blocks = job.qk_depth // max(job.qk_unit.scale_block, 1)
    for lane in range(panels * LANES):
        source = lane if lane < lane_count else 0
        head = first_head + source // chunk.query_count
        query = chunk.first_query + source % chunk.query_count * chunk.query_step
        row = (chunk.batch * q.heads + head) * q.length + query
        work.lane_rows[lane] = row
        work.lane_positions[lane] = chunk.batch * q.length + query
        work.lane_bias[lane] = (
            chunk.batch * scoring.bias_batch_stride
            + head * scoring.bias_head_stride
            + query * scoring.bias_query_stride
        )
        _decode_row(q, _head_start(q, chunk.batch * q.heads + head), query, True, work.keys, job.qk_depth)
        panel, within = lane // LANES, lane % LANES
        for index in range(job.qk_depth):
            work.queries[(panel * job.qk_depth + index) * LANES + within] = work.keys[index]
        for block in range(q.scale_columns):
            work.query_scales[(panel * blocks + block) * LANES + within] = q.scales[
                row * q.scale_columns + block
            ]


@compiled
def descale_index(job: AttentionJob, tile: Tile, key: int) -> int:
    """Keys past the end take the last key's descale."""
    inside = max(min(tile.start + tile.descale_offset + key, tile.key_count - 1), 0)
    return tile.first_kv_block + inside // job.scoring.kv_block


@compiled
def load_keys(job: AttentionJob, tile: Tile) -> None:
    work, k, head_start = job.work, job.k, _head_start(job.k, tile.kv_row)
    for key in range(job.softmax.key_tile):
        source = tile.start + tile.k_offset + key
        present, position = 0 <= source < tile.key_count, tile.key_start + source
        _decode_row(
            k, head_start, position, present, pointer_to(work.keys, key * job.qk_depth, f32), job.qk_depth
        )
        for block in range(k.scale_columns):
            place = (tile.kv_row * k.length + position) * k.scale_columns + block
            work.key_scales[key * k.scale_columns + block] = k.scales[place] if present else 1
        if job.scoring.scales_scores:
            place = tile.kv_row * job.scoring.kv_blocks + descale_index(job, tile, key)
            work.key_descales[key] = job.scoring.k_descale[place]


@compiled
def load_values(job: AttentionJob, tile: Tile) -> None:
    work, v, head_start = job.work, job.v, _head_start(job.v, tile.kv_row)
    for key in range(job.pv_depth):
        present = key < job.softmax.key_tile and tile.start + key < tile.key_count
        row = pointer_to(work.values, key * job.v_rows, f32)
        _decode_row(v, head_start, tile.key_start + tile.start + key, present, row, job.v_rows)
    if job.values.scale_block:
        for group in range(job.pv_depth // job.values.scale_block):
            key = group * job.values.scale_block
            block = descale_index(job, tile, key)
            if not job.values.blocks_restart:
                block = (tile.key_start + min(tile.start + key, tile.key_count - 1)) // job.values.scale_block
            place = (tile.kv_row * v.scale_rows + block) * v.scale_columns
            for column in range(v.scale_columns):
                work.value_scales[group * job.v_rows + column] = v.scales[place + column]
