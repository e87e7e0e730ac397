// Turns group sizes, which stay on the device, into tiles.
#pragma once

#include <hip/hip_runtime.h>

#include <cassert>

#include "abi.h"

namespace moe_gemm {

constexpr int kThreads = 256;

__device__ inline int ceil_div(int a, int b) { return (unsigned(a) + b - 1) / unsigned(b); }

__device__ inline int ragged_extent(const MoeGemmProduct& p) { return p.ragged_k ? p.k : p.m; }

// Reads what this kernel never writes through the scalar cache, so that it stays in scalar
// registers, as the base of a buffer access must.
template <class T>
__device__ T uniform_load(const T* address) {
  return *(const __attribute__((address_space(4))) T*)address;
}

// One workgroup checks the sizes and fills `spans`. The last span starts where the groups end.
template <int TileM>
__device__ void find_spans(const MoeGemmProduct& p) {
  __shared__ int64_t rows_of[kThreads];
  __shared__ int tile_rows_of[kThreads];
  const int thread = threadIdx.x, share = ceil_div(p.groups, kThreads);
  const int first = min(thread * share, p.groups), last = min(first + share, p.groups);
  const int64_t extent = ragged_extent(p);
  const auto size_of = [&](int g) -> int64_t {
    return p.sizes_are_int64 ? static_cast<const int64_t*>(p.sizes)[g]
                             : static_cast<const int32_t*>(p.sizes)[g];
  };

  // A bad size counts as one row too many, so that the total tells every thread of it.
  int64_t rows = 0;
  unsigned tile_rows = 0;
  for (int g = first; g < last; ++g) {
    const int64_t size = size_of(g);
    const bool fits = size >= 0 && size <= extent - g * p.slab && (!p.slab || size <= p.slab);
    rows += fits ? size : extent + 1;
    tile_rows += ceil_div(size, TileM);
  }
  rows_of[thread] = rows;
  tile_rows_of[thread] = tile_rows;
  __syncthreads();

  int64_t total = 0;
  rows = tile_rows = 0;
  for (int other = 0; other < kThreads; ++other) {
    total += rows_of[other];
    rows += other < thread ? rows_of[other] : 0;
    tile_rows += other < thread ? tile_rows_of[other] : 0;
  }

  // The product that follows stays in bounds whether or not the assertion stops the stream first.
  const bool valid = total <= extent;
  for (int g = first; g < last; ++g) {
    const int size = valid ? size_of(g) : 0;
    const int start = p.slab ? g * p.slab : rows;
    p.spans[g] = valid ? MoeGemmSpan{start, size, int(tile_rows)} : MoeGemmSpan{};
    rows += size;
    tile_rows += ceil_div(size, TileM);
  }
  if (thread != kThreads - 1) return;
  const int end = p.slab ? p.groups * p.slab : rows;
  p.spans[p.groups] = valid ? MoeGemmSpan{end, 0, int(tile_rows)} : MoeGemmSpan{};
  if (p.slab) {
    assert(valid && "valid_rows must lie between 0 and the rows of a slab");
  } else {
    assert(valid && "group_sizes must not be negative or sum to more than the rows; "
                    "cumulative ends go in offsets=");
  }
}

// With no sizes, ragged rows are one group, and a ragged reduction is cut into slabs.
template <int TileM>
__device__ MoeGemmSpan span_of(const MoeGemmProduct& p, int group) {
  if (p.spans) {
    const MoeGemmSpan* span = p.spans + group;
    return {uniform_load(&span->start), uniform_load(&span->size),
            uniform_load(&span->tile_rows_before)};
  }
  const int extent = ragged_extent(p), start = min(group * p.slab, extent);
  return {start, min(p.slab, extent - start), group * ceil_div(p.slab, TileM)};
}

// The part of a group's product that one workgroup computes at a time.
struct Tile {
  int group;
  int start;        // of the group, along the ragged dimension
  int row, column;  // within the group
  int m, n, k;
};

template <int TileM, int TileN>
struct Schedule {
  // Tiles run down bands of this many tile rows, so that neighbours share operands in the cache.
  static constexpr unsigned kBand = 8;

  static __device__ unsigned count(const MoeGemmProduct& p) {
    const unsigned tile_rows = p.ragged_k ? p.groups * ceil_div(p.m, TileM)
                                          : span_of<TileM>(p, p.groups).tile_rows_before;
    return tile_rows * ceil_div(p.n, TileN);
  }

  static __device__ Tile tile(const MoeGemmProduct& p, unsigned index) {
    const unsigned across = ceil_div(p.n, TileN), tile_row = index / across;
    const int group = p.ragged_k ? tile_row / ceil_div(p.m, TileM) : group_with(p, tile_row);
    const MoeGemmSpan span = span_of<TileM>(p, group);
    const int m = p.ragged_k ? p.m : span.size;
    const unsigned down = ceil_div(m, TileM);
    index -= (p.ragged_k ? group * down : span.tile_rows_before) * across;

    const unsigned band_top = index / (kBand * across) * kBand;
    const unsigned height = min(kBand, down - band_top), in_band = index - band_top * across;
    const int row = (band_top + in_band % height) * TileM, column = in_band / height * TileN;
    return {group,
            span.start,
            row,
            column,
            min(m - row, TileM),
            min(p.n - column, TileN),
            p.ragged_k ? span.size : p.k};
  }

  // The last group that starts at or before this tile row, which passes over empty groups.
  static __device__ int group_with(const MoeGemmProduct& p, int tile_row) {
    int low = 0, high = p.groups;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (span_of<TileM>(p, middle).tile_rows_before <= tile_row ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace moe_gemm
