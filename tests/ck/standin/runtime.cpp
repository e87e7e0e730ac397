// A libamdhip64 that runs kernels on the CPU: one workgroup at a time, one fiber a work-item.
//
// Each wave runs as far ahead of the others as the barriers allow, so that a missing barrier
// gives a wrong result every time.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime.h"

namespace {

constexpr int kLanes = 64;
constexpr size_t kStackBytes = 256 << 10;

using Kernel = void (*)(void* argument);

enum class State { kAtMfma, kAtBarrier, kDone };

struct WorkItem {
  jmp_buf context;
  State state;
  Mfma* mfma;
};

struct Dim3 {
  uint32_t x, y, z;
};

enum Error { kSuccess = 0, kInvalidConfiguration = 9, kInvalidDeviceFunction = 98 };

thread_local Error last_error;  // as in HIP 7, only hipGetLastError clears it
std::mutex launching;
std::map<const void*, Kernel> kernels;
std::vector<WorkItem*> items;  // each keeps its fiber from one workgroup to the next
jmp_buf scheduler;
Kernel kernel;
void* argument;

void wait_in(State state) {
  WorkItem& item = *items[standin_position.work_item];
  item.state = state;
  if (!_setjmp(item.context)) _longjmp(scheduler, 1);
}

void resume(int index) {
  standin_position.work_item = index;
  if (!_setjmp(scheduler)) _longjmp(items[index]->context, 1);
}

// ucontext only sets a fiber up: switching with it would cost a system call each time.
void add_work_item() {
  standin_position.work_item = items.size();
  items.push_back(new WorkItem);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  const auto body = [] {
    for (;;) {
      wait_in(State::kDone);
      kernel(argument);
    }
  };
  makecontext(&start, body, 0);
  if (!_setjmp(scheduler)) setcontext(&start);
}

// Lane l holds a run along k of row l % Size of a and of b, and column l % Size of the result,
// whose rows are dealt out in fours to the lanes that share that column.
template <int Size>
void multiply(WorkItem* const* wave) {
  constexpr int kShares = kLanes / Size;
  const int run = wave[0]->mfma->run;
  float a[kShares * kLongestRun][Size];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < run; ++i) a[lane / Size * run + i][lane % Size] = wave[lane]->mfma->a[i];
  }
  for (int column = 0; column < Size; ++column) {
    float sums[Size] = {};
    for (int share = 0; share < kShares; ++share) {
      const float* b = wave[share * Size + column]->mfma->b;
      for (int i = 0; i < run; ++i) {
        for (int row = 0; row < Size; ++row) sums[row] += a[share * run + i][row] * b[i];
      }
    }
    for (int row = 0; row < Size; ++row) {
      const int four = row / 4;
      wave[four % kShares * Size + column]->mfma->c[four / kShares * 4 + row % 4] += sums[row];
    }
  }
}

// Runs a wave to its next barrier, and says whether there was one.
bool run_wave(int first) {
  WorkItem* const* wave = &items[first];
  for (;;) {
    for (int lane = 0; lane < kLanes; ++lane) {
      resume(first + lane);
      if (wave[lane]->state != wave[0]->state) standin_fault("the lanes of a wave have diverged");
    }
    if (wave[0]->state != State::kAtMfma) return wave[0]->state == State::kAtBarrier;
    wave[0]->mfma->size == 16 ? multiply<16>(wave) : multiply<32>(wave);
  }
}

void run_workgroup(int threads) {
  for (int waiting = threads; waiting > 0;) {
    waiting = 0;
    for (int first = 0; first < threads; first += kLanes) waiting += kLanes * run_wave(first);
    if (waiting % threads) standin_fault("some waves have ended while others wait at a barrier");
  }
}

}  // namespace

extern "C" {

Position standin_position;

void standin_barrier() { wait_in(State::kAtBarrier); }

void standin_mfma(Mfma* operands) {
  items[standin_position.work_item]->mfma = operands;
  wait_in(State::kAtMfma);
}

void standin_fault(const char* what) {
  fprintf(stderr, "HIP stand-in: %s\n", what);
  abort();
}

// Names the CPU code for a kernel's handle. A kernel takes one structure.
void standin_bind(const void* handle, Kernel code) { kernels[handle] = code; }

int hipLaunchKernel(const void* handle, Dim3 grid, Dim3 block, void** arguments, size_t, void*) {
  const std::lock_guard lock(launching);
  if (grid.x == 0 || uint64_t(grid.x) * block.x >> 32) return last_error = kInvalidConfiguration;
  if (!kernels.contains(handle)) return last_error = kInvalidDeviceFunction;
  while (items.size() < block.x) add_work_item();
  kernel = kernels.at(handle);
  argument = arguments[0];
  standin_position.workgroups = grid.x;
  for (uint32_t index = 0; index < grid.x; ++index) {
    standin_position.workgroup = index;
    run_workgroup(block.x);
  }
  return kSuccess;
}

int hipGetLastError() { return std::exchange(last_error, kSuccess); }

const char* hipGetErrorString(int error) {
  return error == kInvalidConfiguration ? "invalid configuration argument" : "invalid device function";
}

// What the compiler calls when a library is loaded; standin_bind takes their place.
void* __hipRegisterFatBinary(void* binary) { return binary; }
void __hipUnregisterFatBinary() {}
void __hipRegisterFunction() {}
void __hipRegisterVar() {}
void __hipPopCallConfiguration() { standin_fault("<<<>>> launches are not modelled"); }
}
