// The kernel's argument, and a unit of its work.
#pragma once

#include "policy.cuh"

namespace moe {

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

// A ragged map has the dimensions (feature, row, end, wrap). Row and end have the tensor's stride s,
// and there are kRagged rows. Wrap has the stride 2^34 - s, so that at kRagged it takes kRagged rows
// off the address, modulo 2^64. Row kRagged - n therefore begins the n rows before `end`, and the
// hardware's bounds check cuts off the rest of the box. (A shifted base would be simpler, but TMA
// touches the base for what is out of bounds.)
constexpr int kRagged = 1 << 30;

// kernels/cutlass/launch.py packs this.
struct Params {
  TensorMap a, b, out;
  TensorMap int4[2];  // scales and zero points

  void const* sizes;  // null: one group of all rows
  uint8_t* out_base;
  Out const* bias;
  float const* row_scale;  // [groups, m]; null stands for ones
  float const* column_scale;  // by token, or [groups, n] in a wgrad
  int const* gather;
  uint8_t const* gathered;
  int const* a_members;  // where each group's operand lies, if the groups are scattered
  int const* b_members;
  uint8_t* h;
  uint8_t* weighted;
  float const* row_weights;
  float* dots;
  union {
    int64_t counter;  // which one hands out a gemm's tiles; 0: they are dealt out in turn
    float* partials;  // a wgrad's [most_parts, m, n]; see parts.cuh
  };

  // In bytes.
  int64_t out_group_stride;
  uint32_t out_stride, gathered_stride, h_stride, weighted_stride;

  int groups, tokens, slab;
  int m, n, k;  // n only in a wgrad, k only in a gemm
  int band;  // the most column tiles that run side by side
  bool wide_sizes, accumulate;
  bool streams_weights;  // they replace each other in L2, and leave the rest of it alone
  int zeroed_bytes;  // of each row of out that belongs to no group
  float alpha, limit, up_offset;
  int most_parts;

  INLINE float* partial(int index) const { return partials + int64_t(index) * m * n; }

  INLINE int64_t raw_size(int group) const {
    if (!sizes) return tokens;
    return wide_sizes ? __ldg(static_cast<long long const*>(sizes) + group)
                      : __ldg(static_cast<int const*>(sizes) + group);
  }

  // Clamped, so that bad sizes stay in bounds until the assertion stops the GPU.
  INLINE uint32_t size(int group) const {
    int64_t const raw = raw_size(group), most = slab ? slab : tokens;
    return raw < 0 ? 0 : raw < most ? raw : most;
  }

  // The rows in groups, or -1 if a size is out of range. For a whole warp.
  INLINE int64_t grouped_rows() const {
    int64_t total = 0;
    bool bad = false;
#pragma unroll 4
    for (int g = lane(); g < groups; g += 32) {
      bad |= raw_size(g) != size(g);
      total += size(g);
    }
    total = warp_sum(total);
    return __any_sync(kAllLanes, bad) || total > tokens ? -1 : total;
  }
};

static_assert(sizeof(Params) == 832);

struct alignas(16) Tile {
  int group;  // negative: no more work
  int start;  // the group's first token
  int m, n, k;  // where the tile begins; tokens count from `start`
  int width, depth;
  int partial;  // counted from 1: the one that a part of a wgrad's group goes to

  INLINE int steps() const { return ceil_div(depth, kDepth); }

  // The first row of A in one of the tile's blocks.
  INLINE int block_row(Params const& p, int block) const {
    constexpr int kHalf = kPairsHalves ? kBlocks / 2 : kBlocks;
    return m + block % kHalf * kBlock + block / kHalf * (p.m / 2);
  }
};

}  // namespace moe
