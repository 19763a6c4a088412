// One of the functions among which a job key chooses by name. job.proto lists the same names.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

namespace rankherd {

template <class Function>
struct Variant {
  std::string_view name;
  Function* function;
};

// The first is the default. It also serves a job that was submitted before its key existed.
template <class Function>
Function& Choose(std::span<const Variant<Function>> variants, std::string_view name) {
  const auto found = std::ranges::find(variants, name, &Variant<Function>::name);
  return *(found == variants.end() ? variants.front() : *found).function;
}

}  // namespace rankherd
