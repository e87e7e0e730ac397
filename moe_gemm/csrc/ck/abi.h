// The C interface of one compiled instance. kernels/ck/abi.py mirrors these structures.
#pragma once

#include <stdint.h>

// A matrix for each group: group g starts `group_bytes * (offsets ? offsets[g] : g)` after `data`.
typedef struct {
  char* data;
  const int32_t* offsets;
  int64_t group_bytes;
  int64_t stride;  // in elements, of the dimension that is not contiguous
} MoeGemmMatrix;

// Where a group lies along the ragged dimension, and how many tile rows come before it.
typedef struct {
  int32_t start, size, tile_rows_before;
} MoeGemmSpan;

// For each group, c[m,n] = a[m,k] @ b[n,k].T * row_scale[m] * column_scale[n] + addend[m,n].
// The groups divide m among them, or k with `ragged_k`.
typedef struct {
  MoeGemmMatrix a, b, c;
  MoeGemmMatrix addend, row_scale, column_scale;  // each may have no data
  const void* sizes;                              // [groups]; if null, every group fills its slab
  MoeGemmSpan* spans;                             // [groups + 1], workspace; null if `sizes` is
  int32_t sizes_are_int64;
  int32_t groups, m, n, k;
  int32_t slab;  // if positive, group g starts at g * slab
  int32_t ragged_k;
  int32_t zero_tail;  // zero the rows of c that are in no group
} MoeGemmProduct;

// Returns null, or HIP's description of what went wrong.
extern "C" const char* moe_gemm_launch(const MoeGemmProduct* product, int32_t workgroups,
                                       void* stream);
