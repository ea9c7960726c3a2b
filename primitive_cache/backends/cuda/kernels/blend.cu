// Resize the middle axis of a dense (outer, length, inner) array: each output position is a
// weighted sum of a run of input positions.
//   MODE   TABLE reads the runs from taps and weights. The others align the pixels' centres.
// Words: dst, src, taps (start, count and first weight for each position), weights;
//        packets in all, input length, output length, inner size.

enum { TABLE, NEAREST, LINEAR };

KERNEL {
  Index flat = thread_number();
  if (flat >= (Index)words.at[4]) return;
  const Index length = words.at[5], count = words.at[6], inner = words.at[7];
  const Index column = peel(flat, (inner + LANES - 1) / LANES) * LANES, left = inner - column;
  Item* dst = pointer<0>(words) + flat * inner + column;
  const Index position = peel(flat, count);
  const Item* src = pointer<1>(words) + flat * length * inner + column;

  Values result = {};
  const auto add = [&](Index at, float weight) {
    const Values x = load(src + at * inner, left);
    EACH_LANE(lane) result.at[lane] += weight * x.at[lane];
  };
  if (MODE == TABLE) {
    const int* tap = reinterpret_cast<const int*>(words.at[2]) + 3 * position;
    for (int i = 0; i < tap[1]; ++i) add((Index)tap[0] + i, pointer<3>(words)[tap[2] + i]);
  } else {
    // In units of half an output pixel's share of an input pixel, every place is a whole number.
    const long long unit = 2LL * count, centre = (2LL * position + 1) * length;
    const long long place = MODE == NEAREST ? centre : centre < count ? 0 : centre - count;
    const Index at = place / unit;
    const long long past = MODE == NEAREST || at == length - 1 ? 0 : place - at * unit;
    const float share = (float)past / unit;
    add(at, 1.0f - share);
    if (past) add(at + 1, share);
  }
  store(dst, left, result);
}
