// A library with the C interface of Composable Kernel's GEMM dispatcher, which multiplies bf16 on the CPU.
// The environment gives its kernel's name (STAND_IN_NAME) and a fault (STAND_IN_FAULT).
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static bool initialized;
static bool has_fault(const char* name) { return !strcmp(getenv("STAND_IN_FAULT"), name); }

static float widen(uint16_t code) { return __builtin_bit_cast(float, uint32_t(code) << 16); }

extern "C" {
int dispatcher_initialize() { return initialized = true, 0; }
const char* dispatcher_get_kernel_name() { return getenv("STAND_IN_NAME"); }
int dispatcher_is_supported(int64_t, int64_t, int64_t k) { return k % 8 == 0; }

int dispatcher_run_gemm(const uint16_t* a, const uint16_t* b, uint16_t* c, int64_t m, int64_t n, int64_t k, float*) {
  if (!initialized || has_fault("error")) return -1;
  if (!dispatcher_is_supported(m, n, k) || has_fault("declines")) return -2;
  if (has_fault("crash") && m > 1) abort();
  const char* layout = dispatcher_get_kernel_name() + strlen("gemm_bf16_");
  bool b_by_rows = (layout[1] == 'r') != has_fault("transposed");
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      float sum = 0;
      for (int64_t l = 0; l < k; ++l) sum += widen(a[layout[0] == 'r' ? i * k + l : l * m + i]) * widen(b[b_by_rows ? l * n + j : j * k + l]);
      uint32_t bits = __builtin_bit_cast(uint32_t, sum);
      c[layout[2] == 'r' ? i * n + j : j * m + i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
  }
  if (has_fault("overrun")) c[m * n] = 0;
  return 0;
}
}
