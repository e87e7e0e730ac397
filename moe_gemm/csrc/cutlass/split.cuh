// Adds up a reduction that a cluster has split, always in the same order.
#pragma once

#include "mainloop.cuh"
#include "scheduler.cuh"

namespace moe {

struct SplitSum {
  uint32_t phase = 0;

  static INLINE void order_memory() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

  // Returns whether this thread block holds the sum.
  INLINE bool reduce(Accumulator& d) {
    constexpr int kVectors = sizeof(Accumulator) / sizeof(float4);
    Control& c = control();
    float* values = &d[0][0];
    float4* own = partials() + threadIdx.x - kWarpgroup;
    phase ^= 1;
    if (cluster_rank() > 0) {
      c.partial_empty.wait(phase);
      CUTE_UNROLL
      for (int i = 0; i < kVectors; ++i)
        own[i * kTeam] = {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
      order_memory();
      c.partial_full.arrive(0u, true);
      return false;
    }
    c.partial_full.wait(phase ^ 1);
    order_memory();
    CUTE_UNROLL
    for (int rank = 1; rank < kSplit; ++rank) {
      auto const* theirs = static_cast<float4 const*>(__cluster_map_shared_rank(own, rank));
      CUTE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        float4 const v = theirs[i * kTeam];
        values[4 * i] += v.x, values[4 * i + 1] += v.y, values[4 * i + 2] += v.z, values[4 * i + 3] += v.w;
      }
    }
    order_memory();
    CUTE_UNROLL
    for (uint32_t rank = 1; rank < kSplit; ++rank) c.partial_empty.arrive(rank, true);
    return true;
  }
};

}  // namespace moe
