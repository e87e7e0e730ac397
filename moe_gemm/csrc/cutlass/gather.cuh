// Gathered rows, by cp.async from three warps. Eight threads copy a line, so a pass covers 12 tokens.
//
// Beside WGMMA, a warp issues an instruction only every five to ten cycles. Addresses are therefore
// made while it waits for a free stage, and the copies follow each other with nothing between.
#pragma once

#include "scheduler.cuh"

namespace moe {

struct Gather {
  static constexpr bool kA = kGathered == Operand::a;
  static constexpr int kTokens = kWgrad ? kDepth : kColumns;
  static constexpr int kPass = kGatherers / 8;
  static constexpr int kPasses = ceil_div(kTokens, kPass);
  static constexpr int kLines = kWgrad ? ceil_div(kA ? kRows : kColumns, kBlock) : kSlices;  // of a token, in a step
  static constexpr int kRun = kWgrad ? 1 : 8;  // steps that share their addresses, but for a constant

  Params const& p;
  Tile const& tile;
  uint4 const* rows[kPasses];
  uint32_t tokens[kPasses], coming[kPasses];

  static INLINE int line() { return (threadIdx.x - 32) / 8; }
  static INLINE int vector() { return threadIdx.x % 8; }

  INLINE int feature(int step) const {
    return (!kWgrad ? tile.k + step * kDepth : kA ? tile.m : tile.n) + vector() * 16 / sizeof(In);
  }

  // Lines past the end repeat the last token.
  INLINE void look_up(uint32_t first, uint32_t end) {
    CUTE_UNROLL
    for (int i = 0; i < kPasses; ++i) coming[i] = __ldg(p.gather + min(first + kPass * i + line(), end - 1));
  }

  INLINE void point(int pass, int step, uint32_t token) {
    uint8_t const* source = p.gathered + int64_t(feature(step)) * sizeof(In);
    asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(rows[pass]) : "r"(token), "r"(p.gathered_stride), "l"(source));
  }

  INLINE Gather(Params const& p, Tile const& tile) : p(p), tile(tile) {
    if constexpr (kWgrad) look_up(tile.start + vector() * kDepth, p.tokens);
    else look_up(tile.start + tile.n, tile.start + tile.n + tile.width);
  }

  // A gemm's tile keeps its tokens. A wgrad's steps along them, so it reads their indices far ahead:
  // each of a line's threads holds those of one step in eight.
  INLINE void before(int step) {
    if (kWgrad && step % 8 == 0) {
      CUTE_UNROLL
      for (int i = 0; i < kPasses; ++i) asm volatile("mov.b32 %0, %1;" : "=r"(tokens[i]) : "r"(coming[i]));
      if (step + 8 < tile.steps()) look_up(tile.start + (step + 8 + vector()) * uint32_t(kDepth), p.tokens);
    }
    CUTE_UNROLL
    for (int i = 0; i < kPasses; ++i)
      point(i, step, kWgrad ? __shfl_sync(kAllLanes, tokens[i], step % 8, 8) : coming[i]);
  }

  INLINE void copy(int step, int later, Stage& to) const {
    int const features = !kWgrad ? p.k : kA ? p.m : p.n;
    CUTE_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      if (kPass * (i + 1) > kTokens && kPass * i + line() >= kTokens) break;
      uint8_t* target = (kA ? to.a : to.b) + swizzled(kPass * (i % 2) + line(), vector()) + i / 2 * 2 * kPass * kLine;
      // Spare tokens get zeros, at no cost to L2. Only a wgrad sums them, and FP8 ping-pong would spill.
      constexpr bool kCopiesAll = kFp8 && kPingpong && !kWgrad;
      bool const needed = kCopiesAll || kPass * i < (kWgrad ? tile.depth - step * kDepth : tile.width) - line();
      CUTE_UNROLL
      for (int j = 0; j < kLines; ++j) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(rows[i][(later * kLines + j) * kLine / 16],
                                                           *reinterpret_cast<uint4*>(target + j * kTokens * kLine),
                                                           needed && feature(step) + j * kSlice < features);
      }
    }
  }
};

INLINE void gather(Params const& p) {
  TileQueue queue;
  Cursor<kStages> at;
  for (Tile tile = queue.pop(); tile.group >= 0; tile = queue.pop()) {
    Gather rows(p, tile);
    CUTE_NO_UNROLL
    for (int first = 0; first < tile.steps(); first += Gather::kRun) {
      rows.before(first);
      CUTE_UNROLL
      for (int later = 0; later < Gather::kRun && first + later < tile.steps(); ++later, at.next()) {
        control().empty[at.index].wait(at.phase ^ 1);
        rows.copy(first + later, later, stage(at.index));
        cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t const*>(control().full + at.index));
      }
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe
