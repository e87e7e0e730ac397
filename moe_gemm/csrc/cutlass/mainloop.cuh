// The one mainloop, and the three ways to multiply a stage.
#pragma once

#include "int4.cuh"

namespace moe {

namespace gmma = cute::SM90::GMMA;

// Thread (warp, lane) holds, in [block][4 * j + i], the element at row 16 * warp + lane / 4 + 8 * (i / 2)
// and column 8 * j + 2 * (lane % 4) + i % 2.
using Accumulator = float[kOwnBlocks][kColumns / 2];

template <bool kTransposed>
struct Descriptor {
  static constexpr auto kMajor = kTransposed ? gmma::Major::MN : gmma::Major::K;
  uint32_t low;

  INLINE explicit Descriptor(uint8_t const* tile)
      : low((cute::cast_smem_ptr_to_uint(tile) & 0x3ffff) / 16 | (kTransposed ? kBlockBytes / 16 : 1) << 16) {}

  INLINE uint64_t at(int bytes, int part) const {
    constexpr uint64_t kHigh = uint64_t(gmma::LayoutType::B128) << 62 | uint64_t(8 * kLine / 16) << 32;
    return kHigh | low + (bytes + part * (kTransposed ? 16 * kLine : kLine / kParts)) / 16;
  }
};

using DescriptorA = Descriptor<kTransposedA>;
using DescriptorB = Descriptor<kTransposedB>;

template <int kWidth>
using MmaShape = cute::Shape<cute::_64, cute::Int<kWidth>, cute::Int<kSlice / kParts>>;

template <class Atom, int... kI, class... Operands>
INLINE void wgmma(cute::int_sequence<kI...>, float* d, bool add, Operands const&... operands) {
  Atom::fma(operands..., d[kI]..., gmma::ScaleOut(add));
}

template <int kWidth>
INLINE void wgmma_shared(float* d, bool add, uint64_t a, uint64_t b) {
  using Atom =
      decltype(gmma::ss_op_selector<In, In, float, MmaShape<kWidth>, DescriptorA::kMajor, DescriptorB::kMajor>());
  wgmma<Atom>(cute::make_int_sequence<kWidth / 2>{}, d, add, a, b);
}

template <int kWidth>
INLINE void wgmma_registers(float* d, bool add, uint32_t const (&a)[4], uint64_t b) {
  using Atom = decltype(gmma::rs_op_selector<In, In, float, MmaShape<kWidth>>());
  wgmma<Atom>(cute::make_int_sequence<kWidth / 2>{}, d, add, a[0], a[1], a[2], a[3], b);
}

// Keeps the compiler from moving uses of the registers across a wait.
template <int kWidth>
INLINE void fence(float* d) {
  CUTE_UNROLL
  for (int i = 0; i < kWidth / 2; ++i) cute::warpgroup_fence_operand(d[i]);
}

// All columns, used or not: ptxas serialises a loop in which the compiler sets the spare ones.
INLINE void fence(Accumulator& d) {
  CUTE_UNROLL
  for (int i = 0; i < kOwnBlocks; ++i) fence<kColumns>(d[i]);
}

// `multiply` adds one stage's product, or with `add` unset starts a sum. It calls `release` as soon
// as the stage before has been read; one that `kWaits` has read its own by then.
template <Mma, int kWidth>
struct Step;

template <int kWidth>
struct Step<Mma::direct, kWidth> {
  static constexpr bool kWaits = false;

  static INLINE void issue(Accumulator& d, bool add, uint8_t const* a_tile, uint8_t const* b_tile, int part) {
    CUTE_UNROLL
    for (int i = 0; i < kOwnBlocks; ++i)
      wgmma_shared<kWidth>(d[i], add, DescriptorA(a_tile).at(i * kBlockBytes, part), DescriptorB(b_tile).at(0, part));
  }

  template <class Release>
  INLINE void multiply(Accumulator& d, bool add, uint8_t const* a_tile, uint8_t const* b_tile, Release release) {
    cute::warpgroup_arrive();
    CUTE_UNROLL
    for (int part = 0; part < kParts; ++part) issue(d, add || part, a_tile, b_tile, part);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    release();
  }
};

// The tensor core keeps fewer bits than fp32 in an FP8 sum, so each step's is added outside it.
template <int kWidth>
struct Step<Mma::promoted, kWidth> {
  static constexpr bool kWaits = true;

  template <class Release>
  INLINE void multiply(Accumulator& d, bool, uint8_t const* a_tile, uint8_t const* b_tile, Release release) {
    DescriptorA const a(a_tile);
    DescriptorB const b(b_tile);
    CUTE_UNROLL
    for (int i = 0; i < kOwnBlocks; ++i) {
      float partial[kWidth / 2];
      fence<kWidth>(partial);
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int part = 0; part < kParts; ++part)
        wgmma_shared<kWidth>(partial, part, a.at(i * kBlockBytes, part), b.at(0, part));
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      fence<kWidth>(partial);
      if (i == kOwnBlocks - 1) release();
      CUTE_UNROLL
      for (int j = 0; j < kWidth / 2; ++j) d[i][j] += partial[j];
      fence<kWidth>(d[i]);
    }
  }
};

// One batch of fragments is decoded while the batch before is multiplied. A step ends with none in
// flight: across a loop's back edge, ptxas may reuse a register that a WGMMA is still reading.
template <int kWidth>
struct Step<Mma::int4, kWidth> {
  static constexpr bool kWaits = true;
  static constexpr int kBatch = kSlices > 1 ? kParts : kParts / 2;

  template <class Release>
  INLINE void multiply(Accumulator& d, bool add, uint8_t const* a_tile, uint8_t const* b_tile, Release release) {
    Nibbles nibbles[kSlices][kOwnBlocks];
    CUTE_UNROLL
    for (int i = 0; i < kSlices * kOwnBlocks; ++i)
      nibbles[i / kOwnBlocks][i % kOwnBlocks].load(a_tile + i % kOwnBlocks * kBlockABytes, i / kOwnBlocks);
    CUTE_UNROLL
    for (int first = 0; first < kSlices * kParts; first += kBatch) {
      int const slice = first / kParts;
      uint32_t fragments[kBatch * kOwnBlocks][4];
      CUTE_UNROLL
      for (int i = 0; i < kBatch * kOwnBlocks; ++i) {
        nibbles[slice][i % kOwnBlocks].decode(first % kParts + i / kOwnBlocks, fragments[i]);
        CUTE_UNROLL
        for (uint32_t& pair : fragments[i]) cute::warpgroup_fence_operand(pair);
      }
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int i = 0; i < kBatch * kOwnBlocks; ++i) {
        int const part = first + i / kOwnBlocks;
        uint64_t const b = DescriptorB(b_tile).at(slice * kSliceBBytes, part % kParts);
        wgmma_registers<kWidth>(d[i % kOwnBlocks], add || part, fragments[i], b);
      }
      cute::warpgroup_commit_batch();
      if (first + kBatch < kSlices * kParts) cute::warpgroup_wait<1>();
    }
    cute::warpgroup_wait<0>();
    release();
  }
};

// Sums the tile's first kWidth columns. `meanwhile` runs once, while the tensor cores are busy.
template <int kWidth, class Meanwhile>
INLINE void mainloop(Accumulator& d, Tile const& tile, int warpgroup, Cursor<kStages>& at, Meanwhile meanwhile) {
  Step<kMma, kWidth> mma;
  // A wgrad's last step stops at the group's last 16 tokens, unless it is the only one.
  int const short_parts = kTransposedB && tile.depth > kDepth ? ceil_div(tile.depth, 16) % kParts : 0;
  int const steps = tile.steps() - (short_parts > 0), pause = min(steps - 1, 2);
  int const own = kPingpong ? 0 : warpgroup * kOwnBlocks * kBlockABytes;
  int step = 0, previous = 0;
  fence(d);
  CUTE_NO_UNROLL
  do {
    control().full[at.index].wait(at.phase);
    mma.multiply(d, step > 0, stage(at.index).a + own, stage(at.index).b, [&] {
      if (mma.kWaits) release_stage(at.index);
      else if (step > 0) release_stage(previous);
    });
    previous = at.index;
    at.next();
    if (step == pause) meanwhile();
  } while (++step < steps);
  if constexpr (kTransposedB) {
    if (short_parts) control().full[at.index].wait(at.phase);
    CUTE_NO_UNROLL
    for (int part = 0; part < short_parts; ++part) {
      cute::warpgroup_arrive();
      mma.issue(d, true, stage(at.index).a + own, stage(at.index).b, part);
      cute::warpgroup_commit_batch();
    }
  }
  if constexpr (kPingpong) pass_turn(warpgroup);
  cute::warpgroup_wait<0>();
  fence(d);
  if (!mma.kWaits) release_stage(previous);
  if (short_parts) release_stage(at.index), at.next();
}

// WGMMA's width is part of the instruction: finds the narrowest mainloop that covers the tile.
template <int kLow = 1, int kHigh = kColumns / kWidthStep, class... Rest>
INLINE void fitted_mainloop(Accumulator& d, Tile const& tile, Rest&&... rest) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kLow == kHigh) mainloop<kLow * kWidthStep>(d, tile, rest...);
  else if (tile.width <= kMiddle * kWidthStep) fitted_mainloop<kLow, kMiddle>(d, tile, rest...);
  else fitted_mainloop<kMiddle + 1, kHigh>(d, tile, rest...);
}

}  // namespace moe
