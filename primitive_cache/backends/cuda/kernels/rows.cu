// Statistics along the rows of a dense matrix.
//   MODE      one of the names below
//   TEAM      threads per row: a warp, or the whole block
//   HELD      packets that a thread keeps in registers, so that a row is read once; 0 for a row
//             too long for that, which is read again in each pass
//   WEIGHT, BIAS   whether layer normalization has them
// Words: dst, src, weight, bias; rows, columns, eps.

enum { SOFTMAX, LOG_SOFTMAX, LAYER_NORM, SUM, MEAN, MAX };

template <bool LARGEST>
INLINE float join(float a, float b) { return LARGEST ? maximum(a, b) : a + b; }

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

struct Row {
  const Item* src;
  Index columns, first;
  Values held[HELD ? HELD : 1];

  // Call `visit(values, column, left)` on this thread's packets.
  template <class Visit>
  INLINE void each(Visit visit) {
    if (HELD) {
#pragma unroll
      for (int i = 0; i < (HELD ? HELD : 1); ++i) {
        const Index column = first + i * TEAM * LANES;
        if (column < columns) visit(held[i], column, columns - column);
      }
    } else {
      for (Index column = first; column < columns; column += TEAM * LANES) {
        Values values = load(src + column, columns - column);
        visit(values, column, columns - column);
      }
    }
  }

  template <bool LARGEST, class Term>
  INLINE float fold(Term term) {
    float total = LARGEST ? MINUS_INFINITY : 0.0f;
    each([&](Values& values, Index, Index left) {
      EACH_LANE(lane) if (lane < left) total = join<LARGEST>(total, term(values.at[lane]));
    });
    return across_team<LARGEST>(total);
  }
};

KERNEL {
  const Index number = (Index)blockIdx.x * (BLOCK / TEAM) + (Index)(threadIdx.x / TEAM);
  if (number >= (Index)words.at[4]) return;  // A whole team leaves together.
  Row row;
  row.columns = words.at[5];
  row.first = (Index)(threadIdx.x % TEAM) * LANES;
  row.src = pointer(words, 1) + number * row.columns;
  if (HELD) {
    row.each([&](Values& values, Index column, Index left) { values = load(row.src + column, left); });
  }
  const auto itself = [](float x) { return x; };

  if (MODE == SUM || MODE == MEAN || MODE == MAX) {
    const float total = row.fold<MODE == MAX>(itself);
    if (row.first == 0) pointer(words, 0)[number] = narrow(MODE == MEAN ? total / row.columns : total);
    return;
  }

  Item* dst = pointer(words, 0) + number * row.columns;
  if (MODE == LAYER_NORM) {
    // Two passes: the mean of squares less the square of the mean would cancel.
    const float mean = row.fold<false>(itself) / row.columns;
    const float squares = row.fold<false>([=](float x) { return (x - mean) * (x - mean); });
    const float scale = rsqrtf(squares / row.columns + real(words, 6));
    row.each([&](Values& values, Index column, Index left) {
      EACH_LANE(lane) values.at[lane] = (values.at[lane] - mean) * scale;
      if (WEIGHT) {
        const Values weight = load(pointer(words, 2) + column, left);
        EACH_LANE(lane) values.at[lane] *= weight.at[lane];
      }
      if (BIAS) {
        const Values bias = load(pointer(words, 3) + column, left);
        EACH_LANE(lane) values.at[lane] += bias.at[lane];
      }
      store(dst + column, left, values);
    });
    return;
  }

  const float top = row.fold<true>(itself);
  const float total = row.fold<false>([=](float x) { return __expf(x - top); });
  const float factor = MODE == SOFTMAX ? 1.0f / total : logf(total);
  row.each([&](Values& values, Index column, Index left) {
    EACH_LANE(lane) {
      const float x = values.at[lane] - top;
      values.at[lane] = MODE == SOFTMAX ? __expf(x) * factor : x - factor;
    }
    store(dst + column, left, values);
  });
}
