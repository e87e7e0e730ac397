// Checks the group sizes, and zeroes the rows that are in no group.
#pragma once

#include "scheduler.cuh"

namespace moe {

// The work of the loading warpgroup's three spare warps.
INLINE void zero_tail(Params const& p) {
  if (!p.sizes || !p.zeroed_bytes) return;
  int64_t const total = p.grouped_rows();
  if (total < 0 || total == p.tokens) return;
  uint32_t const first = p.slab ? 0 : total;
  for (uint32_t row = first + blockIdx.x * 3 + warp() - 1; row < p.tokens; row += gridDim.x * 3) {
    if (p.slab && row % p.slab < p.size(row / p.slab)) continue;
    auto* vectors = reinterpret_cast<uint4*>(p.out_base + uint64_t(row) * p.out_stride);
    for (int i = lane(); i < p.zeroed_bytes / 16; i += 32) vectors[i] = uint4{};
  }
}

// An assertion is a function call, and ptxas serialises every WGMMA of a kernel that has one. So the
// product only clamps, and this one warp follows it when the sizes have not been checked before.
// It starts once the product has begun, and outlasts it: later work waits for this kernel alone.
extern "C" __global__ void moe_check_sizes(__grid_constant__ Params const p) {
  admit_next_kernel();
  bool const good = p.grouped_rows() >= 0;
  await_previous_kernel();
  if (good || lane() > 0) return;
  __assertfail(p.slab ? "valid_rows must lie between 0 and the rows of a slab"
                      : "group_sizes must be row counts: none negative, and their sum at most the number of rows "
                        "(pass cumulative ends as offsets=)",
               "moe_gemm", __LINE__, "grouped GEMM", 1);
}

}  // namespace moe
