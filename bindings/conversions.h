// This file converts errors, payloads and times between C++ and Python. Its functions need the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "common/os/process.h"
#include "runtime/exception.h"

namespace rankherd {

namespace nb = nanobind;

// Every binding that may block has this attribute.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Makes a StatusError reach Python as the matching class of rankherd.errors.
void TranslateStatusErrors();

// Returns the error for a Python exception, with its traceback.
absl::Status StatusOfException(nb::handle exception);

// Takes the GIL, and runs `body`. Returns the error of any Python exception in it.
absl::Status InPython(absl::FunctionRef<void()> body);

// Buffers gives access to the memory of a list of Python objects for as long as it lives.
class Buffers {
 public:
  explicit Buffers(nb::handle objects);

  const std::vector<std::string_view>& parts() const { return parts_; }

 private:
  struct View : Py_buffer {
    View() : Py_buffer() {}
    View(const View&) = delete;
    ~View() { PyBuffer_Release(this); }
  };

  std::deque<View> views_;
  std::vector<std::string_view> parts_;
};

// Returns the contents of a `bytes`, or of a list of buffers, one after the other.
std::string PayloadOf(nb::handle message);
// The result is writable, because the arrays that are unpickled from it share its memory.
inline nb::bytearray MessageOf(const std::string& payload) {
  return nb::bytearray(payload.data(), payload.size());
}

// Raises a RuntimeError on any other thread. Unlike the other functions, it does not need the GIL.
inline void RequireMainThread() {
  if (!OnMainThread()) throw std::runtime_error("this may only be called on the main thread");
}

inline absl::Duration SecondsOrForever(std::optional<double> seconds) {
  return seconds ? absl::Seconds(*seconds) : absl::InfiniteDuration();
}

}  // namespace rankherd
