// Shared memory: its layout, and the barriers that pass its parts between the warps.
#pragma once

#include "params.cuh"

namespace moe {

using Barrier = cutlass::arch::ClusterTransactionBarrier;
using Named = cutlass::arch::ReservedNamedBarriers;

constexpr int kSharedBytes = 227 * 1024;
constexpr int kTileSlots = 4;
constexpr int kSortedGroups = kWgrad && !kFp8 ? 1024 : 256;
constexpr int kMostStages = 12;
constexpr int kTicketSlots = 16;  // no warp can fall this many tiles behind, so none is overwritten unread

// An INT4 block has its nibbles, then its scales, then its zero points.
constexpr int kNibbleBytes = kBlock * kDepth / 2;
constexpr int kScaleColumns = kTransposedA ? kDepth : kBlock;
constexpr int kScaleRows = ceil_div(kTransposedA ? kBlock : kDepth, kQuantGroup);
constexpr int kScaleBytes = kScaleRows * kScaleColumns * sizeof(Scale);

constexpr int kBlockABytes = kInt4 ? kNibbleBytes + 2 * kScaleBytes : kBlockBytes;
constexpr int kSliceBBytes = kColumns * kLine;

struct alignas(1024) Stage {
  uint8_t b[kSlices * kSliceBBytes];
  uint8_t a[kBlocks * kBlockABytes];
};

struct Control {
  Barrier full[kMostStages], empty[kMostStages];
  Barrier tile_full[kTileSlots], tile_empty[kTileSlots];
  Barrier partial_full, partial_empty;
  Barrier ticket_full[kTicketSlots];
  uint32_t tickets[kTicketSlots];
  Tile tiles[kTileSlots];
  alignas(16) float column_scale[kMultipliers][kFp8 ? kColumns : 2];
  uint16_t order[kWgrad ? kSortedGroups : 1];
};

// Fused epilogues stage a chunk of tokens, about four vectors a thread; stores stage 64 x 64 units.
constexpr int kChunk = cute::min(kColumns, kTeam * 4 * 8 / kRows / 16 * 16);
constexpr int kUnits = kOwnBlocks * ceil_div(kColumns, kBlock);
constexpr int kLeastStaging = kFused ? kOwnBlocks * kChunk * kLine : kBlockBytes;  // a warpgroup's
constexpr int kPartialBytes = kSplit > 1 ? kRows * kColumns * sizeof(float) : 0;

constexpr int kFreeBytes = kSharedBytes - sizeof(Control) - kPartialBytes;
constexpr int kStages = cute::min(kMostStages, int((kFreeBytes - kMultipliers * kLeastStaging) / sizeof(Stage)));
constexpr int kUnitSlots = cute::min(kUnits, int(kFreeBytes - kStages * sizeof(Stage)) / kMultipliers / kBlockBytes);
constexpr int kStagingBytes = kFused ? kLeastStaging : kUnitSlots * kBlockBytes;
static_assert(kStages >= 2);

extern __shared__ __align__(1024) uint8_t memory[];

INLINE Stage& stage(int index) { return reinterpret_cast<Stage*>(memory)[index]; }
INLINE uint8_t* staging(int warpgroup) { return memory + kStages * sizeof(Stage) + warpgroup * kStagingBytes; }
INLINE float4* partials() { return reinterpret_cast<float4*>(staging(kMultipliers)); }
INLINE Control& control() { return *reinterpret_cast<Control*>(staging(kMultipliers) + kPartialBytes); }

// Where the 128-byte swizzle puts the 16-byte vector `vector` of a line.
INLINE int swizzled(int line, int vector) { return line * kLine + (vector ^ line % 8) * 16; }

// A position in a ring of barriers.
template <int kSize>
struct Cursor {
  uint32_t index = 0, phase = 0;

  INLINE void next() {
    if (++index == kSize) index = 0, phase ^= 1;
  }
  INLINE void skip(uint32_t count) {
    phase ^= (index + count) / kSize & 1;
    index = (index + count) % kSize;
  }
};

INLINE void init_barriers() {
  Control& c = control();
  for (int i = 0; i < kStages; ++i) {
    c.full[i].init(1 + (kGathered == Operand::none ? 0 : kGatherers));
    c.empty[i].init(kSharers * kTeam / 32);
  }
  for (int i = 0; i < kTileSlots; ++i) {
    c.tile_full[i].init(1);
    c.tile_empty[i].init(kMultipliers * kWarpgroup + (kGathered == Operand::none ? 0 : kGatherers));
  }
  for (int i = 0; i < kTicketSlots; ++i) c.ticket_full[i].init(1);
  if constexpr (kSplit > 1) {
    c.partial_full.init((kSplit - 1) * kTeam);
    c.partial_empty.init(kTeam);
  }
  cutlass::arch::fence_barrier_init();
}

// A stage is free once every block that it was multicast to has read it.
INLINE void release_stage(int index) {
  if constexpr (kSharers > 1) control().empty[index].arrive(lane(), lane() < kSharers);
  else if (lane() == 0) control().empty[index].arrive();
}

// Hardware barriers 1 to 5; 0 is __syncthreads. Ping-pong's turns take those of the warpgroups that it lacks.
INLINE void sync_warpgroup(int warpgroup) { cutlass::arch::NamedBarrier::sync(kWarpgroup, Named(1 + warpgroup)); }
INLINE void await_turn(int warpgroup) { cutlass::arch::NamedBarrier::sync(2 * kWarpgroup, Named(3 + warpgroup)); }
INLINE void pass_turn(int warpgroup) { cutlass::arch::NamedBarrier::arrive(2 * kWarpgroup, Named(4 - warpgroup)); }
INLINE void sync_team(int warpgroup) {
  if constexpr (kPingpong) sync_warpgroup(warpgroup);
  else cutlass::arch::NamedBarrier::sync(kTeam, Named(5));
}

}  // namespace moe
