// What CK needs of ROCm's header, which the HIP headers in Triton's package lack.
#pragma once
#include <hip/hip_runtime.h>

struct __half_raw {
    unsigned short x;
};

struct __half {
    _Float16 value;
    __host__ __device__ __half() = default;
    __host__ __device__ __half(_Float16 given) : value(given) {}
    __host__ __device__ __half(__half_raw raw) : value(__builtin_bit_cast(_Float16, raw.x)) {}
    __host__ __device__ operator _Float16() const { return value; }
};

__host__ __device__ inline __half __float2half(float x) { return static_cast<_Float16>(x); }
__host__ __device__ inline float __half2float(__half x) { return x.value; }
