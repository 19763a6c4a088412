#include "tests/support/host_threads.h"

#include <cstdio>
#include <memory>
#include <vector>

// Saves this fiber's registers on its stack and the stack pointer in `*from`, and resumes the fiber
// whose stack pointer is `to`. glibc's swapcontext would make a system call at each barrier.
extern "C" void RankherdSwitchFiber(void** from, void* to);
asm(R"(
  .pushsection .text
  .local RankherdSwitchFiber
RankherdSwitchFiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace rankherd::gpu {
namespace {

enum class Stop : uint8_t { kEnd, kShuffle, kBarrier };

// Each thread of the host has one HostBlock, whose fibers serve all of its launches.
class HostBlock {
 public:
  struct Thread {
    void Sync() const { Get().Yield(index, Stop::kBarrier); }

    template <class T>
    T Xor(T value, int mask) const {
      HostBlock& self = Get();
      const int turn = self.fibers_[index].shuffles++ % 2;
      self.fibers_[index].offered[turn] = value;
      self.Yield(index, Stop::kShuffle);
      return static_cast<T>(self.fibers_[index ^ mask].offered[turn]);
    }

    int block;
    int index;
    int count;
    double* shared;
  };

  static HostBlock& Get() {
    thread_local HostBlock block;
    return block;
  }

  void Run(const Kernel& kernel, Grid grid) {
    Require(grid.threads % kWarp == 0 && grid.threads <= kMaxThreads, "has a wrong block size");
    kernel_ = &kernel;
    threads_ = grid.threads;
    for (block_ = 0; block_ < grid.blocks; ++block_) {
      shared_.fill(NAN);
      for (int i = 0; i < threads_; ++i) fibers_[i].shuffles = 0;
      for (bool is_first = true; is_first || Waiting() > 0; is_first = false) {
        Require(is_first || Waiting() == threads_, "has a barrier that not all threads reach");
        for (int turn = 0; turn < threads_; turn += kWarp)
          RunWarp(block_ % 2 == 0 ? turn : threads_ - kWarp - turn);
      }
    }
  }

 private:
  static constexpr size_t kStackWords = 8192;

  struct Fiber {
    std::unique_ptr<void*[]> stack;
    void* resume_at = nullptr;
    Stop stop = Stop::kEnd;
    int shuffles = 0;
    std::array<double, 2> offered = {};
  };

  static void Require(bool holds, const char* problem) {
    if (holds) return;
    std::fprintf(stderr, "a GPU kernel %s\n", problem);
    std::abort();
  }

  [[noreturn]] static void FiberMain() {
    HostBlock& self = Get();
    for (const int index = self.current_;; self.Yield(index, Stop::kEnd)) {
      const Thread thread = {self.block_, index, self.threads_, self.shared_.data()};
      std::visit([&](const auto& body) { body.Run(thread); }, *self.kernel_);
    }
  }

  int Waiting() const {
    return static_cast<int>(std::count_if(fibers_.begin(), fibers_.begin() + threads_,
                                          [](const Fiber& f) { return f.stop == Stop::kBarrier; }));
  }

  // Runs a warp until all of its threads have ended or wait at a barrier.
  void RunWarp(int first) {
    for (int shuffling = kWarp; shuffling > 0;) {
      shuffling = 0;
      for (current_ = first; current_ < first + kWarp; ++current_) {
        Fiber& fiber = fibers_[current_];
        if (fiber.stack == nullptr) Create(fiber);
        RankherdSwitchFiber(&scheduler_, fiber.resume_at);
        shuffling += fiber.stop == Stop::kShuffle ? 1 : 0;
      }
      Require(shuffling % kWarp == 0, "has a shuffle that not all threads of a warp reach");
    }
  }

  // The new stack holds six saved registers, and returns into FiberMain() as if that were called.
  static void Create(Fiber& fiber) {
    fiber.stack = std::make_unique_for_overwrite<void*[]>(kStackWords);
    fiber.stack[kStackWords - 1] = nullptr;
    fiber.stack[kStackWords - 2] = reinterpret_cast<void*>(&FiberMain);
    fiber.resume_at = static_cast<void*>(&fiber.stack[kStackWords - 8]);
  }

  void Yield(int index, Stop stop) {
    fibers_[index].stop = stop;
    RankherdSwitchFiber(&fibers_[index].resume_at, scheduler_);
  }

  std::vector<Fiber> fibers_ = std::vector<Fiber>(kMaxThreads);
  std::array<double, kSharedWords> shared_ = {};
  void* scheduler_ = nullptr;
  const Kernel* kernel_ = nullptr;
  int threads_ = 0;
  int block_ = 0;
  int current_ = 0;
};

}  // namespace

void RunOnHost(const Kernel& kernel, Grid grid) { HostBlock::Get().Run(kernel, grid); }

}  // namespace rankherd::gpu
