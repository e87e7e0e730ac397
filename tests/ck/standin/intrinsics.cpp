// Models of gfx942's intrinsics: llvm.amdgcn.x.y is amdgcn_x_y here.
//
// This file is compiled for the GPU and retargeted as the kernels are, so that both sides pass
// vectors in the same way.
#include "runtime.h"

namespace {

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

using Buffer = Vector<unsigned, 4>;  // a 48-bit address, a length in bytes, and flags
using Address = unsigned long;

// Past its buffer's end a load gives zero and a store is dropped, judged a dword at a time.
template <class T, class Copy>
void for_pieces_in_range(Buffer buffer, Address offset, Copy copy) {
  constexpr int kPiece = sizeof(T) < 4 ? sizeof(T) : 4;
  const Address address = (buffer[0] | Address(buffer[1] & 0xffff) << 32) + offset;
  if (offset < buffer[2] && address % sizeof(T)) standin_fault("a misaligned buffer access");
  for (int at = 0; at < sizeof(T) && offset + at + kPiece <= buffer[2]; at += kPiece) {
    copy(reinterpret_cast<char*>(address + at), at, kPiece);
  }
}

template <class T>
T load(Buffer buffer, Address offset) {
  T value = 0;
  for_pieces_in_range<T>(buffer, offset, [&](char* memory, int at, int bytes) {
    __builtin_memcpy(reinterpret_cast<char*>(&value) + at, memory, bytes);
  });
  return value;
}

template <class T>
void store(T value, Buffer buffer, Address offset) {
  for_pieces_in_range<T>(buffer, offset, [&](char* memory, int at, int bytes) {
    __builtin_memcpy(memory, reinterpret_cast<char*>(&value) + at, bytes);
  });
}

float from_bf16(unsigned short bits) { return __builtin_bit_cast(float, unsigned(bits) << 16); }

unsigned short to_bf16(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float from_fp16(_Float16 value) { return value; }

float from_e4m3fnuz(unsigned char bits) {
  if (bits == 0x80) return __builtin_nanf("");
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  const float magnitude = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 1024.f;
  return bits & 0x80 ? -magnitude : magnitude;
}

template <int Size, class Element, class Operand, class Result>
Result mfma(float (*widen)(Element), Operand a, Operand b, Result c) {
  constexpr int kRun = sizeof(Operand) / sizeof(Element);
  Mfma lane;
  lane.size = Size;
  lane.run = kRun;
  for (int i = 0; i < kRun; ++i) {
    lane.a[i] = widen(__builtin_bit_cast(Vector<Element, kRun>, a)[i]);
    lane.b[i] = widen(__builtin_bit_cast(Vector<Element, kRun>, b)[i]);
  }
  __builtin_memcpy(lane.c, &c, sizeof c);
  standin_mfma(&lane);
  __builtin_memcpy(&c, lane.c, sizeof c);
  return c;
}

}  // namespace

#define BUFFER_ACCESS(name, ...)                                                           \
  __VA_ARGS__ amdgcn_raw_buffer_load_##name(Buffer buffer, unsigned lane, unsigned wave) { \
    return load<__VA_ARGS__>(buffer, Address(lane) + wave);                                \
  }                                                                                        \
  void amdgcn_raw_buffer_store_##name(__VA_ARGS__ value, Buffer buffer, unsigned lane,     \
                                      unsigned wave) {                                     \
    store(value, buffer, Address(lane) + wave);                                            \
  }

#define MFMA(name, size, widen, ...)                                                       \
  auto amdgcn_mfma_f32_##name(__VA_ARGS__ a, __VA_ARGS__ b, Vector<float, size * size / 64> c) { \
    return mfma<size>(widen, a, b, c);                                                     \
  }

extern "C" {

BUFFER_ACCESS(i8, unsigned char)
BUFFER_ACCESS(i16, unsigned short)
BUFFER_ACCESS(i32, unsigned)
BUFFER_ACCESS(v2i32, Vector<unsigned, 2>)
BUFFER_ACCESS(v4i32, Vector<unsigned, 4>)

MFMA(32x32x8bf16_1k, 32, from_bf16, Vector<short, 4>)
MFMA(16x16x16bf16_1k, 16, from_bf16, Vector<short, 4>)
MFMA(32x32x8f16, 32, from_fp16, Vector<_Float16, 4>)
MFMA(16x16x16f16, 16, from_fp16, Vector<_Float16, 4>)
MFMA(32x32x16_fp8_fp8, 32, from_e4m3fnuz, long)
MFMA(16x16x32_fp8_fp8, 16, from_e4m3fnuz, long)

Vector<unsigned short, 2> amdgcn_global_atomic_fadd_v2bf16_p1(Vector<unsigned short, 2>* address,
                                                              Vector<unsigned short, 2> value) {
  const auto old = *address;
  for (int i = 0; i < 2; ++i) (*address)[i] = to_bf16(from_bf16(old[i]) + from_bf16(value[i]));
  return old;
}

// Each byte of the selector picks one of the eight bytes of high:low.
unsigned amdgcn_perm(unsigned high, unsigned low, unsigned selector) {
  if (selector & 0xf8f8f8f8) standin_fault("this form of v_perm is not modelled");
  const unsigned long bytes = static_cast<unsigned long>(high) << 32 | low;
  unsigned result = 0;
  for (int bit = 0; bit < 32; bit += 8) result |= (bytes >> 8 * (selector >> bit & 7) & 255) << bit;
  return result;
}

unsigned amdgcn_workitem_id_x() { return standin_position.work_item; }
unsigned amdgcn_workgroup_id_x() { return standin_position.workgroup; }
const void* amdgcn_implicitarg_ptr() { return &standin_position; }
void amdgcn_s_barrier() { standin_barrier(); }

// CK uses this only on values that all lanes share.
unsigned amdgcn_readfirstlane_i32(unsigned value) { return value; }

// Here every access completes at once and in order.
void amdgcn_s_waitcnt() {}
void amdgcn_sched_barrier() {}
void amdgcn_sched_group_barrier() {}
}
