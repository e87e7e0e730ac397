// The loop over a workgroup's tiles. CK computes each tile as a GEMM of its own.
//
// CK's grouped kernels do not serve: they leave empty groups unwritten, have no barrier between
// tiles, and address a whole matrix with 32 bits. Here only one tile's operands need fit in 32.
#pragma once

#include "operator.hpp"
#include "schedule.hpp"

namespace ck {
struct gfx9_t;  // only later releases define it
}

namespace moe_gemm {

// Later releases of CK ask for the architecture.
template <class Gridwise, class Arch = ck::gfx9_t>
__device__ constexpr int lds_bytes() {
  if constexpr (requires { Gridwise::GetSharedMemoryNumberOfByte(); }) return Gridwise::GetSharedMemoryNumberOfByte();
  else return Gridwise::GetSharedMemoryNumberOfByte(Arch{});
}

// These stand in for an absent addend or scale, which then needs no instance of its own.
constexpr int kLongestTileEdge = 256;
struct alignas(16) Filled {
  float values[kLongestTileEdge];
  constexpr explicit Filled(float value) : values{} {
    for (float& element : values) element = value;
  }
};
__device__ const Filled kZeros{0}, kOnes{1};

// Tells CK that the tile to compute is the first, and only, one.
struct OnlyTile {
  template <class Index>
  __device__ constexpr auto CalculateBottomIndex(const Index&) const {
    return ck::make_multi_index(0, 0);
  }
  template <class Index, class Lengths>
  __device__ constexpr bool ValidCTileIndex(const Index&, const Lengths&) const {
    return true;
  }
};

// Element [outer, inner] of a group's matrix, where `inner` is the contiguous dimension.
template <class T>
__device__ T* element(const MoeGemmMatrix& matrix, int group, int64_t outer, int64_t inner) {
  const int64_t steps = matrix.offsets ? uniform_load(matrix.offsets + group) : group;
  return reinterpret_cast<T*>(matrix.data + steps * matrix.group_bytes) + outer * matrix.stride +
         inner;
}

template <class T>
__device__ const T* element_or(const Filled& absent, const MoeGemmMatrix& matrix, int group,
                               int64_t outer, int64_t inner) {
  return matrix.data ? element<T>(matrix, group, outer, inner)
                     : reinterpret_cast<const T*>(absent.values);
}

template <class I>
struct Product {
  using In = typename I::In;
  using Out = typename I::Out;
  using Gridwise = typename GridwiseOf<typename I::Operator>::type;
  using Tiles = Schedule<I::kM, I::kN>;
  static_assert(I::kM <= kLongestTileEdge && I::kN <= kLongestTileEdge);

  static __device__ void run(const MoeGemmProduct& p) {
    __shared__ __attribute__((aligned(16))) char lds[lds_bytes<Gridwise>()];
    if (p.zero_tail) zero_rows_in_no_group(p);
    for (unsigned index = blockIdx.x; index < Tiles::count(p); index += gridDim.x) {
      const Tile tile = Tiles::tile(p, index);
      if (tile.k > 0) {
        multiply(p, tile, lds);
      } else if (!p.addend.data) {  // an empty group adds nothing to an accumulated gradient
        zero(p, element<Out>(p.c, tile.group, tile.row, tile.column), tile.m, tile.n);
      }
      // The compiler hoists CK's address arithmetic out of a loop and holds it in registers, so
      // there is one only where the grid is capped.
      if constexpr (!I::kLooped) break;
      // The next tile's operands overwrite the LDS that slower waves still read results from.
      ck::block_sync_lds();
    }
  }

  template <bool KMajor>
  static __device__ const In* operand(const MoeGemmMatrix& matrix, int group, int row, int k) {
    return KMajor ? element<In>(matrix, group, row, k) : element<In>(matrix, group, k, row);
  }

  static __device__ void multiply(const MoeGemmProduct& p, const Tile& tile, char* lds) {
    const int group = tile.group, first_k = p.ragged_k ? tile.start : 0;
    const int row = p.ragged_k ? tile.row : tile.start + tile.row;
    const int a_row = p.a.offsets ? tile.row : row;  // scattered matrices each start at row 0

    auto extras = Gridwise::MakeDsGridPointer();
    extras(ck::Number<0>{}) = element_or<Out>(kZeros, p.addend, group, row, tile.column);
    if constexpr (I::kScaled) {
      extras(ck::Number<1>{}) = element_or<float>(kOnes, p.row_scale, group, 0, row);
      extras(ck::Number<2>{}) = element_or<float>(kOnes, p.column_scale, group, 0, tile.column);
    }
    const std::array<int, Gridwise::NumDTensor> extra_strides{int(p.addend.stride)};
    typename Gridwise::Problem problem(tile.m, tile.n, tile.k, p.a.stride, p.b.stride,
                                       extra_strides, p.c.stride, 1);

    // CK compiles a second kernel for a reduction of one step. Padding it to two saves that.
    problem.KPadded = max(problem.KPadded, 2 * I::kK);
    problem.AK0 = problem.KPadded / I::A::kRun;
    problem.BK0 = problem.KPadded / I::B::kRun;

    constexpr auto store = I::kAtomic ? ck::InMemoryDataOperationEnum::AtomicAdd
                                      : ck::InMemoryDataOperationEnum::Set;
    Gridwise::template Run<OnlyTile, true, store, ck::TailNumber::Full>(
        operand<I::kAKMajor>(p.a, group, a_row, first_k),
        operand<I::kBKMajor>(p.b, group, tile.column, first_k), extras,
        element<Out>(p.c, group, row, tile.column), lds, problem, {}, {}, {}, OnlyTile{});
  }

  static __device__ void zero_rows_in_no_group(const MoeGemmProduct& p) {
    const unsigned end = span_of<I::kM>(p, p.groups).start;
    for (unsigned row = (p.slab ? 0 : end) + blockIdx.x; row < p.m; row += gridDim.x) {
      if (row < end && row % p.slab < span_of<I::kM>(p, row / p.slab).size) continue;
      zero(p, element<Out>(p.c, 0, row, 0), 1, p.n);
    }
  }

  static __device__ void zero(const MoeGemmProduct& p, Out* corner, int m, int n) {
    using Vector = Out __attribute__((ext_vector_type(I::kStoreWidth)));
    const unsigned across = n / I::kStoreWidth;
    for (unsigned i = threadIdx.x; i < m * across; i += kThreads) {
      reinterpret_cast<Vector*>(corner + i / across * p.c.stride)[i % across] = 0;
    }
  }
};

}  // namespace moe_gemm
