// The activation and its derivative as epilogues.
//
// The rounded product goes through shared memory a chunk of tokens at a time. Each thread then holds
// eight neighbouring features of a token, whatever the weight's layout, and moves 16-byte vectors.
// Instructions are slow beside the other warpgroup's WGMMAs, so addresses advance by addition.
#pragma once

#include "activation.cuh"
#include "store.cuh"

namespace moe {

constexpr int kVectors = kGate == Gate::none ? 1 : 2;  // of h, for one of the activation

struct alignas(16) Vector {
  uint32_t pairs[4];

  INLINE float operator[](int i) const {
    float2 const pair = unpack<Out>(pairs[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  static INLINE Vector of(float const* v) {
    return {{pack<Out>(v[0], v[1]), pack<Out>(v[2], v[3]), pack<Out>(v[4], v[5]), pack<Out>(v[6], v[7])}};
  }
};

// What eight features of the activation take of h.
struct Preactivation {
  Vector vectors[2];

  // Counted through both vectors.
  static INLINE int gate_at(int i) { return kGate == Gate::interleaved ? 2 * i : i; }
  static INLINE int up_at(int i) { return kGate == Gate::interleaved ? 2 * i + 1 : 8 + i; }

  static INLINE int column(int vector, int feature, int features) {
    return kGate == Gate::interleaved ? 2 * feature + 8 * vector : feature + vector * features;
  }

  INLINE Activated activated(Params const& p, int i) const {
    return activate(p, vectors[gate_at(i) / 8][gate_at(i) % 8], kVectors > 1 ? vectors[up_at(i) / 8][up_at(i) % 8] : 0);
  }
};

// A thread's share of a tile whose activation is kFeatures wide: the same eight features, of one
// token in kApart. It has kItems of these in each chunk.
template <int kFeatures>
struct Share {
  static constexpr int kAcross = kFeatures / 8, kApart = kTeam / kAcross, kItems = ceil_div(kChunk, kApart);
  static_assert(!kFused || kTeam % kAcross == 0);

  static INLINE int line() { return (threadIdx.x - kWarpgroup) % kTeam / kAcross; }
  static INLINE int offset() { return threadIdx.x % kAcross * 8; }

  static INLINE uint8_t* lines(int warpgroup, int block) {
    return staging(kPingpong ? warpgroup : 0) + block * kChunk * kLine;
  }

  static INLINE void stage(Rounded const& rounded, int warpgroup, int first) {
    sync_team(warpgroup);
    // The loop over chunks stays rolled, to fit the instruction cache, but registers need fixed indices.
    CUTE_UNROLL
    for (int column = 0; column < kColumns; column += kChunk) {
      if (column != first) continue;
      CUTE_UNROLL
      for (int i = 0; i < kOwnBlocks; ++i)
        rounded.stage(i, column, kChunk, lines(warpgroup, first_own_block(warpgroup) + i));
    }
    sync_team(warpgroup);
  }

  static INLINE Vector staged(int warpgroup, int item, int column) {
    int const at = swizzled((line() + item * kApart) % kChunk, column % kBlock / 8);
    return *reinterpret_cast<Vector const*>(lines(warpgroup, column / kBlock) + at);
  }

  // Walks down one column of a matrix, from item to item.
  template <class T>
  struct Walk {
    uint8_t* at;
    uint64_t step;

    Walk() = default;
    INLINE Walk(void const* matrix, uint32_t stride, Tile const& tile, int64_t byte)
        : at((uint8_t*)matrix + uint64_t(tile.start + tile.n + line()) * stride + byte),
          step(uint64_t(stride) * kApart) {}

    INLINE T* next() {
      T* const item = reinterpret_cast<T*>(at);
      at += step;
      return item;
    }
  };

  // The same, through the gate and the up vectors of h or its gradient.
  struct Walks {
    Walk<uint4> walks[kVectors];

    INLINE Walks(void const* matrix, uint32_t stride, Tile const& tile, int feature, int features) {
      CUTE_UNROLL
      for (int v = 0; v < kVectors; ++v)
        walks[v] = {matrix, stride, tile, 2ll * Preactivation::column(v, feature, features)};
    }
  };
};

// One predicated instruction, where the compiler might branch and so keep items from overlapping.
INLINE void store_if(bool wanted, uint4* to, Vector const& v) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(int(wanted)),
               "l"(to), "r"(v.pairs[0]), "r"(v.pairs[1]), "r"(v.pairs[2]), "r"(v.pairs[3]));
}

template <>
struct Writer<Epilogue::activate> : FinishesAtOnce {
  using Own = Share<kRows / kVectors>;

  INLINE void finish(Params const& p, Tile const& tile, int warpgroup, Accumulator const& d) {
    Rounded rounded;
    rounded.round(d);
    int const features = p.m / kVectors, feature = (kGate == Gate::interleaved ? tile.m / 2 : tile.m) + Own::offset();
    int const tokens = feature < features ? tile.width - Own::line() : 0;
    Own::Walks h_out(p.h, p.h_stride, tile, feature, features);
    Own::Walk<uint4> a_out(p.out_base, p.out_stride, tile, 2ll * feature);
    CUTE_NO_UNROLL
    for (int first = 0; first < tile.width; first += kChunk) {
      Own::stage(rounded, warpgroup, first);
      Preactivation h[Own::kItems];
      CUTE_UNROLL
      for (int i = 0; i < Own::kItems * kVectors; ++i) {
        int const column = Preactivation::column(i % kVectors, Own::offset(), kRows / kVectors);
        h[i / kVectors].vectors[i % kVectors] = Own::staged(warpgroup, i / kVectors, column);
      }
      CUTE_UNROLL
      for (int i = 0; i < Own::kItems; ++i) {
        bool const inside = first + i * Own::kApart < tokens;
        float a[8];
        CUTE_UNROLL
        for (int j = 0; j < 8; ++j) a[j] = h[i].activated(p, j).value;
        CUTE_UNROLL
        for (int v = 0; v < kVectors; ++v) store_if(inside && p.h, h_out.walks[v].next(), h[i].vectors[v]);
        store_if(inside, a_out.next(), Vector::of(a));
      }
    }
  }
};

template <>
struct Writer<Epilogue::activate_backward> : FinishesAtOnce {
  using Own = Share<kRows>;

  INLINE void finish(Params const& p, Tile const& tile, int warpgroup, Accumulator const& d) {
    Rounded rounded;
    rounded.round(d);
    int const feature = tile.m + Own::offset(), tokens = feature < p.m ? tile.width - Own::line() : 0;
    Own::Walks h_in(p.h, p.h_stride, tile, feature, p.m), dh_out(p.out_base, p.out_stride, tile, feature, p.m);
    Own::Walk<uint4> weighted_out(p.weighted, p.weighted_stride, tile, 2ll * feature);
    Own::Walk<float> dots(p.dots, 4 * ceil_div(p.m, kBlock), tile, feature / kBlock * 4),
        weights(p.row_weights, 4, tile, 0);
    CUTE_NO_UNROLL
    for (int first = 0; first < tile.width; first += kChunk) {
      Preactivation h[Own::kItems];
      float weight[Own::kItems], dot[Own::kItems];
      CUTE_UNROLL
      for (int i = 0; i < Own::kItems; ++i) {
        bool const inside = first + i * Own::kApart < tokens;
        CUTE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          uint4 const* from = h_in.walks[v].next();
          h[i].vectors[v] = inside ? bits_as<Vector>(__ldcs(from)) : Vector{};
        }
        float const* from = weights.next();
        weight[i] = inside && p.row_weights ? __ldg(from) : 1;
      }
      Own::stage(rounded, warpgroup, first);
      Vector da[Own::kItems];
      CUTE_UNROLL
      for (int i = 0; i < Own::kItems; ++i) da[i] = Own::staged(warpgroup, i, Own::offset());
      CUTE_UNROLL
      for (int i = 0; i < Own::kItems; ++i) {
        bool const inside = first + i * Own::kApart < tokens;
        float dh[16], weighted[8], sum = 0;
        CUTE_UNROLL
        for (int j = 0; j < 8; ++j) {
          Activated const a = h[i].activated(p, j);
          float const upstream = weight[i] * da[i][j];
          sum += a.value * da[i][j];
          weighted[j] = weight[i] * a.value;
          dh[Preactivation::gate_at(j)] = upstream * a.by_gate;
          dh[Preactivation::up_at(j)] = upstream * a.by_up;
        }
        dot[i] = inside ? sum : 0;
        CUTE_UNROLL
        for (int v = 0; v < kVectors; ++v) store_if(inside, dh_out.walks[v].next(), Vector::of(dh + 8 * v));
        store_if(inside && p.weighted, weighted_out.next(), Vector::of(weighted));
      }
      if (!p.dots) continue;
      CUTE_UNROLL
      for (float& sum : dot) sum = warp_sum<8>(sum);
      CUTE_UNROLL
      for (int i = 0; i < Own::kItems; ++i) {
        float* to = dots.next();
        if (lane() % 8 == 0 && first + i * Own::kApart < tokens) *to = dot[i];
      }
    }
  }
};

}  // namespace moe
