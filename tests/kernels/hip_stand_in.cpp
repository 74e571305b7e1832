// A stand-in for libamdhip64 that checks how it is called, and runs a launch on the host build of the same source.
//
// STAND_IN_HOST_BUILD names that build. STAND_IN_SIGNATURES names a file with a line for each entry of the code
// object: its name, its most threads, the number of its arguments, and for each the size and whether it is a pointer.
// Calls are appended to STAND_IN_LOG. STAND_IN_FAIL names a function that reports an error.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <vector>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_IMAGE = 200, NOT_FOUND = 500, LAUNCH_FAILURE = 719 };

struct Function {
  std::string name;
  unsigned most_threads;
  std::vector<int> sizes, is_pointer;
};

struct Launch {
  int grid[3], threads, argument_count;
  const int* argument_sizes;
  void** arguments;
};

static bool initialized, running;
static int module_handle;
// Device memory cannot be read or written, except during a copy or a launch.
static std::map<char*, size_t> allocations;

static void protect(int access) {
  for (auto [start, size] : allocations) mprotect(start, size, access);
}

static bool on_device(const void* pointer, size_t size) {
  for (auto [start, length] : allocations)
    if (pointer >= start && (const char*)pointer + size <= start + length) return true;
  return false;
}

static int enter(const char* name) {
  std::ofstream(getenv("STAND_IN_LOG"), std::ios::app) << name << '\n';
  const char* failing = getenv("STAND_IN_FAIL");
  if (failing && !strcmp(failing, name)) return strcmp(name, "hipInit") ? LAUNCH_FAILURE : NO_DEVICE;
  return initialized || !strcmp(name, "hipInit") ? SUCCESS : NOT_INITIALIZED;
}

#define REQUIRE(condition, error) \
  if (!(condition)) return fprintf(stderr, "%s: not %s\n", __func__, #condition), error
#define ENTER \
  if (int status = enter(__func__)) return status

static int copy(void* to, const void* from, size_t size) {
  protect(PROT_READ | PROT_WRITE);
  memcpy(to, from, size);
  protect(PROT_NONE);
  return SUCCESS;
}

extern "C" {

const char* hipGetErrorName(int error) {
  return error == NO_DEVICE ? "hipErrorNoDevice" : error == LAUNCH_FAILURE ? "hipErrorLaunchFailure" : "hipErrorOther";
}

int hipInit(unsigned flags) {
  ENTER;
  REQUIRE(flags == 0, INVALID_VALUE);
  initialized = true;
  return SUCCESS;
}

int hipDeviceGet(int* device, int ordinal) {
  ENTER;
  REQUIRE(ordinal == 0, INVALID_VALUE);
  *device = 0;
  return SUCCESS;
}

int hipDeviceGetName(char* name, int length, int device) {
  ENTER;
  REQUIRE(device == 0, INVALID_VALUE);
  snprintf(name, length, "Stand-in GPU");
  return SUCCESS;
}

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  ENTER;
  const int ASIC_REVISION = 10012;
  REQUIRE(attribute == ASIC_REVISION && device == 0, INVALID_VALUE);
  *value = atoi(getenv("STAND_IN_REVISION"));
  return SUCCESS;
}

int hipGetDevicePropertiesR0600(char* properties, int device) {
  ENTER;
  const int ARCH_NAME_OFFSET = 1160;
  REQUIRE(device == 0, INVALID_VALUE);
  strcpy(properties, "Stand-in GPU");
  sprintf(properties + ARCH_NAME_OFFSET, "%s:sramecc+:xnack-", getenv("STAND_IN_ARCH"));
  return SUCCESS;
}

int hipSetDevice(int device) {
  ENTER;
  REQUIRE(device == 0, INVALID_VALUE);
  return SUCCESS;
}

int hipModuleLoad(void** module, const char* path) {
  ENTER;
  unsigned char header[64] = {};
  std::ifstream(path, std::ios::binary).read((char*)header, sizeof header);
  const int EM_AMDGPU = 224, machine = header[18], gpu = header[48];
  REQUIRE(!memcmp(header, "\177ELF", 4) && machine == EM_AMDGPU && gpu == atoi(getenv("STAND_IN_GPU")), INVALID_IMAGE);
  *module = &module_handle;
  return SUCCESS;
}

int hipModuleGetFunction(Function** function, void* module, const char* name) {
  ENTER;
  REQUIRE(module == &module_handle, INVALID_VALUE);
  std::ifstream signatures(getenv("STAND_IN_SIGNATURES"));
  Function found;
  for (int count; signatures >> found.name >> found.most_threads >> count;) {
    found.sizes.resize(count);
    found.is_pointer.resize(count);
    for (int n = 0; n < count; ++n) signatures >> found.sizes[n] >> found.is_pointer[n];
    if (found.name == name) return *function = new Function(found), SUCCESS;
  }
  return NOT_FOUND;
}

int hipMalloc(void** pointer, size_t size) {
  ENTER;
  *pointer = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  allocations[(char*)*pointer] = size;
  return SUCCESS;
}

int hipFree(char* pointer) {
  ENTER;
  REQUIRE(allocations.count(pointer) && !running, INVALID_VALUE);
  munmap(pointer, allocations[pointer]);
  allocations.erase(pointer);
  return SUCCESS;
}

int hipMemcpyHtoD(void* device, void* host, size_t size) {
  ENTER;
  REQUIRE(on_device(device, size) && !on_device(host, 1), INVALID_VALUE);
  return copy(device, host, size);
}

int hipMemcpyDtoH(void* host, void* device, size_t size) {
  ENTER;
  REQUIRE(on_device(device, size) && !on_device(host, 1) && !running, INVALID_VALUE);
  return copy(host, device, size);
}

int hipModuleLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                          unsigned threads_z, unsigned shared_bytes, void* stream, void** arguments, void** extra) {
  ENTER;
  REQUIRE(x && y && z && threads && threads <= function->most_threads && threads_y == 1 && threads_z == 1, INVALID_VALUE);
  REQUIRE(!shared_bytes && !stream && arguments && !extra, INVALID_VALUE);
  for (size_t n = 0; n < function->sizes.size(); ++n) {
    char* pointer = function->is_pointer[n] ? *(char**)arguments[n] : nullptr;
    REQUIRE(!pointer || (on_device(pointer, 0) && size_t(pointer) % 256 == 0), INVALID_VALUE);
  }
  auto entry = (const char* (*)(Launch*))dlsym(dlopen(getenv("STAND_IN_HOST_BUILD"), RTLD_NOW), function->name.c_str());
  Launch launch = {{int(x), int(y), int(z)}, int(threads), int(function->sizes.size()), function->sizes.data(), arguments};
  protect(PROT_READ | PROT_WRITE);
  const char* failure = entry(&launch);
  protect(PROT_NONE);
  REQUIRE(!failure, LAUNCH_FAILURE);
  running = true;
  return SUCCESS;
}

int hipDeviceSynchronize() {
  ENTER;
  running = false;
  return SUCCESS;
}
}
