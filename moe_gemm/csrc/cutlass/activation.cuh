// The arithmetic of kernels/activation.py, and its derivative.
#pragma once

#include "params.cuh"

namespace moe {

struct Sloped {
  float value, slope;
};

INLINE float sigmoid(float v) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-1.4426950409f * v));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

INLINE Sloped function(Params const& p, float v) {
  if constexpr (kFunction == Function::silu) {
    float const u = kClamped ? p.alpha * v : v, s = sigmoid(u);
    return {v * s, s + u * s * (1 - s)};
  } else if constexpr (kFunction == Function::gelu_tanh) {
    constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;  // (1 + tanh(u)) / 2 = sigmoid(2u)
    float const s = sigmoid(v * (kLinear + kCubic * v * v));
    return {v * s, s + v * s * (1 - s) * (kLinear + 3 * kCubic * v * v)};
  } else if constexpr (kFunction == Function::gelu) {
    float const cdf = 0.5f + 0.5f * erff(0.7071067812f * v);
    return {v * cdf, cdf + 0.3989422804f * v * __expf(-0.5f * v * v)};
  } else {
    float const r = v < 0 ? 0 : v;  // unlike fmaxf, this keeps a NaN
    return kFunction == Function::relu ? Sloped{r, v <= 0 ? 0.f : 1.f} : Sloped{r * r, 2 * r};
  }
}

struct Activated {
  float value, by_gate, by_up;
};

// Without a gate, `gate` is the input and `up` is ignored.
INLINE Activated activate(Params const& p, float gate, float up) {
  bool const gate_cut = kClamped && gate > p.limit, up_cut = kClamped && fabsf(up) > p.limit;
  Sloped const f = function(p, gate_cut ? p.limit : gate);
  if constexpr (kGate == Gate::none) return {f.value, f.slope, 0};
  if constexpr (kClamped) up = (up_cut ? copysignf(p.limit, up) : up) + p.up_offset;
  return {f.value * up, gate_cut ? 0 : f.slope * up, up_cut ? 0 : f.value};
}

}  // namespace moe
