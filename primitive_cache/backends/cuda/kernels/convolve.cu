// A convolution of dense channels-last float16 maps, as a GEMM whose matrix is never written.
// A block takes ROWS positions and COLUMNS outputs of one group. It walks along the filter, tap by
// tap, and fetches the next slice of both factors while it multiplies the present one.
//   RANK     the number of spatial axes
//   FINISH   the activation
// Words: dst, src, weight (output, tap, channel), bias, residual; then as the enumeration lists
// them. CHANNELS and OUTPUTS are those of a group.

#include "tiles.cuh"

enum { ALPHA = 5, BETA, POSITIONS, GROUPS, CHANNELS, OUTPUTS, TAPS, INPUT };
enum { OUTPUT = INPUT + RANK, BEFORE = OUTPUT + RANK, SIZE = BEFORE + RANK, STRIDE = SIZE + RANK, DILATION = STRIDE + RANK };

constexpr int ROWS = 128, COLUMNS = 64, SLICE = 8;  // A slice counts packets.
constexpr int AT_ONCE = BLOCK / SLICE;              // Rows that the block fetches together.

// The place of a window's corner may lie far outside the maps, so offsets wrap around.
#if WIDE
typedef unsigned long long Offset;
#else
typedef unsigned Offset;
#endif

union Shared {
  Tile<ROWS + COLUMNS, SLICE> slices[2];
  Packet<float> results[ROWS][COLUMNS / LANES + 1];
};

KERNEL {
  __shared__ Shared shared;
  const Index positions = words.at[POSITIONS], groups = words.at[GROUPS];
  const Index channels = words.at[CHANNELS], outputs = words.at[OUTPUTS];
  Index flat = blockIdx.x;
  const Index first_output = peel(flat, (outputs + COLUMNS - 1) / COLUMNS) * COLUMNS;
  const Index group = peel(flat, groups), first_position = flat * ROWS;
  const Index depth = (Index)words.at[TAPS] * channels, pitch = groups * channels;
  const Half* src = pointer<1>(words) + group * channels;
  const Half* weight = pointer<2>(words) + (group * outputs + first_output) * depth;
  const bool is_whole = has_whole_packets(src, 0, channels) && has_whole_packets(weight, 0, channels);

  // This thread fetches one packet of every AT_ONCE-th row.
  const int packet = threadIdx.x % SLICE, first_row = threadIdx.x / SLICE;
  Index corner[ROWS / AT_ONCE][RANK];
  Offset origin[ROWS / AT_ONCE];
  EACH(i, ROWS / AT_ONCE) {
    Index position = least(first_position + first_row + i * AT_ONCE, positions - 1);
    EACH(back, RANK) {
      const int axis = RANK - 1 - back;
      corner[i][axis] = peel(position, words.at[OUTPUT + axis]) * (Index)words.at[STRIDE + axis] - (Index)words.at[BEFORE + axis];
    }
    origin[i] = position;
    EACH(axis, RANK) origin[i] = origin[i] * (Offset)words.at[INPUT + axis] + corner[i][axis];
    origin[i] *= pitch;
  }

  // Each tap's channels are filled up to whole packets.
  const Index padded = (channels + LANES - 1) / LANES * LANES;
  Index channel = packet * LANES, tap = 0, step[RANK] = {};
  const auto fetch_slice = [&](auto& tile, bool is_whole) {
    for (; channel >= padded; channel -= padded, ++tap) {
      bool carries = true;
      EACH(back, RANK) {
        const int axis = RANK - 1 - back;
        step[axis] += carries;
        carries = step[axis] == (Index)words.at[SIZE + axis];
        if (carries) step[axis] = 0;
      }
    }
    const Index left = tap < (Index)words.at[TAPS] ? channels - channel : 0;
    Offset shift = 0, reach[RANK];
    EACH(axis, RANK) {
      reach[axis] = (Offset)step[axis] * (Offset)words.at[DILATION + axis];
      shift = shift * (Offset)words.at[INPUT + axis] + reach[axis];
    }
    shift = shift * pitch + channel;
    EACH(i, ROWS / AT_ONCE) {
      bool exists = true;
      EACH(axis, RANK) exists &= corner[i][axis] + reach[axis] < (Offset)words.at[INPUT + axis];
      fetch(tile.at(first_row + i * AT_ONCE, packet), src + (exists && left ? origin[i] + shift : 0), exists ? left : 0, is_whole);
    }
    EACH(i, COLUMNS / AT_ONCE) {
      const int row = first_row + i * AT_ONCE;
      const bool exists = left && first_output + row < outputs;
      fetch(tile.at(ROWS + row, packet), weight + (exists ? row * depth + tap * channels + channel : 0), exists ? left : 0, is_whole);
    }
    channel += SLICE * LANES;
  };

  Sums sums[2][COLUMNS / 16] = {};
  const Index slices = ((Index)words.at[TAPS] * (padded / LANES) + SLICE - 1) / SLICE;
  for (Index slice = -1; slice < slices; ++slice) {
    await_tiles();
    if (slice + 1 < slices) {
      auto& next = shared.slices[(slice + 1) & 1];
      is_whole ? fetch_slice(next, true) : fetch_slice(next, false);
    }
    if (slice < 0) continue;
    auto& tile = shared.slices[slice & 1];
    EACH(k, SLICE / 2) {
      const Factor left[2] = {tile.square(32 * warp(), k), tile.square(32 * warp() + 16, k)};
      EACH(n, COLUMNS / 16) {
        const Factor right = tile.square(ROWS + 16 * n, k);
        EACH(m, 2) multiply(sums[m][n], left[m], right);
      }
    }
  }

  // The sums pass through shared memory, so that a thread gets neighbours.
  __syncthreads();
  EACH(m, 2) EACH(n, COLUMNS / 16) EACH(i, 8) {
    const int column = 16 * n + column_of(i);
    shared.results[32 * warp() + 16 * m + row_of(i)][column / LANES].item[column % LANES] = sums[m][n].at[i];
  }
  __syncthreads();
  const Index output = first_output + packet * LANES, left = outputs - output;
  const Values bias = words.at[3] ? load(pointer<3>(words) + group * outputs + output, left) : Values{};
#pragma unroll 1
  for (int row = first_row; row < ROWS && first_position + row < positions; row += AT_ONCE) {
    const Index written = ((first_position + row) * groups + group) * outputs + output;
    const Packet<float> products = shared.results[row][packet];
    Values result = words.at[4] ? load(pointer<4>(words) + written, left) : Values{};
    EACH_LANE(lane) {
      const float total = products.item[lane] + bias.at[lane] + result.at[lane];
      result.at[lane] = FINISH(total, real(words, ALPHA), real(words, BETA));
    }
    store(pointer<0>(words) + written, left, result);
  }
}
