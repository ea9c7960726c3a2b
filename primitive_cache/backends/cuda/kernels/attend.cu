// Attention in float16, whose scores never leave the registers, as in FlashAttention-2 (Dao, 2023).
// A block takes ROWS queries of one head through the keys, STEP at a time. A row that sees no key
// gets zeros.
//   MASK     one of the names below
//   RANK     the number of batch axes
//   GROUPS   the features of a query or a value, in groups of 16
//   STRIPS   a warp's queries, in groups of 16
// Words: dst, query, key, value, mask; then as the enumeration lists them. Each tensor has a stride
// for each batch axis, and one for its rows.

#include "tiles.cuh"

enum { NONE, CAUSAL, BOOLEAN, ADDED };
enum { SCALE = 5, QUERIES, KEYS, DEPTH, WIDTH, MASK_STEP, SHAPE, STRIDES = SHAPE + RANK };

constexpr int ROWS = BLOCK / 2 * STRIPS, STEP = 64, PACKETS = 2 * GROUPS;
constexpr float LOG2_E = 1.44269504f;

// It holds the queries at first, then keys above values, and at last the result.
typedef Tile<2 * STEP, PACKETS> Shared;

// Start to copy COUNT rows to the tile, from `top` on. Those from `rows` on get zeros.
template <int COUNT>
INLINE void fetch_rows(Shared& tile, int top, const Half* from, Index pitch, Index rows, Index width) {
  const auto fetch_one = [&](int i, bool is_whole) {
    const unsigned flat = i * BLOCK + threadIdx.x;
    const int row = flat / PACKETS, packet = flat % PACKETS;
    const Index left = row < rows ? width - packet * LANES : 0;
    fetch(tile.at(top + row, packet), from + (left > 0 ? row * pitch + packet * LANES : 0), left, is_whole);
  };
  if (has_whole_packets(from, pitch, width)) {
    EACH(i, COUNT * PACKETS / BLOCK) fetch_one(i, true);
  } else {
#pragma unroll 1
    for (int i = 0; i < COUNT * PACKETS / BLOCK; ++i) fetch_one(i, false);
  }
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Join the values of the four threads that share a row. A NaN shows in the sum, not the maximum.
template <bool LARGEST>
INLINE float across_row(float value) {
  EACH(i, 2) {
    const float other = __shfl_xor_sync(0xffffffffu, value, 1 << i);
    value = LARGEST ? fmaxf(value, other) : value + other;
  }
  return value;
}

KERNEL {
  __shared__ Shared tile;
  const Index queries = words.at[QUERIES], keys = words.at[KEYS], blocks = (queries + ROWS - 1) / ROWS;
  const Index depth = words.at[DEPTH], width = words.at[WIDTH];
  Index flat = blockIdx.x, offset[5] = {}, pitch[5];
  const Index first = (blocks - 1 - peel(flat, blocks)) * ROWS;  // Late rows see more, so they start first.
  EACH(back, RANK) {
    const Index at = peel(flat, words.at[SHAPE + RANK - 1 - back]);
    EACH(t, 5) offset[t] += at * (Index)words.at[STRIDES + t * (RANK + 1) + RANK - 1 - back];
  }
  EACH(t, 5) pitch[t] = words.at[STRIDES + t * (RANK + 1) + RANK];
  const Half *key = pointer<2>(words) + offset[2], *value = pointer<3>(words) + offset[3];
  const int own = 16 * STRIPS * warp();

  Factor query[STRIPS][GROUPS];
  fetch_rows<ROWS>(tile, 0, pointer<1>(words) + offset[1] + first * pitch[1], pitch[1], queries - first, depth);
  await_tiles();
  EACH(m, STRIPS) EACH(k, GROUPS) query[m][k] = tile.square(own + 16 * m, k);
  __syncthreads();

  // Each row's sums are relative to its largest score so far. A thread has two rows in a strip.
  Sums result[STRIPS][GROUPS] = {};
  float top[STRIPS][2], total[STRIPS][2] = {};
  EACH(m, STRIPS) top[m][0] = top[m][1] = MINUS_INFINITY;
  const float scale = real(words, SCALE) * LOG2_E;
  const Index seen = MASK == CAUSAL ? least(keys, least(first + ROWS, queries)) : keys;
  fetch_rows<STEP>(tile, 0, key, pitch[2], seen, depth);
  for (Index start = 0; start < seen; start += STEP) {
    await_tiles();
    fetch_rows<STEP>(tile, STEP, value + start * pitch[3], pitch[3], seen - start, width);
    Sums scores[STRIPS][STEP / 16] = {};
    EACH(k, GROUPS) EACH(n, STEP / 16) {
      const Factor right = tile.square(16 * n, k);
      EACH(m, STRIPS) multiply(scores[m][n], query[m][k], right);
    }
    await_tiles();
    if (const Index next = start + STEP; next < seen) fetch_rows<STEP>(tile, 0, key + next * pitch[2], pitch[2], seen - next, depth);

    EACH(m, STRIPS) EACH(n, STEP / 16) EACH(i, 8) scores[m][n].at[i] *= scale;
    if (MASK >= BOOLEAN || start + STEP > (MASK == CAUSAL ? least(seen, first) : seen)) {
      EACH(m, STRIPS) EACH(n, STEP / 16) EACH(i, 8) {
        float& x = scores[m][n].at[i];
        const Index row = first + own + 16 * m + row_of(i), column = start + 16 * n + column_of(i);
        bool counts = column < seen && (MASK != CAUSAL || column <= row);
        if (MASK >= BOOLEAN) {
          const Index at = offset[4] + least(row, queries - 1) * pitch[4] + least(column, keys - 1) * (Index)words.at[MASK_STEP];
          if (MASK == ADDED) x += widen(pointer<4>(words)[at]) * LOG2_E;
          else counts &= reinterpret_cast<const unsigned char*>(words.at[4])[at] != 0;
        }
        if (!counts) x = MINUS_INFINITY;
      }
    }

    EACH(m, STRIPS) EACH(r, 2) {
      float largest = top[m][r];
      EACH(n, STEP / 16) EACH(i, 8) if (i / 2 % 2 == r) largest = fmaxf(largest, scores[m][n].at[i]);
      largest = across_row<true>(largest);
      const float base = largest == MINUS_INFINITY ? 0.0f : largest, decay = power_of_two(top[m][r] - base);
      top[m][r] = largest;
      total[m][r] *= decay;
      EACH(n, GROUPS) EACH(i, 8) if (i / 2 % 2 == r) result[m][n].at[i] *= decay;
      float added = 0.0f;
      EACH(n, STEP / 16) EACH(i, 8) if (i / 2 % 2 == r) added += scores[m][n].at[i] = power_of_two(scores[m][n].at[i] - base);
      total[m][r] += added;
    }

    EACH(k, STEP / 16) {
      Factor shares[STRIPS];
      EACH(m, STRIPS) shares[m] = rounded(scores[m][k]);
      EACH(n, GROUPS) {
        const Factor right = tile.transposed_square(STEP + 16 * k, n);
        EACH(m, STRIPS) multiply(result[m][n], shares[m], right);
      }
    }
  }

  await_tiles();
  EACH(m, STRIPS) EACH(r, 2) {
    const float sum = across_row<false>(total[m][r]), factor = sum == 0.0f ? 0.0f : 1.0f / sum;
    EACH(n, GROUPS) EACH(i, 8) if (i / 2 % 2 == r) {
      const int column = 16 * n + column_of(i);
      put(tile.at(own + 16 * m + row_of(i), column / LANES).item[column % LANES], result[m][n].at[i] * factor);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (unsigned flat = threadIdx.x; flat < ROWS * PACKETS; flat += BLOCK) {
    const int row = flat / PACKETS, packet = flat % PACKETS;
    if (first + row >= queries) break;
    Half* dst = pointer<0>(words) + offset[0] + (first + row) * pitch[0] + packet * LANES;
    store(dst, width - packet * LANES, load(tile.at(row, packet).item, LANES));
  }
}
