// Runs a kernel on the CPU with one fiber per work-item.
//
// A wave runs alone until its next barrier. Within it, each lane runs until an operation that involves the
// whole wave; once all have arrived, the operation is carried out and the lanes go on. This is one of the many
// schedules that a GPU may follow, and a harsh one for a missing barrier.
#pragma once
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <utility>

// Shared memory is one section, so that each workgroup can start with garbage in it, as on a GPU.
#define __shared__ __attribute__((section("lpemu_lds"))) static
extern "C" char __start_lpemu_lds[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_lpemu_lds[] __attribute__((weak, visibility("hidden")));

namespace host {

constexpr int LANES = HOST_WAVE, MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10, STACK_GUARD_BYTES = 64 << 10;

struct Fiber;
using WaveOperation = void (*)(Fiber* lanes);

struct Fiber {
  enum State { FINISHED, RUNNING, AT_OPERATION, AT_BARRIER } state;
  WaveOperation operation;
  void* operands;
  jmp_buf place;
};

static Fiber fibers[MOST_THREADS];
static int fiber_count, thread, group[3];
static jmp_buf scheduler;
static void (*kernel_body)(void**);
static void** kernel_arguments;
static char failure[200];

// Hands over to the next lane of this wave that can run, or to the scheduler after the last.
// swapcontext would make two system calls for each switch.
__attribute__((noinline)) static void park(Fiber::State state) {
  fibers[thread].state = state;
  if (_setjmp(fibers[thread].place)) return;
  while (++thread % LANES)
    if (fibers[thread].state == Fiber::RUNNING) _longjmp(fibers[thread].place, 1);
  _longjmp(scheduler, 1);
}

static void join_wave(WaveOperation operation, void* operands) {
  fibers[thread].operation = operation;
  fibers[thread].operands = operands;
  park(Fiber::AT_OPERATION);
}

static void fiber_main() {
  for (;;) {
    park(Fiber::FINISHED);
    kernel_body(kernel_arguments);
  }
}

__attribute__((noinline)) static bool add_fiber() {
  char* stack = (char*)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED) return false;
  mprotect(stack, STACK_GUARD_BYTES, PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // Stacks that all start at one offset in a page would compete for the same cache sets.
  context.uc_stack.ss_size = STACK_BYTES - fiber_count % 64 * 192;
  makecontext(&context, fiber_main, 0);
  thread = fiber_count++;
  if (!_setjmp(scheduler)) setcontext(&context);
  return true;
}

__attribute__((noinline)) static void resume_from(int first) {
  thread = first;
  if (!_setjmp(scheduler)) _longjmp(fibers[first].place, 1);
}

// Returns false if the lanes part ways at an operation that needs them all.
static bool run_wave_to_barrier(int wave) {
  Fiber* lanes = fibers + wave * LANES;
  for (;;) {
    int first = 0;
    while (first < LANES && lanes[first].state != Fiber::RUNNING) ++first;
    if (first == LANES) return true;
    resume_from(wave * LANES + first);
    int arrived = 0;
    WaveOperation operation = nullptr;
    for (int lane = 0; lane < LANES; ++lane) {
      if (lanes[lane].state != Fiber::AT_OPERATION) continue;
      if (!operation) operation = lanes[lane].operation;
      arrived += lanes[lane].operation == operation;
    }
    if (!operation) return true;
    if (arrived < LANES) {
      snprintf(failure, sizeof failure, "only %d of the %d lanes of wave %d in workgroup (%d, %d, %d) reached a wave operation",
               arrived, LANES, wave, group[0], group[1], group[2]);
      return false;
    }
    operation(lanes);
    for (int lane = 0; lane < LANES; ++lane) lanes[lane].state = Fiber::RUNNING;
  }
}

static bool run_workgroup(int threads) {
  if (__start_lpemu_lds) memset(__start_lpemu_lds, 0xFF, __stop_lpemu_lds - __start_lpemu_lds);
  for (int n = 0; n < threads; ++n) fibers[n].state = Fiber::RUNNING;
  for (bool waiting = true; waiting;) {
    for (int wave = 0; wave * LANES < threads; ++wave)
      if (!run_wave_to_barrier(wave)) return false;
    waiting = false;
    for (int n = 0; n < threads; ++n)
      if (fibers[n].state == Fiber::AT_BARRIER) fibers[n].state = Fiber::RUNNING, waiting = true;
  }
  return true;
}

struct Launch {
  int grid[3], threads, argument_count;
  const int* argument_sizes;
  void** arguments;
};

// Returns null, or what went wrong. After a failure the fibers are stuck, and the process must not launch again.
__attribute__((noinline)) static const char* run_grid(const Launch& launch, int most_threads, int parameter_count,
                                                      const int* parameter_sizes, void (*body)(void**)) {
  if (launch.threads > most_threads || launch.threads > MOST_THREADS) return "more threads were launched than the kernel allows";
  if (launch.argument_count != parameter_count || memcmp(launch.argument_sizes, parameter_sizes, parameter_count * sizeof(int)))
    return "the arguments differ from the kernel's parameters in number or size";
  while (fiber_count < launch.threads)
    if (!add_fiber()) return "there is no memory for the work-items' stacks";
  kernel_body = body;
  kernel_arguments = launch.arguments;
  for (group[2] = 0; group[2] < launch.grid[2]; ++group[2])
    for (group[1] = 0; group[1] < launch.grid[1]; ++group[1])
      for (group[0] = 0; group[0] < launch.grid[0]; ++group[0])
        if (!run_workgroup(launch.threads)) return failure;
  return nullptr;
}

template <auto kernel, class... Parameters, size_t... n>
static const char* run_kernel(const Launch& launch, int most_threads, std::index_sequence<n...>) {
  const int sizes[] = {sizeof(Parameters)..., 0};
  return run_grid(launch, most_threads, sizeof...(n), sizes, [](void** arguments) { kernel(*(Parameters*)arguments[n]...); });
}

template <auto kernel, class... Parameters>
static const char* run_kernel(const Launch& launch, int most_threads, void (*)(Parameters...)) {
  return run_kernel<kernel, Parameters...>(launch, most_threads, std::index_sequence_for<Parameters...>());
}

}  // namespace host

#define KERNEL(name, threads, ...)                                                                \
  static void name##_body(__VA_ARGS__);                                                           \
  extern "C" __attribute__((visibility("default"))) const char* name(const host::Launch* launch) { \
    return host::run_kernel<name##_body>(*launch, threads, name##_body);                          \
  }                                                                                               \
  static void name##_body(__VA_ARGS__)
