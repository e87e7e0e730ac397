// What the models of the intrinsics ask of the runtime.
#pragma once

constexpr int kLongestRun = 8;

// One lane's part in a matrix instruction on size x size results.
struct Mfma {
  int size, run;
  float a[kLongestRun], b[kLongestRun], c[16];
};

struct Position {
  unsigned workgroups;  // first, as in a kernel's implicit arguments
  unsigned workgroup, work_item;
};

extern "C" {
extern Position standin_position;
void standin_barrier();
void standin_mfma(Mfma* operands);
[[noreturn]] void standin_fault(const char* what);
}
