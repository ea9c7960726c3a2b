// Turn dense (batch, columns, rows) into dense (batch, rows, columns), through a tile in shared
// memory so that reads and writes both coalesce.
// Words: dst, src; rows, columns.

constexpr int TILE = 32;

KERNEL {
  __shared__ Item tile[TILE][TILE + 1];  // The spare column spreads a column over all banks.
  const Index rows = words.at[2], columns = words.at[3];
  Index flat = blockIdx.x;
  const Index column = peel(flat, (columns + TILE - 1) / TILE) * TILE;
  const Index row = peel(flat, (rows + TILE - 1) / TILE) * TILE;
  Item* dst = pointer<0>(words) + flat * rows * columns;
  const Item* src = pointer<1>(words) + flat * rows * columns;
  const int x = threadIdx.x % TILE;

  for (int y = threadIdx.x / TILE; y < TILE; y += BLOCK / TILE)
    if (column + y < columns && row + x < rows) tile[y][x] = src[(column + y) * rows + row + x];
  __syncthreads();
  for (int y = threadIdx.x / TILE; y < TILE; y += BLOCK / TILE)
    if (row + y < rows && column + x < columns) dst[(row + y) * columns + column + x] = tile[x][y];
}
