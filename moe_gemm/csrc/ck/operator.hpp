// Derives CK's forty-odd template arguments from the few choices that make an instance.
#pragma once

#include <algorithm>
#include <type_traits>

#include "ck/ck.hpp"
#include "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3.hpp"
#include "ck/tensor_operation/gpu/element/element_wise_operation.hpp"
#include "schedule.hpp"

namespace moe_gemm {

using bfloat16 = ck::bhalf_t;
using float16 = ck::half_t;
using float32 = float;
using float8_e4m3fnuz = ck::f8_fnuz_t;
using Padding = ck::tensor_operation::device::GemmSpecialization;
using Pipeline = ck::BlockGemmPipelineVersion;

// Works on fp32 accumulators, so that a result is rounded once.
struct Epilogue {
  template <class Out>
  __host__ __device__ void operator()(Out& out, float product, const Out& addend) const {
    out = ck::type_convert<Out>(product + ck::type_convert<float>(addend));
  }

  template <class Out>
  __host__ __device__ void operator()(Out& out, float product, const Out& addend, float row_scale,
                                      float column_scale) const {
    (*this)(out, product * row_scale * column_scale, addend);
  }
};

// How a workgroup copies `Rows` x `Depth` elements of an operand into LDS.
template <class In, int Rows, int Depth, bool KMajor, int Width>
struct Loader {
  // An operand that is not k-major is transposed in registers, in shorter runs along k.
  static constexpr int kRun = (KMajor ? 16 : 8) / sizeof(In);
  static constexpr int kThreadsAlongK = Depth / kRun;
  static constexpr int kThreadsAlongRows = kThreads / kThreadsAlongK;
  static constexpr int kVectorDim = KMajor ? 2 : 1;
  static constexpr int kWidth = std::min(Width, KMajor ? kRun : Rows / kThreadsAlongRows);
  using Cluster = ck::Sequence<kThreadsAlongK, kThreadsAlongRows, 1>;
  using Order = std::conditional_t<KMajor, ck::Sequence<1, 0, 2>, ck::Sequence<0, 2, 1>>;
};

// The arguments are the fields of Instance in kernels/ck/instances.py.
template <class InType, class OutType, int TileM, int TileN, int TileK, bool AKMajor, bool BKMajor,
          int Width, Padding Pad, Pipeline Pipe, bool Looped, bool Atomic>
struct Instance {
  using In = InType;
  using Out = OutType;
  static constexpr int kM = TileM, kN = TileN, kK = TileK;
  static constexpr bool kAKMajor = AKMajor, kBKMajor = BKMajor, kLooped = Looped, kAtomic = Atomic;
  static constexpr bool kScaled = sizeof(In) == 1;

  // Four waves: side by side on a 16-row tile, otherwise two by two.
  static constexpr int kMfma = TileM == 16 ? 16 : 32;
  static constexpr int kWavesM = TileM == 16 ? 1 : 2, kWavesN = 4 / kWavesM;

  // Results pass through LDS one MFMA tile a wave at a time.
  static constexpr int kStoreRows = kMfma, kStoreColumns = kThreads / kStoreRows;
  static constexpr int kStoreWidth =
      std::min({Width, kMfma * kWavesN / kStoreColumns, int(16 / sizeof(Out))});

  template <class WithScales, class Without>
  using IfScaled = std::conditional_t<kScaled, WithScales, Without>;
  using Row = ck::tensor_layout::gemm::RowMajor;
  using Column = ck::tensor_layout::gemm::ColumnMajor;
  using Pass = ck::tensor_operation::element_wise::PassThrough;
  using A = Loader<In, TileM, TileK, AKMajor, Width>;
  using B = Loader<In, TileN, TileK, BKMajor, Width>;

  // clang-format off
  using Operator = ck::tensor_operation::device::DeviceGemmMultiD_Xdl_CShuffle_V3<
      std::conditional_t<AKMajor, Row, Column>, std::conditional_t<BKMajor, Column, Row>,
      IfScaled<ck::Tuple<Row, Column, Row>, ck::Tuple<Row>>, Row,
      In, In, IfScaled<ck::Tuple<Out, float, float>, ck::Tuple<Out>>, Out, float, float,
      Pass, Pass, Epilogue, Pad,
      kThreads, TileM, TileN, TileK, A::kRun, B::kRun,
      kMfma, kMfma, TileM / kMfma / kWavesM, TileN / kMfma / kWavesN,
      typename A::Cluster, typename A::Order, typename A::Order, A::kVectorDim, A::kWidth, A::kRun, false,
      typename B::Cluster, typename B::Order, typename B::Order, B::kVectorDim, B::kWidth, B::kRun, false,
      1, 1, ck::Sequence<1, kStoreRows, 1, kStoreColumns>,
      IfScaled<ck::Sequence<kStoreWidth, kStoreWidth, 1, kStoreWidth>,
               ck::Sequence<kStoreWidth, kStoreWidth>>,
      ck::BlockGemmPipelineScheduler::Intrawave, Pipe, In>;
  // clang-format on
};

// The device code behind an operator. Newer CKs have one for each wave size.
template <class Operator, class = void>
struct GridwiseOf {
  using type = typename Operator::GridwiseGemm;
};

template <class Operator>
struct GridwiseOf<Operator, std::void_t<typename Operator::GridwiseGemm64>> {
  using type = typename Operator::GridwiseGemm64;
};

}  // namespace moe_gemm
