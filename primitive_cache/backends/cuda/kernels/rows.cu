// Normalize the rows of a dense matrix. A row fits into its team's registers, so it is read once.
//   MODE           one of the names below
//   TEAM           threads per row
//   HELD           packets per thread
//   WEIGHT, BIAS   whether a normalization has them
// Words: dst, src, weight, bias; rows, columns, eps.

#include "team.cuh"

enum { SOFTMAX, LOG_SOFTMAX, LAYER_NORM, RMS_NORM };

struct Row {
  Index columns, first;
  Values held[HELD];

  // Call `visit(values, column, left)` on this thread's packets.
  template <class Visit>
  INLINE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const Index column = first + i * TEAM * LANES;
      if (column < columns) visit(held[i], column, columns - column);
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

  template <class Term>
  INLINE float mean(Term term) { return fold<false>(term) / columns; }
};

KERNEL {
  const Index number = team_number();
  if (number >= (Index)words.at[4]) return;  // A whole team leaves together.
  Row row;
  row.columns = words.at[5];
  row.first = (Index)(threadIdx.x % TEAM) * LANES;
  const Item* src = pointer<1>(words) + number * row.columns;
  Item* dst = pointer<0>(words) + number * row.columns;
  row.each([&](Values& values, Index column, Index left) { values = load(src + column, left); });

  if (MODE == LAYER_NORM || MODE == RMS_NORM) {
    // The mean is `rough + rest`. The former is exact for a constant row, and the latter holds the
    // digits that one float32 loses to a large offset.
    float rough = 0.0f, rest = 0.0f;
    if (MODE == LAYER_NORM) {
      const float first = widen(src[0]);
      rough = first + row.mean([=](float x) { return x - first; });
      rest = row.mean([=](float x) { return x - rough; });
    }
    const float variance = row.mean([=](float x) { return square(x - rough - rest); });
    const float scale = rsqrtf(variance + real(words, 6));
    row.each([&](Values& values, Index column, Index left) {
      EACH_LANE(lane) values.at[lane] = (values.at[lane] - rough - rest) * scale;
      if (WEIGHT) {
        const Values weight = load(pointer<2>(words) + column, left);
        EACH_LANE(lane) values.at[lane] *= weight.at[lane];
      }
      if (BIAS) {
        const Values bias = load(pointer<3>(words) + column, left);
        EACH_LANE(lane) values.at[lane] += bias.at[lane];
      }
      store(dst + column, left, values);
    });
    return;
  }

  const float top = row.fold<true>([](float x) { return x; });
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
