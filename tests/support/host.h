// Enough of CUDA to run the product's kernels on the host, with their real launch geometry.
// Blocks run one after another. A block's threads are coroutines that switch at each barrier.
#include <math.h>
#include <setjmp.h>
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
static jmp_buf scheduler, threads[1024];
static float exchange[1024];

static float rsqrtf(float x) { return 1 / sqrtf(x); }

static float __int_as_float(int bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

// Unlike swapcontext, these make no system call.
static void __syncthreads() {
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void resume() {
  if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x], 1);
}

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

// One coroutine serves the same thread of every block.
static void thread_main() {
  for (;;) {
    __syncthreads();
    run(argument);
    finished[threadIdx.x] = true;
  }
}

static void start(char* stack, size_t size) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = size;
  context.uc_link = nullptr;
  makecontext(&context, thread_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

#define EACH_THREAD for (threadIdx.x = 0; threadIdx.x < BLOCK; ++threadIdx.x)

extern "C" int launch(unsigned blocks, unsigned block, const void* words, size_t nbytes, int barriers) {
  if (block != BLOCK || block > 1024 || nbytes != sizeof argument) return 1;
  memcpy(&argument, words, nbytes);
  if (!barriers) {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) EACH_THREAD run(argument);
    return 0;
  }
  const size_t stack = 32 << 10;
  char* stacks = (char*)malloc(block * stack);
  EACH_THREAD start(stacks + threadIdx.x * stack, stack);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(finished, 0, sizeof finished);
    for (bool running = true; running;) {
      running = false;
      EACH_THREAD if (!finished[threadIdx.x]) {
        resume();
        running = true;
      }
    }
  }
  free(stacks);
  return 0;
}
