// Small kernels for the runner's tests: a sound one, and one for each way to misbehave.
#include "wave.h"

// Each workgroup reverses its 128 numbers through shared memory, and then swaps neighbours within a wave.
KERNEL(shuffle, 128, const float* x, float* out, float gain, int wait) {
  __shared__ float staged[128];
  int first = 128 * (group_x() + 2 * group_y() + 6 * group_z());
  staged[thread_id()] = x[first + thread_id()];
  if (wait) barrier();
  out[first + thread_id()] = gain * read_lane(staged[127 - thread_id()], lane_id() ^ 1);
}

KERNEL(copy_one, 64, float* x, float* out, int from, int to) { out[to] = x[from]; }
KERNEL(write_input, 64, float* x) { x[1] = 5; }
KERNEL(spin, 64, volatile int* flag) {
  while (!*flag) {
  }
}
KERNEL(diverge, 64, float* out) {
  if (lane_id() < 5) out[0] = read_lane(1.0f, 0);
}
