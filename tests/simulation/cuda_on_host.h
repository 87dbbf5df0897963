// The subset of CUDA that generated kernels use, emulated on the host.
// Each GPU thread is a coroutine that runs until its next shuffle, so a warp stays in lockstep.
#include <algorithm>
#include <math.h>
#include <ucontext.h>

using std::max, std::min;

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __expf expf
#define __logf logf
#define __fsqrt_rn sqrtf
#define __fdiv_rn(a, b) (float(a) / float(b))
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))

constexpr unsigned WARP_SIZE = 32;

static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler_context, lane_contexts[WARP_SIZE];
static float sent_values[WARP_SIZE], received_values[WARP_SIZE];
static unsigned waiting_count;

static float __shfl_xor_sync(unsigned, float value, int lane_mask) {
  unsigned lane = threadIdx.x % WARP_SIZE;
  sent_values[lane] = value;
  waiting_count++;
  swapcontext(&lane_contexts[lane], &scheduler_context);
  return received_values[lane ^ lane_mask];
}

// Return false if some lanes exit while others wait in a shuffle, which is undefined on a GPU.
static bool run_warp(unsigned first_thread, void (*kernel)()) {
  static char stacks[WARP_SIZE][1 << 16];
  for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
    getcontext(&lane_contexts[lane]);
    lane_contexts[lane].uc_stack.ss_sp = stacks[lane];
    lane_contexts[lane].uc_stack.ss_size = sizeof stacks[lane];
    lane_contexts[lane].uc_link = &scheduler_context;
    makecontext(&lane_contexts[lane], kernel, 0);
  }
  do {
    waiting_count = 0;
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
      threadIdx.x = first_thread + lane;
      swapcontext(&scheduler_context, &lane_contexts[lane]);
    }
    __builtin_memcpy(received_values, sent_values, sizeof sent_values);
  } while (waiting_count == WARP_SIZE);
  return waiting_count == 0;
}

// Run `kernel` on every thread of `block_count` blocks. Return false if a warp diverges.
template <typename Kernel> bool launch_kernel(unsigned block_count, Kernel kernel) {
  static Kernel *current_kernel;
  current_kernel = &kernel;
  for (blockIdx.x = 0; blockIdx.x < block_count; blockIdx.x++)
    for (unsigned first_thread = 0; first_thread < THREADS; first_thread += WARP_SIZE)
      if (!run_warp(first_thread, [] { (*current_kernel)(); })) return false;
  return true;
}
