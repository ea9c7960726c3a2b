// Slide a window over dense channels-last maps with three spatial axes. A thread takes one packet
// of channels at one output position.
//   MODE                     one of the names below
//   SIZE, STRIDE, DILATION   the window, as three numbers each
//   BIAS, RESIDUAL, FINISH   the epilogue of a depthwise convolution
// SUM divides by DIVISOR. AVG counts padding, as far after the input as before it.
// UNFOLD writes the matrix (position, group, tap, channel) that turns a convolution into a GEMM,
// for a run of positions. There a thread takes one tap of one group.
// Words: dst, src, weight (tap, channel), bias, residual; then as the enumeration lists them.

enum { MAX, SUM, AVG, AVG_INSIDE, DEPTHWISE, UNFOLD };
enum { ALPHA = 5, BETA, DIVISOR, TOTAL, FIRST, CHANNELS, GROUPS, INPUT, OUTPUT = INPUT + 3, BEFORE = OUTPUT + 3 };

KERNEL {
  constexpr int size[3] = {SIZE}, stride[3] = {STRIDE}, dilation[3] = {DILATION};
  constexpr int TAPS = size[0] * size[1] * size[2];
  Index flat = thread_number();
  if (flat >= (Index)words.at[TOTAL]) return;
  const Index channels = words.at[CHANNELS], groups = MODE == UNFOLD ? words.at[GROUPS] : 1;
  const Index width = channels / groups;
  const Index channel = peel(flat, (width + LANES - 1) / LANES) * LANES, left = width - channel;
  const Index written = flat * width + channel;
  const int first_tap = MODE == UNFOLD ? peel(flat, TAPS) : 0;
  const Index group = peel(flat, groups);

  flat += (Index)words.at[FIRST];
  Index corner[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis)
    corner[axis] = peel(flat, words.at[OUTPUT + axis]) * stride[axis] - (Index)words.at[BEFORE + axis];

  Values result;
  EACH_LANE(lane) result.at[lane] = MODE == MAX ? MINUS_INFINITY : 0.0f;
  int inside = 0;
  for (int tap = first_tap; tap < (MODE == UNFOLD ? first_tap + 1 : TAPS); ++tap) {
    const int step[3] = {tap / (size[1] * size[2]), tap / size[2] % size[1], tap % size[2]};
    Index position = flat;
    bool exists = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const Index at = corner[axis] + (Index)step[axis] * dilation[axis], end = words.at[INPUT + axis];
      exists = exists && at >= 0 && at < end;
      position = position * end + (exists ? at : 0);
    }
    if (!exists) continue;
    ++inside;
    const Values x = load(pointer<1>(words) + position * channels + group * width + channel, left);
    if (MODE == DEPTHWISE) {
      const Values weight = load(pointer<2>(words) + tap * channels + channel, left);
      EACH_LANE(lane) result.at[lane] += x.at[lane] * weight.at[lane];
    } else {
      EACH_LANE(lane) result.at[lane] = join<MODE == MAX>(result.at[lane], x.at[lane]);
    }
  }

  if (MODE == SUM || MODE == AVG || MODE == AVG_INSIDE) {
    float divisor = MODE == AVG_INSIDE ? inside : real(words, DIVISOR);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const long long room = words.at[INPUT + axis] + words.at[BEFORE + axis] - corner[axis];
      if (MODE == AVG) divisor *= room < size[axis] ? (int)room : size[axis];
    }
    EACH_LANE(lane) result.at[lane] /= divisor;
  }
  if (BIAS) {
    const Values bias = load(pointer<3>(words) + channel, left);
    EACH_LANE(lane) result.at[lane] += bias.at[lane];
  }
  if (RESIDUAL) {
    const Values residual = load(pointer<4>(words) + written, left);
    EACH_LANE(lane) result.at[lane] += residual.at[lane];
  }
  EACH_LANE(lane) result.at[lane] = FINISH(result.at[lane], real(words, ALPHA), real(words, BETA));
  store(pointer<0>(words) + written, left, result);
}
