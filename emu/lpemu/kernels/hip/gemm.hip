// out = A B on the matrix instructions, for 16-bit, 8-bit and block-scaled operands.
//
// A is [batch, M, K] and B is [batch, N, K]: both have their elements packed along k, and each row starts on a
// byte. A workgroup of four waves computes 32 x 32 outputs, and walks k upward in one chain per output.
// Under float32 descales per 128 k, each 128 are a chain of their own.
#include "matrix.h"

constexpr int WAVES = 4, THREADS = WAVES * WAVE, GROUP_SIDE = 2 * TILE, DEPTH = SCALED_STEP;

struct GemmShape {
  int m, n, k, out_format;
  // Float32 descales are [batch, M or N, descale_blocks]: none, one for each row, or one for each DEPTH of k.
  int descale_blocks;
};

// One operand's rows, DEPTH elements at a time, with the scales of their blocks.
struct Panel {
  alignas(16) u8 elements[GROUP_SIDE * DEPTH * 2];
  alignas(8) u8 scales[GROUP_SIDE * 8];
};

// Copies bytes `first` ... `first + width - 1` of GROUP_SIDE rows, and fills what lies outside the matrix.
DEVICE void stage(u8* panel, int width, const u8* matrix, int rows, int row_bytes, int first_row, int first, u8 fill) {
  for (int n = thread_id(); n < GROUP_SIDE * width; n += THREADS) {
    int row = first_row + n / width, byte = first + n % width;
    bool inside = row < rows && byte < row_bytes;
    panel[n] = inside ? matrix[(i64(group_z()) * rows + row) * row_bytes + byte] : fill;
  }
}

struct Unscaled {
  static constexpr int ID = -1;
};

template <class A, class B, class S>
DEVICE void gemm(Panel& a_panel, Panel& b_panel, const u8* a, const u8* b, const u8* a_scales, const u8* b_scales,
                 const float* a_descale, const float* b_descale, void* out, GemmShape shape) {
  constexpr int A_WIDTH = DEPTH * A::BITS / 8, B_WIDTH = DEPTH * B::BITS / 8;
  int m0 = group_x() * GROUP_SIDE, n0 = group_y() * GROUP_SIDE;
  int wave_m = wave_id() / 2 * TILE, wave_n = wave_id() % 2 * TILE;
  Rows a_rows = {a_panel.elements + wave_m * A_WIDTH, A_WIDTH}, b_rows = {b_panel.elements + wave_n * B_WIDTH, B_WIDTH};

  auto descale = [&](int s, int block) {
    int m = smaller(m0 + wave_m + Accumulator::row(s), shape.m - 1), n = smaller(n0 + wave_n + Accumulator::column(s), shape.n - 1);
    return a_descale[(i64(group_z()) * shape.m + m) * shape.descale_blocks + block] *
           b_descale[(i64(group_z()) * shape.n + n) * shape.descale_blocks + block];
  };

  Accumulator acc = {}, total = {};
  for (int k0 = 0; k0 < shape.k; k0 += DEPTH) {
    stage(a_panel.elements, A_WIDTH, a, shape.m, (shape.k * A::BITS + 7) / 8, m0, k0 * A::BITS / 8, 0);
    stage(b_panel.elements, B_WIDTH, b, shape.n, (shape.k * B::BITS + 7) / 8, n0, k0 * B::BITS / 8, 0);
    if constexpr (S::ID == Unscaled::ID) {
      barrier();
      for (int k = 0; k < smaller(DEPTH, shape.k - k0); k += STEP<A>) multiply_add<A, B>(acc, a_rows, b_rows, k);
    } else {
      constexpr int WIDTH = DEPTH / S::ELEMENTS;
      int blocks = (shape.k + S::ELEMENTS - 1) / S::ELEMENTS;
      // Blocks past the end hold zeros, and any scale will do for them that is not a NaN in any format.
      constexpr u8 FINITE_SCALE = 0x70;
      stage(a_panel.scales, WIDTH, a_scales, shape.m, blocks, m0, k0 / S::ELEMENTS, FINITE_SCALE);
      stage(b_panel.scales, WIDTH, b_scales, shape.n, blocks, n0, k0 / S::ELEMENTS, FINITE_SCALE);
      barrier();
      multiply_add_scaled<A, B, S>(acc, a_rows, b_rows, {a_panel.scales + wave_m * WIDTH, WIDTH},
                                   {b_panel.scales + wave_n * WIDTH, WIDTH});
    }
    barrier();
    if (shape.descale_blocks > 1) {
      UNROLL for (int s = 0; s < Accumulator::SLOTS; ++s) total.slot[s] = fused(acc.slot[s], descale(s, k0 / DEPTH), total.slot[s]);
      acc = {};
    }
  }

  UNROLL for (int s = 0; s < Accumulator::SLOTS; ++s) {
    int m = m0 + wave_m + Accumulator::row(s), n = n0 + wave_n + Accumulator::column(s);
    float value = shape.descale_blocks > 1 ? total.slot[s] : shape.descale_blocks ? acc.slot[s] * descale(s, 0) : acc.slot[s];
    if (m < shape.m && n < shape.n) store_output(out, (i64(group_z()) * shape.m + m) * shape.n + n, value, shape.out_format);
  }
}

#define GEMM(A, B, S)                                                                                        \
  KERNEL(gemm_##A##_##B##_##S, THREADS, const u8* a, const u8* b, const u8* a_scales, const u8* b_scales,    \
         const float* a_descale, const float* b_descale, void* out, GemmShape shape) {                       \
    __shared__ Panel a_panel, b_panel;                                                                       \
    gemm<A, B, S>(a_panel, b_panel, a, b, a_scales, b_scales, a_descale, b_descale, out, shape);             \
  }
#define FP8_GEMMS(S) GEMM(E4M3, E4M3, S) GEMM(E4M3, E5M2, S) GEMM(E5M2, E4M3, S) GEMM(E5M2, E5M2, S)

GEMM(FP16, FP16, Unscaled)
GEMM(BF16, BF16, Unscaled)
FP8_GEMMS(Unscaled)

#if ARCH_GFX1250 || ARCH_GFX950
#define MX_GEMMS(A) \
  GEMM(A, E4M3, E8M0x32) GEMM(A, E5M2, E8M0x32) GEMM(A, E2M3, E8M0x32) GEMM(A, E3M2, E8M0x32) GEMM(A, E2M1, E8M0x32)
MX_GEMMS(E4M3)
MX_GEMMS(E5M2)
MX_GEMMS(E2M3)
MX_GEMMS(E3M2)
MX_GEMMS(E2M1)
#else
FP8_GEMMS(E8M0x32)
#endif

#if ARCH_GFX1250
GEMM(E2M1, E2M1, E8M0x16)
GEMM(E2M1, E2M1, UE4M3x16)
GEMM(E2M1, E2M1, UE4M3x32)
GEMM(E2M1, E2M1, UE5M3x16)
GEMM(E2M1, E2M1, UE5M3x32)
#endif
