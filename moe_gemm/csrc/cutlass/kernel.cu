// A persistent, warp-specialised grouped GEMM for Hopper: one warpgroup loads and the others multiply.
#include "bounds.cuh"
#include "fused.cuh"
#include "gather.cuh"
#include "loader.cuh"
#include "split.cuh"

namespace moe {

constexpr int kLoaderRegisters = kGathered == Operand::none || (!kWgrad && kColumns <= 96) ? 40 : 56;
constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
constexpr int kMathRegisters = ((1 + kMultipliers) * kLaunchRegisters - kLoaderRegisters) / kMultipliers / 8 * 8;

INLINE void clear(Accumulator& d) {
  CUTE_UNROLL
  for (int i = 0; i < kOwnBlocks * kColumns / 2; ++i) (&d[0][0])[i] = 0;
}

INLINE void consume(Params const& p, int warpgroup) {
  TileQueue queue;
  Cursor<kStages> at;
  SplitSum split;
  Writer<kEpilogue> writer;
  Accumulator d;
  if (kPingpong && warpgroup == 1) pass_turn(warpgroup);
  for (int turn = 0;; turn ^= 1) {
    Tile const tile = queue.pop();
    if (tile.group < 0) break;
    if (kPingpong && turn != warpgroup) {
      at.skip(tile.steps());
      continue;
    }
    Affine affine;
    if constexpr (!kPingpong) affine.fetch(p, tile, warpgroup);
    // WGMMA can start a sum by itself, but only a clear frees the registers for the epilogue before.
    // Without one, CUDA 12's compiler also serialises the WGMMAs.
    if (!kDefers || __CUDACC_VER_MAJOR__ < 13) clear(d);
    if constexpr (kPingpong) await_turn(warpgroup);
    auto const meanwhile = [&] { writer.resume(p, warpgroup); };
    if ((kWgrad || kSplit > 1) && tile.depth == 0) {
      if constexpr (kPingpong) pass_turn(warpgroup);
      meanwhile();
      clear(d);
    } else {
      fitted_mainloop(d, tile, warpgroup, at, meanwhile);
    }
    if constexpr (kSplit > 1)
      if (!split.reduce(d)) continue;
    if constexpr (kPingpong) affine.fetch(p, tile, warpgroup);
    affine.apply(p, warpgroup, d);
    if (kCuts && tile.partial) store_fp32(p, tile, warpgroup, d, p.partial(tile.partial - 1), 4 * p.n, false);
    else writer.finish(p, tile, warpgroup, d);
  }
  writer.close(p, warpgroup);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) CLUSTER KERNEL_NAME(__grid_constant__ Params const p) {
  if (threadIdx.x == 0) init_barriers();
  if (threadIdx.x == 32) {
    if (kGathered != Operand::a) cute::prefetch_tma_descriptor(reinterpret_cast<cute::TmaDescriptor const*>(&p.a));
    if (kGathered != Operand::b) cute::prefetch_tma_descriptor(reinterpret_cast<cute::TmaDescriptor const*>(&p.b));
  }
  await_previous_kernel();  // which the launch overlaps
  if constexpr (kWgrad) RaggedReduction::sort(p);
  if constexpr (kCluster > 1) cute::cluster_sync();
  else __syncthreads();

  // Through a shuffle, the compiler knows that a warp agrees on these.
  int const warp_index = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp_index < 4) {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (warp_index > 0) {
      if constexpr (kGathered != Operand::none) gather(p);
      if constexpr (!kWgrad) zero_tail(p);
    } else {
      schedule_and_load(p);
      admit_next_kernel();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    consume(p, warp_index / 4 - 1);
  }

  // No block may leave while another can still reach its shared memory.
  if constexpr (kCluster > 1) {
    __syncwarp();
    cute::cluster_sync();
  }
}

}  // namespace moe
