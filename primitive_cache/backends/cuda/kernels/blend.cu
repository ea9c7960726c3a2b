// Resize the middle axis of a dense (outer, length, inner) array: each output position is a
// weighted sum of a run of input positions.
// Words: dst, src, taps (start, count and first weight for each position), weights;
//        packets in all, input length, output length, inner size.

KERNEL {
  Index flat = thread_number();
  if (flat >= (Index)words.at[4]) return;
  const Index length = words.at[5], inner = words.at[7];
  const Index column = peel(flat, (inner + LANES - 1) / LANES) * LANES, left = inner - column;
  Item* dst = pointer(words, 0) + flat * inner + column;
  const int* tap = reinterpret_cast<const int*>(words.at[2]) + 3 * peel(flat, words.at[6]);
  const float* weight = reinterpret_cast<const float*>(words.at[3]) + tap[2];
  const Item* src = pointer(words, 1) + (flat * length + tap[0]) * inner + column;

  Values result = {};
  for (int i = 0; i < tap[1]; ++i) {
    const Values x = load(src + i * inner, left);
    EACH_LANE(lane) result.at[lane] += weight[i] * x.at[lane];
  }
  store(dst, left, result);
}
