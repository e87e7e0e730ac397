// Cuts a wgrad's longest groups into parts, when whole ones would leave thread blocks idle.
//
// Each part's sum goes to an fp32 matrix of `partials`, and a second kernel adds a group's in order.
// The cut depends only on the sizes and the launch, so every thread block finds the same one.
#pragma once

#include "pairs.cuh"
#include "shared.cuh"

namespace moe {

constexpr bool kCuts = kTransposedB;  // FP8 is for wide weights, whose tiles fill the GPU
constexpr uint32_t kUncut = ~0u;

// In rows that one tile could reduce meanwhile. tiles.py has the same two.
constexpr uint32_t kLeastPartRows = 512;
constexpr float kPartialTileRows = 9;  // each thread block's share of writing and adding one

struct Cut {
  int group, first, parts;
};

// After the partials, the first kernel leaves the second a count and that many cuts.
INLINE int& cut_count(Params const& p) { return *reinterpret_cast<int*>(p.partial(p.most_parts)); }
INLINE Cut* cuts(Params const& p) { return reinterpret_cast<Cut*>(&cut_count(p) + 1); }

// For a whole warp. Lane i estimates the time with the longest group in i + 1 parts, and the best wins.
INLINE uint32_t longest_part(Params const& p, uint32_t group_tiles, uint32_t clusters) {
  if (!kCuts || !p.most_parts) return kUncut;
  uint32_t const longest = p.size(control().order[0]);
  float const share = float(group_tiles) / clusters, even = p.grouped_rows() * share;
  if (longest < 2 * kLeastPartRows || 2 * longest < even) return kUncut;

  uint32_t const rows = lane() ? ceil_div<uint32_t>(longest, lane() + 1) : kUncut;
  uint32_t pieces = 0, partials = 0;
  float time = even;
  for (int rank = 0; rank < min(p.groups, p.most_parts); ++rank) {
    uint32_t const size = p.size(control().order[rank]);
    if (size < kLeastPartRows) break;
    uint32_t const parts = (size - 1) / rows + 1;
    pieces += parts;
    partials += parts > 1 ? parts : 0;
    // Some thread block gets this many of the tiles so far, and few of them are shorter.
    time = fmaxf(time, ceil_div(pieces * group_tiles, clusters) * __fdividef(size, parts));
  }
  if (lane()) time = 1.1f * time + kPartialTileRows * partials * group_tiles * kCluster;  // a close call stays whole
  bool const fits = partials <= p.most_parts && rows >= kLeastPartRows;
  uint32_t const key = fits ? __float_as_uint(time) / 32 * 32 + lane() : ~0u;
  return __shfl_sync(kAllLanes, rows, __reduce_min_sync(kAllLanes, key) % 32);
}

// Walks through the groups, longest first. A piece is a part, or a whole group.
struct Pieces {
  uint32_t part_rows;
  uint32_t passed_groups = 0, passed_parts = 0;  // of those that are cut, which come first
  uint32_t parts;  // of the next group

  INLINE Pieces(Params const& p, uint32_t part_rows) : part_rows(part_rows) { count_parts(p); }

  INLINE void count_parts(Params const& p) {
    bool const may_cut = part_rows != kUncut && passed_groups < p.groups;
    parts = may_cut ? ceil_div(p.size(control().order[passed_groups]), part_rows) : 1;
  }

  // The rank of the piece's group. Pieces must be asked for in order.
  INLINE uint32_t rank_of(Params const& p, uint32_t piece) {
    for (; parts > 1 && piece >= passed_parts + parts; count_parts(p)) {
      if (blockIdx.x == 0 && lane() == 0)
        cuts(p)[passed_groups] = {control().order[passed_groups], int(passed_parts), int(parts)};
      passed_parts += parts;
      ++passed_groups;
    }
    return passed_groups + (parts > 1 ? 0 : piece - passed_parts);
  }

  // Narrows a tile of the whole group to the piece that `rank_of` was last given.
  INLINE void narrow(uint32_t piece, Tile& tile) const {
    if (parts <= 1) return;
    uint32_t const each = ceil_div<uint32_t>(tile.depth, parts * kDepth) * kDepth;
    int const before = min((piece - passed_parts) * each, uint32_t(tile.depth));
    tile.start += before;
    tile.depth = min(int(each), tile.depth - before);
    tile.partial = piece + 1;
  }

  // After a piece past the last has been asked for.
  INLINE void close(Params const& p) const {
    if (kCuts && p.most_parts && blockIdx.x == 0 && lane() == 0) cut_count(p) = passed_groups;
  }
};

// Launched after each wgrad that has room for partials. Most often nothing was cut.
extern "C" __global__ void __launch_bounds__(1024, 1) moe_add_parts(__grid_constant__ Params const p) {
  if constexpr (kCuts) {
    await_previous_kernel();
    admit_next_kernel();
    uint32_t const across = p.n / 4, vectors = p.m * across, end = cut_count(p) * vectors;
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < end; i += gridDim.x * blockDim.x) {
      auto const [group, first, parts] = cuts(p)[i / vectors];
      uint32_t const at = i % vectors;
      uint8_t* line = p.out_base + group * p.out_group_stride + uint64_t(at / across) * p.out_stride;
      float4 sum{};
      auto const add = [&](float4 v) { sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w}; };
#pragma unroll 4
      for (int part = first; part < first + parts; ++part) add(__ldcg(reinterpret_cast<float4*>(p.partial(part)) + at));
      if constexpr (kEpilogue == Epilogue::fp32) {
        float4& target = reinterpret_cast<float4*>(line)[at % across];
        if (p.accumulate) add(target);
        target = sum;
      } else {
        reinterpret_cast<uint2*>(line)[at % across] = {pack<Out>(sum.x, sum.y), pack<Out>(sum.z, sum.w)};
      }
    }
  }
}

}  // namespace moe
