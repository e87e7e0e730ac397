// The activation and its derivative as epilogues.
//
// The rounded product goes through shared memory a chunk of tokens at a time. Each thread then holds
// eight neighbouring features of a token, whatever the weight's layout, and moves 16-byte vectors.
#pragma once

#include "activation.cuh"
#include "store.cuh"

namespace moe {

constexpr bool kGated = kGate != Gate::none;

struct alignas(16) Vector {
  uint32_t pairs[4];

  INLINE float operator[](int i) const {
    float2 const pair = unpack<Out>(pairs[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  static INLINE Vector of(float const* v) {
    return {{pack<Out>(v[0], v[1]), pack<Out>(v[2], v[3]), pack<Out>(v[4], v[5]), pack<Out>(v[6], v[7])}};
  }

  static INLINE uint4* in(uint8_t* matrix, uint32_t stride, uint32_t token, int column) {
    return reinterpret_cast<uint4*>(matrix + uint64_t(token) * stride + int64_t(column) * sizeof(Out));
  }
};

// What eight features of the activation take of h: one vector, or two when gated.
struct Preactivation {
  static constexpr int kVectors = kGated ? 2 : 1;
  Vector vectors[2];

  // Counted through both vectors.
  static INLINE int gate_at(int i) { return kGate == Gate::interleaved ? 2 * i : i; }
  static INLINE int up_at(int i) { return kGate == Gate::interleaved ? 2 * i + 1 : 8 + i; }

  static INLINE int column(int vector, int feature, int features) {
    return kGate == Gate::interleaved ? 2 * feature + 8 * vector : feature + vector * features;
  }

  INLINE Activated activated(Params const& p, int i) const {
    return activate(p, vectors[gate_at(i) / 8][gate_at(i) % 8], kGated ? vectors[up_at(i) / 8][up_at(i) % 8] : 0);
  }

  INLINE void store(uint8_t* matrix, uint32_t stride, int token, int feature, int features) const {
    CUTE_UNROLL
    for (int v = 0; v < kVectors; ++v) *Vector::in(matrix, stride, token, column(v, feature, features)) = bits_as<uint4>(vectors[v]);
  }
};

// One chunk of a tile, whose activation is kFeatures wide. A thread's share of it is kItems items.
template <int kFeatures>
struct Chunk {
  static constexpr int kAcross = kFeatures / 8;
  static constexpr int kItems = ceil_div(kChunk * kAcross, kTeam);

  Tile const& tile;
  int warpgroup, first;

  struct Item {
    int line, offset, token;  // offset: in features, from the tile's first
    bool inside;
  };

  INLINE Item item(int i) const {
    int const index = i * kTeam + (threadIdx.x - kWarpgroup) % kTeam, line = index / kAcross;
    return {line, index % kAcross * 8, tile.start + tile.n + first + line, line < kChunk && first + line < tile.width};
  }

  INLINE uint8_t* lines(int block) const { return staging(kPingpong ? warpgroup : 0) + block * kChunk * kLine; }

  INLINE void stage(Rounded const& rounded) const {
    sync_team(warpgroup);
    // The loop over chunks stays rolled, to fit the instruction cache, but registers need fixed indices.
    CUTE_UNROLL
    for (int column = 0; column < kColumns; column += kChunk) {
      if (column != first) continue;
      CUTE_UNROLL
      for (int i = 0; i < kOwnBlocks; ++i) rounded.stage(i, column, kChunk, lines(first_own_block(warpgroup) + i));
    }
    sync_team(warpgroup);
  }

  INLINE Vector staged(int line, int column) const {
    return *reinterpret_cast<Vector const*>(lines(column / kBlock) + swizzled(line % kChunk, column % kBlock / 8));
  }
};

template <>
struct Writer<Epilogue::activate> : FinishesAtOnce {
  static constexpr int kFeatures = kRows / Preactivation::kVectors;

  INLINE void finish(Params const& p, Tile const& tile, int warpgroup, Accumulator const& d) {
    int const features = p.m / Preactivation::kVectors;
    Rounded rounded;
    rounded.round(d);
    CUTE_NO_UNROLL
    for (Chunk<kFeatures> chunk{tile, warpgroup, 0}; chunk.first < tile.width; chunk.first += kChunk) {
      chunk.stage(rounded);
      CUTE_UNROLL
      for (int i = 0; i < chunk.kItems; ++i) {
        auto const item = chunk.item(i);
        int const feature = (kGate == Gate::interleaved ? tile.m / 2 : tile.m) + item.offset;
        Preactivation h;
        CUTE_UNROLL
        for (int v = 0; v < h.kVectors; ++v) h.vectors[v] = chunk.staged(item.line, h.column(v, item.offset, kFeatures));
        float a[8];
        CUTE_UNROLL
        for (int j = 0; j < 8; ++j) a[j] = h.activated(p, j).value;
        if (!item.inside || feature >= features) continue;
        if (p.h) h.store(p.h, p.h_stride, item.token, feature, features);
        *Vector::in(p.out_base, p.out_stride, item.token, feature) = bits_as<uint4>(Vector::of(a));
      }
    }
  }
};

template <>
struct Writer<Epilogue::activate_backward> : FinishesAtOnce {
  using Part = Chunk<kRows>;

  // Brings the tile's h into L2.
  INLINE void meanwhile(Params const& p, Tile const& tile, int) {
    if ((threadIdx.x - kWarpgroup) % kTeam == 0) {
      CUTE_NO_UNROLL
      for (int row = 0; row < tile.width; row += kBlock) {
        CUTE_UNROLL
        for (int i = 0; i < kBlocks * Preactivation::kVectors; ++i) {
          int const column = kGate == Gate::interleaved ? 2 * tile.m + i * kBlock : tile.m + i % kBlocks * kBlock + i / kBlocks * p.m;
          cute::SM90_TMA_LOAD::PREFETCH::copy(&p.out, column, kRagged - tile.width + row, tile.start + tile.n + tile.width, kRagged);
        }
      }
    }
    __syncwarp();
  }

  struct Input {
    Preactivation h;
    float weight;

    INLINE void read(Params const& p, Tile const& tile, Part::Item item) {
      // A thread with no item reads a real one, which spares a branch.
      int const token = min(item.token, tile.start + tile.n + tile.width - 1), feature = min(tile.m + item.offset, p.m - 8);
      CUTE_UNROLL
      for (int v = 0; v < h.kVectors; ++v)
        h.vectors[v] = bits_as<Vector>(__ldcs(Vector::in(p.h, p.h_stride, token, h.column(v, feature, p.m))));
      weight = p.row_weights ? __ldg(p.row_weights + token) : 1;
    }
  };

  static INLINE void write(Params const& p, Part::Item item, int feature, Vector da, Preactivation const& h, float weight) {
    float dh[16], weighted[8], dot = 0;
    CUTE_UNROLL
    for (int j = 0; j < 8; ++j) {
      Activated const a = h.activated(p, j);
      float const upstream = weight * da[j];
      dot += a.value * da[j];
      weighted[j] = weight * a.value;
      dh[h.gate_at(j)] = upstream * a.by_gate;
      dh[h.up_at(j)] = upstream * a.by_up;
    }
    bool const inside = item.inside && feature < p.m;
    dot = warp_sum<8>(inside ? dot : 0);
    if (!inside) return;
    Preactivation{{Vector::of(dh), Vector::of(dh + 8)}}.store(p.out_base, p.out_stride, item.token, feature, p.m);
    if (p.weighted) *Vector::in(p.weighted, p.weighted_stride, item.token, feature) = bits_as<uint4>(Vector::of(weighted));
    if (p.dots && lane() % 8 == 0) p.dots[int64_t(item.token) * ceil_div(p.m, kBlock) + feature / kBlock] = dot;
  }

  INLINE void finish(Params const& p, Tile const& tile, int warpgroup, Accumulator const& d) {
    Rounded rounded;
    rounded.round(d);
    CUTE_NO_UNROLL
    for (Part chunk{tile, warpgroup, 0}; chunk.first < tile.width; chunk.first += kChunk) {
      Input inputs[Part::kItems];
      CUTE_UNROLL
      for (int i = 0; i < Part::kItems; ++i) inputs[i].read(p, tile, chunk.item(i));
      chunk.stage(rounded);
      CUTE_UNROLL
      for (int i = 0; i < Part::kItems; ++i) {
        auto const item = chunk.item(i);
        write(p, item, tile.m + item.offset, chunk.staged(item.line, item.offset), inputs[i].h, inputs[i].weight);
      }
    }
  }
};

}  // namespace moe
