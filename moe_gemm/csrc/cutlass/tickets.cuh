// Hands out a gemm's tiles in order, to whichever cluster is ready.
//
// Tiles differ in width. Dealt out in advance, those that share operands would drift apart in time
// and lose them from L2. Which cluster computes a tile has no effect on the result.
#pragma once

#include "shared.cuh"

namespace moe {

// One for each stream and each captured graph (see driver.py). A launch leaves its counter at zero.
__device__ uint32_t counters[16384];

struct Tickets {
  uint32_t index = blockIdx.x / kCluster;  // of the current tile
  uint32_t drawn = 0;
  Cursor<kTicketSlots> at;

  static INLINE uint32_t clusters() { return gridDim.x / kCluster; }
  static INLINE bool counted(Params const& p) { return !kWgrad && kSplit == 1 && p.counter > 0; }

  // For the warp that loads, before each step: the round trips hide behind a tile's last steps.
  INLINE void request(Params const& p, int step, int steps) {
    if (!counted(p) || cluster_rank() > 0) return;
    // atomicAdd would be compiled to share its result with the warp, and so to wait for it here.
    if (step == max(0, steps - 4) && cute::elect_one_sync()) drawn = atomicInc(counters + p.counter, ~1u);
    if (step == steps - 1 && cute::elect_one_sync()) publish();
  }

  INLINE void publish() const {
    Barrier& full = control().ticket_full[at.index];
    uint32_t& slot = control().tickets[at.index];
    if constexpr (kCluster == 1) {
      slot = drawn;
      full.arrive();
    } else {
      CUTE_UNROLL
      for (uint32_t rank = 0; rank < kCluster; ++rank) {
        full.arrive_and_expect_tx(sizeof(slot), rank);
        cute::store_shared_remote(drawn, cute::cast_smem_ptr_to_uint(&slot), cute::cast_smem_ptr_to_uint(&full), rank);
      }
    }
  }

  INLINE void advance(Params const& p) {
    if (!counted(p)) {
      index += clusters();
      return;
    }
    control().ticket_full[at.index].wait(at.phase);
    index = clusters() + __shfl_sync(kAllLanes, control().tickets[at.index], 0);
    __syncwarp();  // every lane has read the slot before one of them writes it again
    at.next();
  }

  // Every tile draws one ticket, so the holder of the last knows that the counter is done with.
  INLINE void close(Params const& p, uint32_t tiles) const {
    if (counted(p) && cluster_rank() == 0 && threadIdx.x == 0 && index == clusters() + tiles - 1)
      counters[p.counter] = 0;
  }
};

}  // namespace moe
