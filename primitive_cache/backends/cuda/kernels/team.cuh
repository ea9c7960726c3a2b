// Join one value from each of TEAM threads: a warp, or the whole block.

template <bool LARGEST>
INLINE float across_warp(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value = join<LARGEST>(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
}

// Every thread of the team gets the result.
template <bool LARGEST>
INLINE float across_team(float value) {
  value = across_warp<LARGEST>(value);
  if (TEAM == 32) return value;
  __shared__ float partial[32];
  const int lane = threadIdx.x % 32;
  __syncthreads();  // The previous use of `partial` is over.
  if (lane == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  return across_warp<LARGEST>(lane < TEAM / 32 ? partial[lane] : LARGEST ? MINUS_INFINITY : 0.0f);
}

INLINE Index team_number() { return (Index)blockIdx.x * (BLOCK / TEAM) + (Index)(threadIdx.x / TEAM); }
