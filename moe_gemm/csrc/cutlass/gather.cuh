// Gathered rows, by cp.async. Eight threads copy a line, so a pass of the warpgroup covers 16 tokens.
//
// A warp has only a few hundred cycles for a step. The copies are therefore straight-line
// code: with a branch or a constant to load between them, they take twice as long
// as the arithmetic.
#pragma once

#include "shared.cuh"

namespace moe {

// A gemm's tile keeps its tokens. A wgrad's steps along them, so it reads their indices far ahead:
// each of a line's eight threads holds those of one step.
struct Gather {
  static constexpr bool kA = kGathered == Operand::a;
  static constexpr int kPasses = (kWgrad ? kDepth : kColumns) / 16;
  static constexpr int kLines = kWgrad ? ceil_div(kA ? kRows : kColumns, kBlock) : kSlices;  // of a token, in a step
  uint32_t tokens[kPasses], coming[kPasses];

  static INLINE int line() { return threadIdx.x / 8; }

  INLINE void look_up(Params const& p, int first) {
    first += line() + (kWgrad ? threadIdx.x % 8 * kDepth : 0);
    CUTE_UNROLL
    for (int i = 0; i < kPasses; ++i) (kWgrad ? coming : tokens)[i] = __ldg(p.gather + min(uint32_t(first + 16 * i), p.tokens - 1u));
  }

  INLINE void begin(Params const& p, Tile const& tile) { look_up(p, tile.start + (kWgrad ? 0 : tile.n)); }

  INLINE void issue(Params const& p, Tile const& tile, int step, Stage& to) {
    if (kWgrad && step % 8 == 0) {
      CUTE_UNROLL
      for (int i = 0; i < kPasses; ++i) tokens[i] = coming[i];
    }
    int const feature = (!kWgrad ? tile.k + step * kDepth : kA ? tile.m : tile.n) + threadIdx.x % 8 * 16 / sizeof(In);
    int const features = !kWgrad ? p.k : kA ? p.m : p.n;
    int const count = (kWgrad ? tile.depth - step * kDepth : tile.width) - line();
    uint8_t const* source = p.gathered + int64_t(feature) * sizeof(In);
    uint8_t* target = (kA ? to.a : to.b) + swizzled(line(), threadIdx.x % 8);
    CUTE_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      uint32_t const token = kWgrad ? __shfl_sync(kAllLanes, tokens[i], step % 8, 8) : tokens[i];
      uint4 const* row;
      asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(row) : "r"(token), "r"(p.gathered_stride), "l"(source));
      CUTE_UNROLL
      for (int j = 0; j < kLines; ++j) {
        bool const inside = 16 * i < count && feature + j * kSlice < features;  // or else zeros
        auto* vector = reinterpret_cast<uint4*>(target + (j * kPasses + i) * 16 * kLine);
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(row[j * kLine / 16], *vector, inside);
      }
    }
    if (kWgrad && step % 8 == 0 && step + 8 < tile.steps()) look_up(p, tile.start + (step + 8) * kDepth);
  }
};

}  // namespace moe
