// The closed sets of compile-time policies, and what follows from them.
//
// A translation unit is one variant: the host supplies "variant.h" (see kernels/cutlass/variant.py).
//
// A tile is kRows x kColumns of D = A B^T. In a gemm, A is the weight and the columns are tokens:
// WGMMA's N steps finely, so a tile can be as wide as its share of a group and little is padded.
// In a wgrad, A is dy, B is x, and the reduction runs over a group's tokens.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#define INLINE __device__ __forceinline__

namespace moe {

using bf16 = cutlass::bfloat16_t;
using fp16 = cutlass::half_t;
using fp8 = cutlass::float_e4m3_t;
using fp32 = float;
using cute::int64_t;
using cute::uint16_t;
using cute::uint32_t;
using cute::uint64_t;
using cute::uint8_t;

enum class Product { gemm, wgrad };
enum class Mma { direct, promoted, int4 };  // promoted: FP8 partial sums move to fp32 at each step
enum class Operand { none, a, b };
enum class Epilogue { store, fp32, activate, activate_backward };
enum class Function { silu, gelu, gelu_tanh, relu, relu2 };
enum class Gate { none, halves, interleaved };

#include "variant.h"

constexpr bool kWgrad = kProduct == Product::wgrad;
constexpr bool kFp8 = sizeof(In) == 1;
constexpr bool kInt4 = kMma == Mma::int4;
constexpr bool kFused = kEpilogue == Epilogue::activate || kEpilogue == Epilogue::activate_backward;
constexpr bool kTransposedB = kWgrad && !kFp8;  // transposed: the reduction is the strided dimension

// kMultipliers warpgroups do the arithmetic. They share each tile, or in ping-pong two take turns, so
// that one's epilogue runs beside the other's mainloop. A team is the threads that work on one tile.
constexpr int kWarpgroup = 128;
constexpr int kThreads = (1 + kMultipliers) * kWarpgroup;
constexpr int kGatherers = kWarpgroup - 32;  // the loading warpgroup, but for its first warp
constexpr int kTeam = kPingpong ? kWarpgroup : kMultipliers * kWarpgroup;
constexpr int kBlock = 64;  // WGMMA's M
constexpr int kBlocks = kRows / kBlock;
constexpr int kOwnBlocks = kBlocks * kWarpgroup / kTeam;
static_assert(kMultipliers == 2 || !kPingpong);

// Whether part of a tile's store waits in registers for the next mainloop (see store.cuh).
constexpr bool kDefers = kEpilogue == Epilogue::store && !kPingpong && kMma == Mma::direct && !(kFp8 && kWgrad);

// A cluster either shares one operand between two tiles or splits one tile's reduction.
constexpr int kSharers = kShared == Operand::none ? 1 : 2;
constexpr int kCluster = kSharers * kSplit;

// Shared memory holds operands as lines of 128 swizzled bytes. A slice is one line deep.
constexpr int kLine = 128;
constexpr int kSlice = kLine / sizeof(In);
constexpr int kParts = 4;  // WGMMAs in a slice
constexpr int kDepth = kSlices * kSlice;  // of one pipeline step
constexpr int kBlockBytes = kBlock * kLine;

// A tile that gates halves takes as many rows from each half of the weight.
constexpr bool kPairsHalves = kEpilogue == Epilogue::activate && kGate == Gate::halves;
constexpr int kRowStep = kPairsHalves ? kRows / 2 : kRows;

template <class T>
INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

INLINE int cluster_rank() { return blockIdx.x % kCluster; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32 % 4; }  // within its warpgroup

// Programmatic dependent launch. CUTLASS's own wrappers do nothing unless a macro is set.
INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

constexpr uint32_t kAllLanes = ~0u;

template <int kLanes = 32, class T>
INLINE T warp_sum(T value) {
  CUTE_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

}  // namespace moe
