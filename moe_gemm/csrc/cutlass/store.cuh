// The plain epilogues: scales and bias, then a 16-bit store by TMA or an fp32 one from registers.
#pragma once

#include "mainloop.cuh"

namespace moe {

INLINE int first_own_block(int warpgroup) { return kPingpong ? 0 : warpgroup * kOwnBlocks; }

// FP8's scales and the bias. They are fetched before the mainloop, which hides the latency, except in
// ping-pong, which has time to spare but no registers.
struct Affine {
  static constexpr int kColumnLoads = ceil_div(kColumns, kWarpgroup);
  static constexpr bool kScalesAddBias = kFp8 && !kWgrad && kOwnBlocks < 4;  // whichever does not spill
  float row_scale[kOwnBlocks][2], column_scale[kColumnLoads];
  Out bias[kOwnBlocks][2];

  INLINE void fetch(Params const& p, Tile const& tile, int warpgroup) {
    CUTE_UNROLL
    for (int i = 0; i < 2 * kOwnBlocks; ++i) {
      int const row = tile.block_row(p, first_own_block(warpgroup) + i / 2) + 16 * warp() + lane() / 4 + i % 2 * 8;
      int64_t const at = int64_t(tile.group) * p.m + min(row, p.m - 1);
      if constexpr (kFp8) row_scale[i / 2][i % 2] = p.row_scale ? __ldg(p.row_scale + at) : 1;
      if constexpr (!kWgrad)
        if (p.bias) bias[i / 2][i % 2] = p.bias[at];
    }
    CUTE_UNROLL
    for (int i = 0; i < kColumnLoads; ++i) {
      int const column = i * kWarpgroup + threadIdx.x % kWarpgroup;
      int64_t const at = (kWgrad ? int64_t(tile.group) * p.n : tile.start) + tile.n + column;
      column_scale[i] = kFp8 && column < tile.width
                            ? __ldg(p.column_scale + (kGathered == Operand::b ? __ldg(p.gather + at) : at))
                            : 0;
    }
  }

  INLINE void apply(Params const& p, int warpgroup, Accumulator& d) const {
    if constexpr (kFp8) {
      float* shared = control().column_scale[warpgroup];
      sync_warpgroup(warpgroup);
      CUTE_UNROLL
      for (int i = 0; i < kColumnLoads; ++i) {
        int const column = i * kWarpgroup + threadIdx.x % kWarpgroup;
        if (column < kColumns) shared[column] = column_scale[i];
      }
      sync_warpgroup(warpgroup);
      CUTE_UNROLL
      for (int j = 0; j < kColumns / 8; ++j) {
        float2 const scale = reinterpret_cast<float2 const*>(shared)[4 * j + lane() % 4];
        CUTE_UNROLL
        for (int i = 0; i < 4 * kOwnBlocks; ++i) {
          float& value = d[i / 4][4 * j + i % 4];
          value = value * row_scale[i / 4][i % 4 / 2] * (i % 2 ? scale.y : scale.x);
          if constexpr (kScalesAddBias) value += p.bias ? float(bias[i / 4][i % 4 / 2]) : -0.f;
        }
      }
    }
    if (!kWgrad && !kScalesAddBias && p.bias) {
      CUTE_UNROLL
      for (int block = 0; block < kOwnBlocks; ++block) {
        CUTE_UNROLL
        for (int i = 0; i < kColumns / 2; ++i) d[block][i] += float(bias[block][i % 4 / 2]);
      }
    }
  }
};

// The accumulator rounded to the output's type, in half the registers.
struct Rounded {
  uint32_t pairs[kOwnBlocks][kColumns / 4];

  INLINE void round(Accumulator const& d) {
    CUTE_UNROLL
    for (int block = 0; block < kOwnBlocks; ++block) {
      CUTE_UNROLL
      for (int i = 0; i < kColumns / 4; ++i) pairs[block][i] = pack<Out>(d[block][2 * i], d[block][2 * i + 1]);
    }
  }

  // Writes `count` columns of a block as swizzled lines in the output's order: a gemm's lines are tokens.
  INLINE void stage(int block, int first, int count, uint8_t* lines) const {
    using Store = cute::conditional_t<kWgrad, cute::SM90_U32x4_STSM_N, cute::SM90_U16x8_STSM_T>;
    int const lower = lane() / 8 % 2, right = lane() / 16;
    CUTE_UNROLL
    for (int i = 0; i < count / 16; ++i) {
      if (first + 16 * i >= kColumns) break;
      uint32_t const* from = pairs[block] + first / 4 + 4 * i;
      int const offset = kWgrad ? swizzled(16 * warp() + 8 * lower + lane() % 8, 2 * i + right)
                                : swizzled(8 * right + lane() % 8, 2 * warp() + lower) + 16 * i * kLine;
      Store::copy(from[0], from[1], from[2], from[3], *reinterpret_cast<cute::uint128_t*>(lines + offset));
    }
  }
};

// An epilogue has `finish`, after a tile's mainloop, `resume`, during the next one's, and `close`.
template <Epilogue>
struct Writer;

template <>
struct Writer<Epilogue::store> {
  // Units that find no free slot wait in registers until the next mainloop is under way, so that
  // the tensor cores do not wait for memory. Ping-pong has no need, and some MMAs no room.
  static constexpr int kAtOnce = kDefers ? kUnitSlots : kUnits;

  Rounded rounded;
  int slot = 0;
  int group, m, n, width = 0;  // of the tile in `rounded`

  template <int kFirst, int kEnd>
  INLINE void write(Params const& p, int warpgroup) {
    bool const issues = threadIdx.x % kWarpgroup == 0;
    CUTE_UNROLL
    for (int unit = kFirst; unit < kEnd; ++unit) {
      int const block = unit % kOwnBlocks, column = unit / kOwnBlocks * kBlock;
      if (column >= width) break;
      uint8_t* lines = staging(warpgroup) + slot * kBlockBytes;
      slot = slot + 1 == kUnitSlots ? 0 : slot + 1;
      if (issues) cute::tma_store_wait<kUnitSlots - 1>();
      sync_warpgroup(warpgroup);
      rounded.stage(block, column, kBlock, lines);
      cute::tma_store_fence();
      sync_warpgroup(warpgroup);
      if (issues) {
        int const row = m + block * kBlock;
        if constexpr (kWgrad) cute::SM90_TMA_STORE::copy(&p.out, lines, n + column, row, group);
        else cute::SM90_TMA_STORE::copy(&p.out, lines, row, kRagged - width + column, n + width, kRagged);
        cute::tma_store_arrive();
      }
      __syncwarp();
    }
  }

  INLINE void finish(Params const& p, Tile const& tile, int warpgroup, Accumulator const& d) {
    group = tile.group;
    m = tile.m + first_own_block(warpgroup) * kBlock;
    n = tile.n + (kWgrad ? 0 : tile.start);
    width = tile.width;
    rounded.round(d);
    write<0, kAtOnce>(p, warpgroup);
  }

  INLINE void resume(Params const& p, int warpgroup) {
    write<kAtOnce, kUnits>(p, warpgroup);
    width = 0;
  }

  INLINE void close(Params const& p, int warpgroup) {
    resume(p, warpgroup);
    cute::tma_store_wait<0>();
  }
};

struct FinishesAtOnce {
  INLINE void resume(Params const&, int) {}
  INLINE void close(Params const&, int) {}
};

INLINE void store_fp32(Params const& p, Tile const& tile, int warpgroup, Accumulator const& d, void* matrix,
                       uint32_t stride, bool accumulate) {
  CUTE_UNROLL
  for (int i = 0; i < 2 * kOwnBlocks; ++i) {
    int const row = tile.m + (first_own_block(warpgroup) + i / 2) * kBlock + 16 * warp() + lane() / 4 + i % 2 * 8;
    if (row >= p.m) continue;
    uint8_t* line = static_cast<uint8_t*>(matrix) + uint64_t(row) * stride;
    float* target = reinterpret_cast<float*>(line) + tile.n + lane() % 4 * 2;
    CUTE_UNROLL
    for (int j = 0; j < kColumns / 8; ++j) {
      if (8 * j >= tile.width) break;
      float const* v = d[i / 2] + 4 * j + i % 2 * 2;
      // L2 adds without a round trip. Each element has one writer, so the sum is repeatable.
      if (accumulate) asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target + 8 * j), "f"(v[0]), "f"(v[1]));
      else *reinterpret_cast<float2*>(target + 8 * j) = {v[0], v[1]};
    }
  }
}

template <>
struct Writer<Epilogue::fp32> : FinishesAtOnce {
  INLINE void finish(Params const& p, Tile const& tile, int warpgroup, Accumulator const& d) {
    if (p.accumulate && tile.depth == 0) return;
    store_fp32(p, tile, warpgroup, d, p.out_base + tile.group * p.out_group_stride, p.out_stride, p.accumulate);
  }
};

}  // namespace moe
