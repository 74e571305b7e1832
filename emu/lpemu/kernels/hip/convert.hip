// Conversions between float32 and the narrow formats, and MX block quantization.
#include "formats.h"

constexpr int THREADS = 128;

DEVICE i64 item() { return i64(group_x()) * THREADS + thread_id(); }

// Codes travel unpacked: one byte each, or two for the 16-bit formats.
template <class F, class Code>
DEVICE void encode(const float* x, Code* codes, i64 count) {
  if (item() < count) codes[item()] = narrow<F>(x[item()]);
}

template <class F, class Code>
DEVICE void decode(const Code* codes, float* x, i64 count) {
  if (item() < count) x[item()] = widen<F>(codes[item()]);
}

enum ScaleRule { FLOOR, RCEIL };

// The E8M0 code for a block whose largest magnitude has these bits.
template <class F>
DEVICE u32 block_scale(u32 largest, int rule) {
  if (largest >= bits_of(infinity())) return E8M0_NAN;
  // The OCP rule puts the largest magnitude in F's top binade, where it may exceed LARGEST and saturate.
  int code = int(largest >> 23) - int(bits_of(F::LARGEST) >> 23) + E8M0_ONE;
  // Rounding the scale up instead: nothing saturates.
  if (rule == RCEIL) code += (largest & 0x7FFFFF) > (bits_of(F::LARGEST) & 0x7FFFFF);
  return larger(code, 0);
}

// One thread takes one block of a row of x[rows, length]. Its codes come out packed, ready for the GEMM,
// and a ragged last block is filled with zeros.
template <class F>
DEVICE void quantize(const float* x, PackedBlock<F>* blocks, u8* scales, int rows, int length, int rule) {
  int per_row = (length + BLOCK - 1) / BLOCK, row = u32(item()) / per_row, first = u32(item()) % per_row * BLOCK;
  if (row >= rows) return;
  float values[BLOCK];
  u32 largest = 0;
  UNROLL for (int n = 0; n < BLOCK; ++n) {
    values[n] = first + n < length ? x[i64(row) * length + first + n] : 0.0f;
    // As integers, magnitudes keep their order and a NaN is the largest.
    largest = larger(largest, bits_of(magnitude(values[n])));
  }
  u32 scale = block_scale<F>(largest, rule);
  scales[item()] = scale;
  blocks[item()] = scale == E8M0_NAN ? PackedBlock<F>{} : narrow_block<F>(values, e8m0_value(scale));
}

#define CONVERSIONS(F, Code)                                                                         \
  KERNEL(encode_##F, THREADS, const float* x, Code* codes, i64 count) { encode<F>(x, codes, count); } \
  KERNEL(decode_##F, THREADS, const Code* codes, float* x, i64 count) { decode<F>(codes, x, count); }
#define MX_ELEMENT(F)                                                                                          \
  CONVERSIONS(F, u8)                                                                                           \
  KERNEL(quantize_##F, THREADS, const float* x, PackedBlock<F>* blocks, u8* scales, int rows, int length, int rule) { \
    quantize<F>(x, blocks, scales, rows, length, rule);                                                        \
  }

CONVERSIONS(FP16, u16)
CONVERSIONS(BF16, u16)
MX_ELEMENT(E4M3)
MX_ELEMENT(E5M2)
MX_ELEMENT(E2M3)
MX_ELEMENT(E3M2)
MX_ELEMENT(E2M1)
