// A Variant is a named function that a job key can select. job.proto must list the same names.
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

// Returns the function called `name`, or the first variant if none has that name. The first is the
// key's default, so this also handles a job that was submitted before the key existed.
template <class Function>
Function& Choose(std::span<const Variant<Function>> variants, std::string_view name) {
  const auto found = std::ranges::find(variants, name, &Variant<Function>::name);
  return *(found == variants.end() ? variants.front() : *found).function;
}

}  // namespace rankherd
