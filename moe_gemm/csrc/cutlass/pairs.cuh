// Two 16-bit floats in one register.
#pragma once

#include "policy.cuh"

namespace moe {

template <class T>
using Pair = cute::conditional_t<cute::is_same_v<T, fp16>, __half2, __nv_bfloat162>;

template <class To, class From>
INLINE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
INLINE uint32_t pack(float low, float high) {
  if constexpr (cute::is_same_v<T, fp16>) return bits_as<uint32_t>(__floats2half2_rn(low, high));
  else return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <class T>
INLINE float2 unpack(uint32_t pair) {
  if constexpr (cute::is_same_v<T, fp16>) return __half22float2(bits_as<__half2>(pair));
  else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

}  // namespace moe
