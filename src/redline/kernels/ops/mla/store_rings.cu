// Copies a step's rows into up to three rings, with one block for each ring and TOKENS tokens.
//
//   TOKENS     1, or more in a prompt, most of whose rows a later one replaces
//   SNAPSHOTS  instead, one block for each snapshot and ring copies that ring to the snapshot
#include "cache_rows.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
store_rings(Tokens tokens, RowRing first, RowRing second, RowRing third, int rings,
            const int* snapshots, const int* snapshot_count) {
  pdl_release();
  constexpr int TEAM = THREADS / TOKENS;
  const int index = blockIdx.x / rings * TOKENS + threadIdx.x / TEAM, kind = blockIdx.x % rings;
  const RowRing ring = kind == 0 ? first : kind == 1 ? second : third;
  if (index >= load_fresh(SNAPSHOTS ? snapshot_count : tokens.count))
    return blockIdx.x ? void() : pdl_wait();
  if (SNAPSHOTS) {
    pdl_wait();
    const int row = load_fresh(snapshots + 3 * index), end = load_fresh(snapshots + 3 * index + 1);
    const int table = load_fresh(snapshots + 3 * index + 2);
    if (tokens.find(row, end - 1) < 0) return;
    for (int at = max(end - ring.slots, 0) + threadIdx.x / 32; at < end; at += THREADS / 32)
      copy_row(ring.slot(table, at), ring.recent(tokens, row, at), ring.row_bytes, threadIdx.x % 32,
               32);
    return;
  }
  const int row = load_fresh(tokens.rows + index), position = load_fresh(tokens.positions + index);
  u8* to = ring.slot(row, position);
  const bool last_writer = tokens.find(row, position + ring.slots) < 0;
  pdl_wait();
  if (last_writer)
    copy_row(to, ring.fresh + (size_t)index * ring.fresh_pitch, ring.row_bytes, threadIdx.x % TEAM,
             TEAM);
}
