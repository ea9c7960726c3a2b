// Precedes every kernel. The plan defines:
//   HALVES  a bit for each tensor that is stored in float16; arithmetic is float32 either way
//   WIDE    1 where an index can pass 2^31
//   WORDS   the number of 64-bit words in the one argument: pointers first, then sizes
//   BLOCK   threads per block
// No CUDA header is included, so NVRTC alone can compile it.

#if WIDE
typedef long long Index;
#else
typedef int Index;
#endif

struct Words {
  long long at[WORDS];
};

#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK) void run(const Words words)
#define INLINE __device__ __forceinline__
#define MINUS_INFINITY __int_as_float(0xff800000)

typedef unsigned short Half;
#if HALVES
typedef Half Item;
#else
typedef float Item;
#endif

// Partial results are float32 beside any Item, so memory is read and written in both types.
INLINE float widen(float value) { return value; }
INLINE float widen(Half bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE void put(float& place, float value) { place = value; }
INLINE void put(Half& place, float value) {
  Half bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  place = bits;
}

// A thread moves 16 bytes of Items at a time.
constexpr int LANES = 16 / sizeof(Item);

template <class T>
struct alignas(16) Packet {
  T item[LANES];
};

struct Values {
  float at[LANES];
};

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define EACH_LANE(lane) EACH(lane, LANES)

// Pointers are no part of a cache key, so alignment is found out here.
INLINE bool is_whole(const void* first, Index left) {
  return left >= LANES && (reinterpret_cast<unsigned long long>(first) & 15) == 0;
}

// Read neighbours, of which `left` exist. The other lanes get 0.
template <class T>
INLINE Values load(const T* first, Index left) {
  Values values;
  if (is_whole(first, left)) {
    const Packet<T> packet = *reinterpret_cast<const Packet<T>*>(first);
    EACH_LANE(lane) values.at[lane] = widen(packet.item[lane]);
  } else {
    EACH_LANE(lane) values.at[lane] = lane < left ? widen(first[lane]) : 0.0f;
  }
  return values;
}

template <class T>
INLINE void store(T* first, Index left, const Values& values) {
  if (is_whole(first, left)) {
    Packet<T> packet;
    EACH_LANE(lane) put(packet.item[lane], values.at[lane]);
    *reinterpret_cast<Packet<T>*>(first) = packet;
  } else {
    EACH_LANE(lane) if (lane < left) put(first[lane], values.at[lane]);
  }
}

// The type of the tensor whose address is in a word.
template <bool IS_HALF>
struct Stored { typedef float Type; };
template <>
struct Stored<true> { typedef Half Type; };
template <int WORD>
using TypeOf = typename Stored<(HALVES >> WORD & 1) != 0>::Type;

template <int WORD>
INLINE TypeOf<WORD>* pointer(const Words& words) {
  return reinterpret_cast<TypeOf<WORD>*>(words.at[WORD]);
}

INLINE float real(const Words& words, int index) { return __int_as_float((int)words.at[index]); }

INLINE Index thread_number() { return (Index)blockIdx.x * BLOCK + (Index)threadIdx.x; }

// Remove and return the innermost coordinate of a flat index.
INLINE Index peel(Index& flat, Index size) {
  const Index outer = flat / size, coordinate = flat - outer * size;
  flat = outer;
  return coordinate;
}

template <class T>
INLINE T least(T a, T b) { return a < b ? a : b; }

INLINE float square(float x) { return x * x; }

// Unlike fmaxf and fminf, these keep a NaN.
INLINE float maximum(float a, float b) { return a > b || a != a ? a : b; }
INLINE float minimum(float a, float b) { return a < b || a != a ? a : b; }

template <bool LARGEST>
INLINE float join(float a, float b) { return LARGEST ? maximum(a, b) : a + b; }

// Activations, under the names that descriptors use.
#define ACTIVATION(name) INLINE float act_##name(float x, float alpha, float beta)
ACTIVATION(none) { return x; }
ACTIVATION(relu) { return maximum(x, 0.0f); }
ACTIVATION(leaky_relu) { return x > 0.0f ? x : alpha * x; }
ACTIVATION(elu) { return x > 0.0f ? x : alpha * expm1f(x); }
ACTIVATION(gelu) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
ACTIVATION(gelu_tanh) {
  return 0.5f * x * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
}
ACTIVATION(sigmoid) { return 1.0f / (1.0f + __expf(-x)); }
ACTIVATION(silu) { return x / (1.0f + __expf(-x)); }
ACTIVATION(tanh) { return tanhf(x); }
ACTIVATION(hardswish) { return x * minimum(maximum(x * (1.0f / 6) + 0.5f, 0.0f), 1.0f); }
ACTIVATION(clamp) { return minimum(maximum(x, alpha), beta); }
