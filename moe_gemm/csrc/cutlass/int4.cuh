// Decodes preshuffled nibbles (see Int4 in kernels/contract.py) into WGMMA's A fragments.
#pragma once

#include "pairs.cuh"
#include "shared.cuh"

namespace moe {

// A warp's 16 x 64 part of one block and slice.
struct Nibbles {
  struct alignas(2 * sizeof(Scale)) Scales {
    Scale low, high;
  };

  uint32_t words[4];  // one for each 16 of the reduction
  Scales scale[4][2], zero[4][2];

  INLINE void load(uint8_t const* block, int slice) {
    int const part = 4 * slice + lane() / 8;
    int const matrix = kTransposedA ? 4 * part + warp() : warp() * (kDepth / 16) + part;
    using Load = cute::conditional_t<kTransposedA, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    Load::copy(*reinterpret_cast<cute::uint128_t const*>(block + matrix * 128 + lane() % 8 * 16), words[0], words[1],
               words[2], words[3]);
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) {
      int const k = slice * kSlice + i / 2 * 16;
      scale[i / 2][i % 2] = scales(block + kNibbleBytes, k, i % 2);
      zero[i / 2][i % 2] = scales(block + kNibbleBytes + kScaleBytes, k, i % 2);
    }
  }

  // The scales of a thread's two neighbouring elements, in one half of the 16 output features.
  static INLINE Scales scales(uint8_t const* bytes, int k, int half) {
    auto const* table = reinterpret_cast<Scale const*>(bytes);
    if constexpr (kTransposedA) {
      int const at = 16 * warp() / kQuantGroup * kScaleColumns + k + 8 * half + lane() % 4 * 2;
      return *reinterpret_cast<Scales const*>(table + at);
    }
    Scale const value = table[k / kQuantGroup * kScaleColumns + 16 * warp() + 8 * half + lane() / 4];
    return {value, value};
  }

  INLINE void decode(int part, uint32_t (&fragment)[4]) const {
    // In the mantissa of 1024 (fp16) or 128 (bf16), a nibble counts ones.
    constexpr uint32_t kOnes = cute::is_same_v<In, fp16> ? 0x64006400 : 0x43004300;
    using P = Pair<In>;
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      int const nibble = kTransposedA ? i / 2 + i % 2 * 2 : i;
      uint32_t biased;  // (word & mask) | ones, which the compiler would split in two
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(biased) : "r"(words[part] >> 4 * nibble), "n"(kOnes));
      P const q = __hsub2(bits_as<P>(biased), bits_as<P>(kOnes + 0x00080008));
      Scales const s = scale[part][nibble % 2], z = zero[part][nibble % 2];
      if constexpr (cute::is_same_v<Scale, In>) {
        fragment[i] = bits_as<uint32_t>(__hfma2(q, bits_as<P>(s), bits_as<P>(z)));
      } else {
        float2 const wide = unpack<In>(bits_as<uint32_t>(q));
        fragment[i] = pack<In>(wide.x * float(s.low) + float(z.low), wide.y * float(s.high) + float(z.high));
      }
    }
  }
};

}  // namespace moe
