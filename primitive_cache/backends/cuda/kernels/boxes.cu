// Pool the middle axis of a dense (outer, length, inner) array into (outer, count, parts, inner).
// Box `i` runs from floor(i * step / unit) to ceil((i * step + reach) / unit), less the padding
// before the input. Its parts take its positions in turns, so that neighbouring threads read
// neighbouring memory.
//   MODE   one of the names below
// Each part of a sum is divided by the divisor, and in an average by its whole box's size too. AVG
// counts padding, as far after the input as before it.
// Words: dst, src; then as the enumeration lists them.

enum { MAX, SUM, AVG, AVG_INSIDE };
enum { TOTAL = 2, LENGTH, COUNT, PARTS, INNER, STEP, REACH, UNIT, BEFORE, DIVISOR };

// A float32 sum of this many is exact enough. A double adds those up, however many there are.
constexpr int RUN = 64;

KERNEL {
  Index flat = thread_number();
  if (flat >= (Index)words.at[TOTAL]) return;
  const Index length = words.at[LENGTH], parts = words.at[PARTS], inner = words.at[INNER];
  const Index column = peel(flat, (inner + LANES - 1) / LANES) * LANES, left = inner - column;
  auto* dst = pointer<0>(words) + flat * inner + column;
  const Index part = peel(flat, parts);
  const long long origin = peel(flat, words.at[COUNT]) * words.at[STEP];
  const auto* src = pointer<1>(words) + flat * length * inner + column;

  const long long unit = words.at[UNIT], before = words.at[BEFORE];
  const long long low = origin / unit - before;
  const long long high = (origin + words.at[REACH] + unit - 1) / unit - before;
  const Index start = low < 0 ? 0 : low, stop = least<long long>(high, length);

  Values run;
  EACH_LANE(lane) run.at[lane] = MODE == MAX ? MINUS_INFINITY : 0.0f;
  double total[LANES] = {};
  for (Index at = start + part; at < stop;) {
    for (int i = 0; i < RUN && at < stop; ++i, at += parts) {
      const Values x = load(src + at * inner, left);
      EACH_LANE(lane) run.at[lane] = join<MODE == MAX>(run.at[lane], x.at[lane]);
    }
    if (MODE != MAX) {
      EACH_LANE(lane) total[lane] += run.at[lane], run.at[lane] = 0.0f;
    }
  }

  if (MODE != MAX) {
    const long long size = MODE == SUM ? 1 : MODE == AVG ? least(high, length + before) - low : stop - start;
    EACH_LANE(lane) run.at[lane] = (float)total[lane] / (size * real(words, DIVISOR));
  }
  store(dst, left, run);
}
