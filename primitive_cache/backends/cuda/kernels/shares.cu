// Turn a block of attention's float32 scores into shares: scale, mask, and softmax along each row.
// A row that sees no key gets zeros. In float32, dst may be src.
//   MASK   one of the names below
//   TEAM   threads per row
//   RANK   the axes of all the queries, whose last is the position in the sequence
// The block has ROWS rows from each of some matrices, which have HEIGHT rows in the whole problem.
// Words: dst, src, mask; then as the enumeration lists them. The mask has one more stride, for keys.

#include "team.cuh"

enum { NONE, CAUSAL, BOOLEAN, ADDED };
enum { SCALE = 3, TOTAL, ROWS, FIRST, HEIGHT, COLUMNS, PITCH, SHAPE, STRIDES = SHAPE + RANK };

KERNEL {
  Index matrix = team_number();
  if (matrix >= (Index)words.at[TOTAL]) return;  // A whole team leaves together.
  auto* dst = pointer<0>(words) + matrix * (Index)words.at[PITCH];
  const float* src = pointer<1>(words) + matrix * (Index)words.at[PITCH];
  const Index row = peel(matrix, words.at[ROWS]), columns = words.at[COLUMNS];

  long long query = words.at[FIRST] + matrix * words.at[HEIGHT] + row;
  const long long position = MASK == CAUSAL ? query % words.at[STRIDES - 1] : columns;
  const Index seen = position < columns ? position + 1 : columns, step = words.at[STRIDES + RANK];
  Index origin = 0;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0 && MASK >= BOOLEAN; --axis) {
    origin += query % words.at[SHAPE + axis] * words.at[STRIDES + axis];
    query /= words.at[SHAPE + axis];
  }

  const float scale = real(words, SCALE);
  const auto scores = [&](Index column) {
    Values values = load(src + column, seen - column);
    EACH_LANE(lane) {
      float& x = values.at[lane];
      x = lane < seen - column ? x * scale : MINUS_INFINITY;
      if (MASK >= BOOLEAN && lane < seen - column) {
        const Index at = origin + (column + lane) * step;
        if (MASK == ADDED) x += widen(pointer<2>(words)[at]);
        else if (!reinterpret_cast<const unsigned char*>(words.at[2])[at]) x = MINUS_INFINITY;
      }
    }
    return values;
  };

  // Each thread sums below its own maximum so far, and so reads its scores once for both.
  const Index start = threadIdx.x % TEAM * LANES;
  float own = MINUS_INFINITY, total = 0.0f;
  for (Index column = start; column < seen; column += TEAM * LANES) {
    const Values values = scores(column);
    const float before = own;
    EACH_LANE(lane) own = maximum(own, values.at[lane]);
    if (own == MINUS_INFINITY) continue;
    total *= __expf(before - own);
    EACH_LANE(lane) total += __expf(values.at[lane] - own);
  }
  const float top = across_team<true>(own);
  const bool is_blind = top == MINUS_INFINITY;
  const float factor = 1.0f / across_team<false>(total * __expf(own - top));
  for (Index column = start; column < columns; column += TEAM * LANES) {
    Values values = scores(column);
    EACH_LANE(lane) values.at[lane] = is_blind ? 0.0f : __expf(values.at[lane] - top) * factor;
    store(dst + column, columns - column, values);
  }
}
