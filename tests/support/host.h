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

// Tensor cores, with the layouts of the PTX manual. A GPU runs the same tests on the real ones.
#pragma GCC push_options
#pragma GCC optimize("O2")
static size_t __cvta_generic_to_shared(const void* place) { return (size_t)place; }

static unsigned pair_of(float low, float high) {
  const _Float16 pair[2] = {(_Float16)low, (_Float16)high};
  return __builtin_bit_cast(unsigned, pair);
}

// A copy arrives only when it is waited for. Until then its place holds NaN.
static struct { void* to; const void* from; int nbytes; } copies[1024][64];
static int pending[1024];

static void start_copy(void* to, const void* from, int nbytes) {
  if (((size_t)to | (size_t)from) % 16) abort();
  memset(to, 0xFF, 16);
  copies[threadIdx.x][pending[threadIdx.x]++] = {to, from, nbytes};
}

static void finish_copies() {
  for (int& count = pending[threadIdx.x]; count; --count) {
    const auto copy = copies[threadIdx.x][count - 1];
    memcpy(memset(copy.to, 0, 16), copy.from, copy.nbytes);
  }
}

static void ldmatrix(unsigned* pairs, const void* line, bool transposed) {
  static unsigned short lines[1024][8];
  memcpy(lines[threadIdx.x], line, 16);
  __syncthreads();
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto* m = lines + threadIdx.x / 32 * 32 + 8 * i;
    pairs[i] = transposed ? m[column][row] | (unsigned)m[column + 1][row] << 16
                          : m[row][column] | (unsigned)m[row][column + 1] << 16;
  }
  __syncthreads();
}

static void mma(float* c, const unsigned* a, unsigned b0, unsigned b1) {
  static float left[1024 / 32][16][16], right[1024 / 32][8][16];
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto spread = [](float* to, unsigned pair) {
    for (int i = 0; i < 2; ++i) to[i] = __builtin_bit_cast(_Float16, (unsigned short)(pair >> 16 * i));
  };
  for (int i = 0; i < 4; ++i) spread(&left[warp][row + i % 2 * 8][column + i / 2 * 8], a[i]);
  spread(&right[warp][row][column], b0);
  spread(&right[warp][row][column + 8], b1);
  __syncthreads();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) c[i] += left[warp][row + i / 2 * 8][k] * right[warp][column + i % 2][k];
  __syncthreads();
}
#pragma GCC pop_options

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
