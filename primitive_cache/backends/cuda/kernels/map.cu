// dst = FORMULA of x[0], x[1], ..., alpha and beta, element by element. Operands may alias dst.
//   INPUTS, RANK   the numbers of operands and of axes
//   STEPS          each operand's stride on the last axis: 0, 1, or 2 for any other
// dst has stride 1 on the last axis. Sizes and strides are launch arguments.
// Words: dst, operands; alpha, beta; packets in all; shape; the strides of dst and each operand.

constexpr int ALPHA = 1 + INPUTS, TOTAL = ALPHA + 2, SHAPE = TOTAL + 1, STRIDES = SHAPE + RANK;

template <class T>
INLINE Values gather(const T* first, Index left, Index step, bool is_dense) {
  if (is_dense) return load(first, left);
  Values values;
  EACH_LANE(lane) values.at[lane] = lane < left ? widen(first[lane * step]) : 0.0f;
  return values;
}

KERNEL {
  Index flat = thread_number();
  if (flat >= (Index)words.at[TOTAL]) return;
  const Index width = words.at[SHAPE + RANK - 1];
  const Index column = (RANK == 1 ? flat : peel(flat, (width + LANES - 1) / LANES)) * LANES;
  const Index left = width - column;

  Index offset[1 + INPUTS];
#pragma unroll
  for (int t = 0; t <= INPUTS; ++t) offset[t] = column * (Index)words.at[STRIDES + (t + 1) * RANK - 1];
#pragma unroll
  for (int axis = RANK - 2; axis >= 0; --axis) {
    const Index at = axis == 0 ? flat : peel(flat, words.at[SHAPE + axis]);
#pragma unroll
    for (int t = 0; t <= INPUTS; ++t) offset[t] += at * (Index)words.at[STRIDES + t * RANK + axis];
  }

  constexpr int steps[INPUTS] = {STEPS};
  Values operand[INPUTS];
#pragma unroll
  for (int t = 0; t < INPUTS; ++t) {
    const Index step = steps[t] < 2 ? steps[t] : (Index)words.at[STRIDES + (t + 2) * RANK - 1];
    operand[t] = HALVES >> (1 + t) & 1
        ? gather(reinterpret_cast<const Half*>(words.at[1 + t]) + offset[1 + t], left, step, steps[t] == 1)
        : gather(reinterpret_cast<const float*>(words.at[1 + t]) + offset[1 + t], left, step, steps[t] == 1);
  }

  [[maybe_unused]] const float alpha = real(words, ALPHA), beta = real(words, ALPHA + 1);
  Values result;
  EACH_LANE(lane) {
    float x[INPUTS];
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) x[t] = operand[t].at[lane];
    result.at[lane] = FORMULA;
  }
  store(pointer<0>(words) + offset[0], left, result);
}
