// Rotary position embedding in float32. One thread turns one pair of features, or copies two that pass through.
#include "formats.h"

constexpr int THREADS = 128;

struct Shape {
  int tokens, heads, head_dim, rotated;
  int interleaved;
  // Each is an OutputFormat.
  int x_format, table_format, out_format;
};

DEVICE float load_input(const void* array, i64 index, int format) {
  if (format == OUT_FP32) return static_cast<const float*>(array)[index];
  if (format == OUT_BF16) return widen<BF16>(static_cast<const u16*>(array)[index]);
  if (format == OUT_FP16) return widen<FP16>(static_cast<const u16*>(array)[index]);
  return widen<E4M3>(static_cast<const u8*>(array)[index]);
}

// x and out are [tokens, heads, head_dim]. The tables are [tokens, rotated], with the sine not yet signed.
KERNEL(rope, THREADS, const void* x, const void* cosines, const void* sines, void* out, Shape shape) {
  u32 item = u32(group_x()) * THREADS + thread_id(), per_head = (shape.head_dim + 1) / 2;
  int pair = item % per_head, head = item / per_head % shape.heads, token = item / per_head / shape.heads;
  if (token >= shape.tokens) return;
  i64 start = (i64(token) * shape.heads + head) * shape.head_dim;
  if (2 * pair >= shape.rotated) {
    for (int j = 2 * pair; j < smaller(2 * pair + 2, shape.head_dim); ++j)
      store_output(out, start + j, load_input(x, start + j, shape.x_format), shape.out_format);
    return;
  }
  bool neighbours = shape.interleaved;
  int first = neighbours ? 2 * pair : pair, second = first + (neighbours ? 1 : shape.rotated / 2);
  float x1 = load_input(x, start + first, shape.x_format), x2 = load_input(x, start + second, shape.x_format);
  i64 row = i64(token) * shape.rotated;
  int format = shape.table_format;
  float cos1 = load_input(cosines, row + first, format), sin1 = load_input(sines, row + first, format);
  float cos2 = load_input(cosines, row + second, format), sin2 = load_input(sines, row + second, format);
  store_output(out, start + first, fused(x1, cos1, x2 * -sin1), shape.out_format);
  store_output(out, start + second, fused(x1, sin2, x2 * cos2), shape.out_format);
}
