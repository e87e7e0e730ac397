// TMA loads, in either major.
#pragma once

#include "scheduler.cuh"

namespace moe {

// One thread's TMA loads for one pipeline step.
struct TmaStep {
  Params const& p;
  Tile const& tile;
  int a_member, b_member, step;
  Stage& to;
  Barrier& full;

  INLINE int k() const { return tile.k + step * kDepth; }

  // Blocks that share an operand each fetch every other piece of it for both.
  template <Operand kOperand, class... Coordinates>
  INLINE void copy(TensorMap const& map, int piece, uint8_t* target, Coordinates... at) const {
    auto* barrier = reinterpret_cast<uint64_t*>(&full);
    using Hint = cute::TMA::CacheHintSm90;
    bool const streams = !kWgrad && kOperand == Operand::a && p.streams_weights;
    auto const hint = uint64_t(streams ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    if constexpr (kShared != kOperand) cute::SM90_TMA_LOAD::copy(&map, barrier, hint, target, at...);
    else if (piece % 2 == cluster_rank()) cute::SM90_TMA_LOAD_MULTICAST::copy(&map, barrier, 0b11, hint, target, at...);
  }

  // A 16-bit wgrad's operand: this step's tokens, in blocks of 64 features. Other groups' tokens arrive
  // as zeros. Each of the loads returns its bytes.
  template <Operand kOperand, int kCount>
  INLINE int load_tokens(TensorMap const& map, uint8_t* target, int feature) const {
    int const tokens = min(kDepth, tile.depth - k()), end = tile.start + k() + tokens;
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i)
      copy<kOperand>(map, i, target + i * kBlockBytes, feature + i * kBlock, kRagged - tokens, end, kRagged);
    return kCount * kBlockBytes;
  }

  INLINE int load_a() const {
    constexpr Operand a = Operand::a;
    CUTE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      uint8_t* target = to.a + block * kBlockABytes;
      int const m = tile.block_row(p, block), inner = kTransposedA ? m : k(), outer = kTransposedA ? k() : m;
      if constexpr (kInt4) {
        copy<a>(p.a, block, target, inner, outer / 16, a_member);
        CUTE_UNROLL
        for (int i = 0; i < 2; ++i)
          copy<a>(p.int4[i], block, target + kNibbleBytes + i * kScaleBytes, outer, inner / kQuantGroup, tile.group);
      } else {
        copy<a>(p.a, block, target, inner + (kWgrad ? tile.start : 0), outer, kWgrad ? 0 : a_member);
      }
    }
    return sizeof(to.a);
  }

  INLINE int load_b() const {
    constexpr Operand b = Operand::b;
    int const end = (p.b_members ? 0 : tile.start) + tile.n + tile.width;
    CUTE_UNROLL
    for (int column = 0; column < kColumns; column += kBox) {
      if (column >= tile.width) break;
      CUTE_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        uint8_t* target = to.b + slice * kSliceBBytes + column * kLine;
        int const piece = column / kBox + step, row = kRagged - tile.width + column;
        if constexpr (kWgrad) copy<b>(p.b, piece, target, tile.start + k(), tile.n + column, 0);
        else copy<b>(p.b, piece, target, k() + slice * kSlice, row, end, kRagged, b_member);
      }
    }
    return ceil_div(tile.width, kBox) * kBox * kLine * kSlices;
  }

  INLINE void issue() const {
    int bytes = 0;
    if constexpr (kGathered != Operand::a)
      bytes += kTransposedB ? load_tokens<Operand::a, kBlocks>(p.a, to.a, tile.m) : load_a();
    if constexpr (kGathered != Operand::b)
      bytes += kTransposedB ? load_tokens<Operand::b, ceil_div(kColumns, kBlock)>(p.b, to.b, tile.n) : load_b();
    full.arrive_and_expect_tx(bytes);
  }
};

// The first warp's work.
INLINE void schedule_and_load(Params const& p) {
  Scheduler scheduler(p);
  TileQueue queue;
  Cursor<kStages> at;
  Tickets tickets;
  for (;; tickets.advance(p)) {
    Tile const tile = scheduler.find(p, tickets);
    queue.push(tile);
    if (tile.group < 0) break;
    int const a_member = !kWgrad && p.a_members ? __ldg(p.a_members + tile.group) : tile.group;
    int const b_member = !kWgrad && p.b_members ? __ldg(p.b_members + tile.group) : 0;
    CUTE_NO_UNROLL
    for (int step = 0; step < tile.steps(); ++step, at.next()) {
      tickets.request(p, step, tile.steps());
      control().empty[at.index].wait(at.phase ^ 1);
      if (cute::elect_one_sync())
        TmaStep{p, tile, a_member, b_member, step, stage(at.index), control().full[at.index]}.issue();
    }
  }
  scheduler.close(p, tickets);
}

}  // namespace moe
