// Which tiles a thread block computes. Group sizes are read here, on the device, by a whole warp.
#pragma once

#include "parts.cuh"
#include "tickets.cuh"

namespace moe {

constexpr int kRowSharers = kShared == Operand::b ? 2 : 1;
constexpr int kColumnSharers = kShared == Operand::a ? 2 : 1;

INLINE uint32_t row_tiles(Params const& p) { return ceil_div(p.m, kRows * kRowSharers); }
INLINE uint32_t column_tiles(uint32_t columns) { return ceil_div<uint32_t>(columns, kColumns * kColumnSharers); }

// Sets the tile's m, and returns its column. Tiles that run together cover a band of columns and a
// few rows, whose operands stay in L2. Bands are equal: a narrow last one would wait for memory.
INLINE uint32_t place(Params const& p, uint32_t index, uint32_t columns, Tile& tile) {
  uint32_t band = ceil_div(columns, ceil_div<uint32_t>(columns, p.band));
  uint32_t const first = index / (band * row_tiles(p)) * band;
  index -= first * row_tiles(p);
  band = min(band, columns - first);
  tile.m = (index / band * kRowSharers + cluster_rank() % kRowSharers) * kRowStep;
  return (first + index % band) * kColumnSharers + cluster_rank() % kColumnSharers;
}

// gemm: groups have ragged rows. The warp walks through them 32 at a time, one to a lane.
struct RaggedRows {
  int first_group = -32;
  uint32_t size = 0, token_end = 0, tile_end = 0;

  INLINE explicit RaggedRows(Params const&) {}

  static INLINE uint32_t last(uint32_t value) { return __shfl_sync(kAllLanes, value, 31); }

  static INLINE uint32_t running_sum(uint32_t value, uint32_t most) {
    CUTE_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      uint32_t const before = __shfl_up_sync(kAllLanes, value, distance);
      if (lane() >= distance) value = min(value + before, most);
    }
    return value;
  }

  INLINE void read_groups(Params const& p) {
    int const group = first_group + lane();
    size = group < p.groups ? p.size(group) : 0;
    if (p.slab) {
      token_end = group * uint32_t(p.slab) + size;
    } else {
      uint32_t const start = last(token_end);
      token_end = min(start + running_sum(size, p.tokens), uint32_t(p.tokens));
      uint32_t const before = __shfl_up_sync(kAllLanes, token_end, 1);
      size = token_end - (lane() ? before : start);
    }
    tile_end = last(tile_end) + running_sum(column_tiles(size) * row_tiles(p), ~0u);
  }

  INLINE void close(Params const& p, Tickets const& tickets) const { tickets.close(p, last(tile_end)); }

  INLINE Tile find(Params const& p, Tickets const& tickets) {
    uint32_t const index = tickets.index;
    Tile tile{-1};
    while (index >= last(tile_end)) {
      if ((first_group += 32) >= p.groups) return tile;
      read_groups(p);
    }
    int const owner = __popc(__ballot_sync(kAllLanes, index >= tile_end));
    uint32_t const tokens = __shfl_sync(kAllLanes, size, owner), columns = column_tiles(tokens);
    uint32_t const first_tile = __shfl_sync(kAllLanes, tile_end, owner) - columns * row_tiles(p);
    tile.group = first_group + owner;
    tile.start = __shfl_sync(kAllLanes, token_end, owner) - tokens;

    // A group's tiles are about equally wide, since a narrow one would wait for its weights.
    uint32_t const column = place(p, index - first_tile, columns, tile), units = ceil_div<uint32_t>(tokens, kWidthStep);
    uint32_t const each = units / (columns * kColumnSharers), wider = units % (columns * kColumnSharers);
    tile.n = min((column * each + min(column, wider)) * kWidthStep, tokens);
    tile.width = min((each + (column < wider)) * kWidthStep, tokens - tile.n);

    int const share = ceil_div(p.k, kSplit * kDepth) * kDepth;
    tile.k = cluster_rank() % kSplit * share;
    tile.depth = max(0, min(share, p.k - tile.k));
    return tile;
  }
};

// wgrad: groups have ragged reductions, so tiles differ in cost. They are dealt out longest first,
// back and forth: that evens out the totals, and keeps the blocks in step.
struct RaggedReduction {
  uint32_t run_start = 0;  // the first token of this lane's run of groups
  Pieces pieces;

  INLINE explicit RaggedReduction(Params const& p)
      : pieces(p, longest_part(p, column_tiles(p.n) * row_tiles(p), Tickets::clusters())) {
    for (int first = 0; first + 32 < p.groups; first += 32) {
      uint32_t const rows = rows_from(p, first, p.groups);
      if (first >> run_shift(p) < lane()) run_start += rows;
    }
  }

  // For the whole thread block, before its first barrier.
  static INLINE void sort(Params const& p) {
    if (p.groups > kSortedGroups) return;
    auto* keys = reinterpret_cast<uint32_t*>(staging(0));
    for (int g = threadIdx.x; g < p.groups; g += kThreads)
      keys[g] = min(p.size(g), ~0u / kSortedGroups) * kSortedGroups + g;
    __syncthreads();
    for (int g = threadIdx.x; g < p.groups; g += kThreads) {
      int rank = 0;
      for (int other = 0; other < p.groups; ++other) rank += keys[other] > keys[g];
      control().order[rank] = g;
    }
  }

  // A run is a multiple of 32 groups, and there are at most 32 runs.
  static INLINE int run_shift(Params const& p) { return 27 - __clz(max(p.groups - 1, 1023)); }

  // Only bad sizes can make these sums wrap, and the start stays in bounds even then.
  static INLINE uint32_t rows_from(Params const& p, int first, int end) {
    return __reduce_add_sync(kAllLanes, first + lane() < end ? p.size(first + lane()) : 0);
  }

  INLINE int start_of(Params const& p, int group) const {
    if (p.slab) return group * p.slab;
    int const run = group >> run_shift(p);
    uint32_t start = __shfl_sync(kAllLanes, run_start, run);
    CUTE_NO_UNROLL
    for (int first = run << run_shift(p); first < group; first += 32) start += rows_from(p, first, group);
    return min(start, uint32_t(p.tokens));
  }

  INLINE void close(Params const& p, Tickets const&) const { pieces.close(p); }

  INLINE Tile find(Params const& p, Tickets const& tickets) {
    uint32_t const back = tickets.clusters() - 1 - 2 * (blockIdx.x / kCluster);
    uint32_t const index = tickets.index + tickets.index / tickets.clusters() % 2 * back;
    uint32_t const columns = column_tiles(p.n), tiles = columns * row_tiles(p), piece = index / tiles;
    uint32_t const rank = pieces.rank_of(p, piece);
    Tile tile{-1};
    if (rank >= p.groups) return tile;
    tile.group = p.groups > kSortedGroups ? rank : control().order[rank];
    tile.start = start_of(p, tile.group);
    tile.depth = min(int(p.size(tile.group)), p.tokens - tile.start);
    pieces.narrow(piece, tile);
    tile.n = place(p, index - piece * tiles, columns, tile) * kColumns;
    tile.width = max(0, min(kColumns, p.n - tile.n));
    return tile;
  }
};

using Scheduler = cute::conditional_t<kWgrad, RaggedReduction, RaggedRows>;

// Passes tiles from the scheduling warp to the arithmetic warps.
struct TileQueue {
  Cursor<kTileSlots> at;

  INLINE void push(Tile const& tile) {
    Control& c = control();
    c.tile_empty[at.index].wait(at.phase ^ 1);
    if (lane() == 0) {
      c.tiles[at.index] = tile;
      c.tile_full[at.index].arrive();
    }
    at.next();
  }

  INLINE Tile pop() {
    Control& c = control();
    c.tile_full[at.index].wait(at.phase);
    Tile const tile = c.tiles[at.index];
    c.tile_empty[at.index].arrive();
    at.next();
    return tile;
  }
};

}  // namespace moe
