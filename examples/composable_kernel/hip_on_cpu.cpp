// The few calls of the HIP runtime that the harness and CK's dispatcher make. Memory is the host's, and run_ck.py
// supplies the hooks through which it allocates and launches.
#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <cstring>

extern "C" {

struct {
    const char* arch;
    void* (*allocate)(std::size_t bytes);
    int (*launch)(const char* entry, const dim3* grid, const dim3* block, void* argument, std::size_t shared_bytes);
} hooks;

// A library holds one kernel.
static const char* entry;
static hipError_t last_error;
static dim3 pushed_grid, pushed_block;
static std::size_t pushed_bytes;

void** __hipRegisterFatBinary(void* wrapper) { return static_cast<void**>(wrapper); }
void __hipUnregisterFatBinary(void**) {}
void __hipRegisterFunction(void**, const void*, char*, const char* name, ...) { entry = name; }

hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, std::size_t bytes, hipStream_t) {
    pushed_grid = grid, pushed_block = block, pushed_bytes = bytes;
    return hipSuccess;
}
hipError_t __hipPopCallConfiguration(dim3* grid, dim3* block, std::size_t* bytes, hipStream_t*) {
    *grid = pushed_grid, *block = pushed_block, *bytes = pushed_bytes;
    return hipSuccess;
}
hipError_t hipLaunchKernel(const void*, dim3 grid, dim3 block, void** arguments, std::size_t bytes, hipStream_t) {
    return last_error = hooks.launch(entry, &grid, &block, arguments[0], bytes) ? hipErrorLaunchFailure : hipSuccess;
}

hipError_t hipMalloc(void** pointer, std::size_t bytes) { return *pointer = hooks.allocate(bytes), hipSuccess; }
hipError_t hipFree(void*) { return hipSuccess; }
hipError_t hipMemcpy(void* to, const void* from, std::size_t bytes, hipMemcpyKind) {
    return std::memcpy(to, from, bytes), hipSuccess;
}
hipError_t hipGetDevice(int* device) { return *device = 0, hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
    std::strcpy(properties->gcnArchName, hooks.arch);
    properties->multiProcessorCount = 256;
    return hipSuccess;
}
hipError_t hipPeekAtLastError() { return last_error; }
hipError_t hipGetLastError() { return last_error; }
const char* hipGetErrorString(hipError_t) { return "the launch failed"; }

// CK's timer is linked in, but the harness does not ask for it.
hipError_t hipEventCreate(hipEvent_t*) { return hipErrorNotSupported; }
hipError_t hipEventDestroy(hipEvent_t) { return hipErrorNotSupported; }
hipError_t hipEventRecord(hipEvent_t, hipStream_t) { return hipErrorNotSupported; }
hipError_t hipEventSynchronize(hipEvent_t) { return hipErrorNotSupported; }
hipError_t hipEventElapsedTime(float*, hipEvent_t, hipEvent_t) { return hipErrorNotSupported; }
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
}
