// Enough of CUDA to run the product's kernels on the host, with their real launch geometry.
// Blocks run one after another. A block's threads are coroutines that switch at each barrier.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __expf expf

static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, threads[1024];
static float exchange[1024];

static float rsqrtf(float x) { return 1 / sqrtf(x); }

static float __int_as_float(int bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

static float __shfl_xor_sync(unsigned, float value, int distance) {
  exchange[threadIdx.x] = value;
  __syncthreads();
  value = exchange[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

// KERNEL SOURCE

static Words argument;
static bool finished[1024];

static void thread_main() {
  run(argument);
  finished[threadIdx.x] = true;
}

extern "C" int launch(unsigned blocks, unsigned block, const void* words, size_t nbytes, int barriers) {
  if (block != BLOCK || block > 1024 || nbytes != sizeof argument) return 1;
  memcpy(&argument, words, nbytes);
  const size_t stack = 32 << 10;
  char* stacks = (char*)malloc(block * stack);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) {
      if (!barriers) {
        run(argument);
        continue;
      }
      ucontext_t* thread = &threads[threadIdx.x];
      getcontext(thread);
      thread->uc_stack.ss_sp = stacks + threadIdx.x * stack;
      thread->uc_stack.ss_size = stack;
      thread->uc_link = &scheduler;
      makecontext(thread, thread_main, 0);
      finished[threadIdx.x] = false;
    }
    for (bool running = barriers; running;) {
      running = false;
      for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) {
        if (finished[threadIdx.x]) continue;
        swapcontext(&scheduler, &threads[threadIdx.x]);
        running = true;
      }
    }
  }
  free(stacks);
  return 0;
}
