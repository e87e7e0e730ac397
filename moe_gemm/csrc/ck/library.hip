// One instance behind abi.h. The build defines MOE_GEMM_INSTANCE as the arguments of Instance.
#include "abi.h"
#include "schedule.hpp"

// The host's pass only launches kernels, and reading CK would double the time of a build.
#ifdef __HIP_DEVICE_COMPILE__
#include "product.hpp"
#define DEVICE_CODE(...)                      \
  using namespace moe_gemm;                   \
  using Chosen = Instance<MOE_GEMM_INSTANCE>; \
  __VA_ARGS__
#else
#define DEVICE_CODE(...)
#endif

using moe_gemm::kThreads;

extern "C" __global__ __launch_bounds__(kThreads) void moe_gemm_ck_spans(MoeGemmProduct p) {
  DEVICE_CODE(find_spans<Chosen::kM>(p));
}

extern "C" __global__ __launch_bounds__(kThreads) void moe_gemm_ck_product(MoeGemmProduct p) {
  DEVICE_CODE(Product<Chosen>::run(p));
}

const char* moe_gemm_launch(const MoeGemmProduct* product, int32_t workgroups, void* stream) {
  const auto launch = [&](auto kernel, int grid) {
    void* arguments[] = {const_cast<MoeGemmProduct*>(product)};
    return hipLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(grid), dim3(kThreads),
                           arguments, 0, static_cast<hipStream_t>(stream));
  };
  hipError_t status = product->sizes ? launch(moe_gemm_ck_spans, 1) : hipSuccess;
  if (status == hipSuccess) status = launch(moe_gemm_ck_product, workgroups);
  return status == hipSuccess ? nullptr : hipGetErrorString(status);
}
