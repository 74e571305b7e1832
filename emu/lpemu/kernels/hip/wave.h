// Threads, waves and scalar arithmetic, spelled the same for HIP, CUDA and the host build.
//
// The build defines one of ARCH_GFX1250, ARCH_GFX950, ARCH_GFX942 and ARCH_SM90. With HOST_BUILD the AMD
// builtins are functions that run on the CPU. No HIP or CUDA header is needed.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// KERNEL(name, threads, parameters...) { body } defines an entry that is launched with `threads` threads.
#if HOST_BUILD
#include "../host/builtins.h"
#else
#define KERNEL(name, threads, ...) extern "C" __global__ void __launch_bounds__(threads) name(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#if !ARCH_SM90 && !defined(__global__)
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#endif
#define DEVICE __device__ inline __attribute__((always_inline))
#endif

#if ARCH_GFX950 || ARCH_GFX942
constexpr int WAVE = 64;
#else
constexpr int WAVE = 32;
#endif

#if ARCH_SM90

DEVICE int thread_id() { return threadIdx.x; }
DEVICE int group_x() { return blockIdx.x; }
DEVICE int group_y() { return blockIdx.y; }
DEVICE int group_z() { return blockIdx.z; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void wave_barrier() { __syncwarp(); }
DEVICE u32 read_lane(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
DEVICE float float_from(u32 bits) { return __uint_as_float(bits); }
DEVICE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }

DEVICE float hardware_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

#else

#if !HOST_BUILD
template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
using Half = _Float16;
using BFloat = __bf16;

// Keeps a value in a vector register. Left alone, clang passes a constant or wave-uniform scale as an inline
// constant or in a scalar register, and the matrix instructions read those differently.
template <class T>
DEVICE T in_vector_register(T value) {
  asm("" : "+v"(value));
  return value;
}
#endif

DEVICE int thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int group_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int group_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE int group_z() { return __builtin_amdgcn_workgroup_id_z(); }

// Waits for the whole workgroup, and makes its writes to shared memory visible.
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The same among the lanes of one wave.
DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// The value that another lane passes. Every lane of the wave must make the call.
DEVICE u32 read_lane(u32 value, int lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }

DEVICE u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float float_from(u32 bits) { return __builtin_bit_cast(float, bits); }

// Builds turn contraction off, so a product and a sum round once only where the source says so.
DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// Ignores a NaN unless both are NaN.
DEVICE float maximum(float a, float b) { return __builtin_fmaxf(a, b); }

// The bare instruction: approximate, and zero where the result would be subnormal.
DEVICE float hardware_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

#endif

DEVICE int lane_id() { return u32(thread_id()) % WAVE; }
DEVICE int wave_id() { return u32(thread_id()) / WAVE; }
DEVICE float read_lane(float value, int lane) { return float_from(read_lane(bits_of(value), lane)); }
DEVICE float infinity() { return float_from(0x7F800000); }
DEVICE float magnitude(float x) { return float_from(bits_of(x) & 0x7FFFFFFF); }
DEVICE int smaller(int a, int b) { return a < b ? a : b; }
DEVICE int larger(int a, int b) { return a > b ? a : b; }

// Correctly rounded. The compiler expands it into a sequence that has fused multiply-adds of its own.
template <class T>
DEVICE T divide(T a, T b) {
  return a / b;
}
