#include "tests/simulated_gpu/own_kernels.h"

#include <array>
#include <cstddef>
#include <cstring>
#include <string_view>
#include <typeinfo>

#include "tests/simulated_gpu/memory.h"
#include "tests/simulated_gpu/process.h"
#include "tests/support/host_threads.h"

namespace rankherd::simulated_gpu {
namespace {

// Returns the offset of each gpu::Memory in a kernel. They are read from a static object, whose
// padding is zero, because the padding of a launched one can look like anything.
template <class Body>
std::vector<size_t> OffsetsOfMemories() {
  static const Body kBlank = {};
  std::array<int64_t, sizeof(Body) / sizeof(int64_t)> words;
  std::memcpy(words.data(), &kBlank, sizeof words);
  std::vector<size_t> offsets;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == gpu::Memory::kUndefinedBytes)
      offsets.push_back(i * sizeof(int64_t) - offsetof(gpu::Memory, bytes));
  }
  return offsets;
}

// Points the kernel's arguments to the bytes behind their device addresses, and returns them.
template <class Body>
std::vector<gpu::Memory> ToBacking(Body& body) {
  static const std::vector<size_t> kOffsets = OffsetsOfMemories<Body>();
  std::vector<gpu::Memory> all;
  for (const size_t offset : kOffsets) {
    auto& memory = *reinterpret_cast<gpu::Memory*>(reinterpret_cast<std::byte*>(&body) + offset);
    if (memory.bytes <= 0) continue;
    memory.data = BackingOf(memory.data, memory.bytes);
    all.push_back(memory);
  }
  return all;
}

template <class Body>
Task TaskFor(Body body, gpu::Grid grid) {
  const std::vector<gpu::Memory> memories = ToBacking(body);
  const auto is_large = [](const gpu::Memory& memory) { return SkipsValuesOf(memory.bytes); };
  return [=, skips = std::ranges::any_of(memories, is_large)] {
    if (!skips) gpu::RunOnHost(body, grid);
    constexpr bool kIsSuspect = std::is_same_v<Body, gpu::GluBackward>;
    if (kIsSuspect && Fault(kAKernelFaults)) BreakContext("an illegal memory access");
    const bool is_wrong = kIsSuspect && Fault(kAKernelIsWrong);
    for (const gpu::Memory& memory : memories) {
      if (memory.is_output && (skips || is_wrong) && !is_large(memory))
        std::memset(memory.data, 0, skips ? memory.bytes : memory.bytes / 8);
    }
  };
}

}  // namespace

Task OwnKernel(const char* symbol, dim3 grid, dim3 block, void** arguments) {
  const std::string_view name = symbol;
  if (!name.starts_with("_ZN8rankherd3gpu5Entry")) return nullptr;
  Task task;
  const auto try_kernel = [&]<class Body>(std::type_identity<Body> /*kind*/) {
    // A type's mangled name ends as the entry point's template argument does, such as "6SampleE".
    const std::string_view type = typeid(Body).name();
    if (name.find(type.substr(std::strlen("N8rankherd3gpu"))) == std::string_view::npos) return;
    task = TaskFor(*static_cast<const Body*>(arguments[0]),
                   {static_cast<int>(grid.x), static_cast<int>(block.x)});
  };
  [&]<class... Bodies>(std::type_identity<std::variant<Bodies...>> /*all*/) {
    (try_kernel(std::type_identity<Bodies>()), ...);
  }(std::type_identity<gpu::Kernel>());
  return task;
}

}  // namespace rankherd::simulated_gpu
