// Tiles of float16 in shared memory, and their products on tensor cores. This needs sm_80.
// A warp multiplies squares of 16 by 16, of which each of its threads holds 8 elements.

struct Factor {
  unsigned pairs[4];
};

struct Sums {
  float at[8];
};

INLINE int warp() { return threadIdx.x / 32; }

// Where this thread's sums lie in their square.
INLINE int row_of(int sum) { return threadIdx.x % 32 / 4 + sum / 2 % 2 * 8; }
INLINE int column_of(int sum) { return threadIdx.x % 4 * 2 + sum % 2 + sum / 4 * 8; }

INLINE unsigned shared_address(const void* place) { return __cvta_generic_to_shared(place); }

template <int ROWS, int PACKETS>
struct Tile {
  // A column spreads over all banks: through a spare packet, or an order of its own in each row.
  static constexpr bool IS_SHUFFLED = PACKETS % 8 == 0;
  Packet<Half> packets[ROWS][PACKETS + !IS_SHUFFLED];

  INLINE Packet<Half>& at(int row, int packet) { return packets[row][IS_SHUFFLED ? packet ^ row % 8 : packet]; }

  // The packet of a square whose address this thread gives to its warp's load.
  INLINE const Packet<Half>* line_of(int row, int group) { return &at(row + threadIdx.x % 16, 2 * group + threadIdx.x % 32 / 16); }

  // Return the square that starts at `row`, in the given group of 16 columns.
  INLINE Factor square(int row, int group) {
    Factor f;
    const Packet<Half>* line = line_of(row, group);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(shared_address(line)) : "memory");
    return f;
  }

  INLINE Factor transposed_square(int row, int group) {
    Factor f;
    const Packet<Half>* line = line_of(row, group);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[2]), "=r"(f.pairs[1]), "=r"(f.pairs[3])
                 : "r"(shared_address(line)) : "memory");
    return f;
  }
};

// Whether rows that start at `first`, and at multiples of `pitch` from it, are whole packets.
INLINE bool has_whole_packets(const Half* first, long long pitch, long long width) {
  return (reinterpret_cast<unsigned long long>(first) / 2 | pitch | width) % LANES == 0;
}

// Start to copy neighbours, of which `left` exist. The other lanes get 0.
INLINE void fetch(Packet<Half>& to, const Half* from, Index left, bool is_whole) {
  if (is_whole) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
                 : : "r"(shared_address(&to)), "l"(from), "r"(left > 0 ? 16 : 0) : "memory");
  } else {
    Packet<Half> packet;
    EACH_LANE(lane) packet.item[lane] = lane < left ? from[lane] : 0;
    to = packet;
  }
}

// Wait until all that the block has fetched is there.
INLINE void await_tiles() {
  asm volatile("cp.async.wait_all;" : : : "memory");
  __syncthreads();
}

// sums += left @ right.T
INLINE void multiply(Sums& sums, const Factor& left, const Factor& right) {
  EACH(half, 2) {
    float* c = sums.at + 4 * half;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]),
          "r"(right.pairs[half]), "r"(right.pairs[half + 2]));
  }
}

INLINE Factor rounded(const Sums& sums) {
  Factor f;
  EACH(i, 4) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(f.pairs[i]) : "f"(sums.at[2 * i + 1]), "f"(sums.at[2 * i]));
  }
  return f;
}
