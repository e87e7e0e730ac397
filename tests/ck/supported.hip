// CK's own IsSupportedArgument for each of INSTANCES, on a host that claims to have a gfx942.
#include <cstring>

#include "operator.hpp"

using namespace moe_gemm;

template <class I>
bool is_supported(const MoeGemmProduct& p) {
  using Operator = typename I::Operator;
  return Operator::IsSupportedArgument(Operator::MakeArgument(
      nullptr, nullptr, {}, nullptr, p.m, p.n, p.k, p.a.stride, p.b.stride, {}, p.c.stride, 1, {},
      {}, {}));
}

template <class... Instances>
bool is_supported_by(int index, const MoeGemmProduct& p) {
  bool (*const checks[])(const MoeGemmProduct&) = {is_supported<Instances>...};
  return checks[index](p);
}

extern "C" {

bool supported(int index, const MoeGemmProduct* p) { return is_supported_by<INSTANCES>(index, *p); }

hipError_t hipGetDevice(int* device) {
  *device = 0;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  strcpy(properties->gcnArchName, "gfx942");
  return hipSuccess;
}
}
