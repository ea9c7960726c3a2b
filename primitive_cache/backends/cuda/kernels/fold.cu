// Cut the rows of a dense matrix into parts, and turn each part into one number.
//   IS_MAX    1 for the maximum, 0 for the sum
//   TEAM      threads per part
//   TERM      what an element contributes: a formula of x, and of its row's `first` element and
//             statistics `a` and `b`
//   GIVEN     how many of those statistics there are
// Words: dst (row, part), src, a, b; parts in all, columns, columns per part, divisor.

#include "team.cuh"

KERNEL {
  const Index number = team_number();
  if (number >= (Index)words.at[4]) return;  // A whole team leaves together.
  const Index columns = words.at[5], width = words.at[6];
  Index row = number;
  const Index start = peel(row, (columns + width - 1) / width) * width;
  const Index length = columns - start < width ? columns - start : width;
  const auto* src = pointer<1>(words) + row * columns;
  [[maybe_unused]] const float first = widen(src[0]);
  [[maybe_unused]] const float a = GIVEN > 0 ? pointer<2>(words)[row] : 0.0f;
  [[maybe_unused]] const float b = GIVEN > 1 ? pointer<3>(words)[row] : 0.0f;

  float total = IS_MAX ? MINUS_INFINITY : 0.0f;
  for (Index column = threadIdx.x % TEAM * LANES; column < length; column += TEAM * LANES) {
    const Values values = load(src + start + column, length - column);
    EACH_LANE(lane) {
      const float x = values.at[lane];
      if (lane < length - column) total = join<IS_MAX>(total, TERM);
    }
  }
  total = across_team<IS_MAX>(total);
  if (threadIdx.x % TEAM == 0) put(pointer<0>(words)[number], total / real(words, 7));
}
