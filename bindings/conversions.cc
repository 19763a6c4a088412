#include "bindings/conversions.h"

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"
#include "runtime/stack.h"

namespace rankherd {
namespace {

void RaiseInPython(const absl::Status& status) {
  const std::optional<v1::Error> error = ErrorIn(status);
  const std::string outcome = ToOutcome(status).SerializeAsString();
  const nb::object raised =
      nb::module_::import_("rankherd._runtime.failures")
          .attr("exception_of")(absl::StatusCodeToString(status.code()),
                                ValidUtf8(status.message()), error ? ToJson(*error) : "{}",
                                nb::bytes(outcome.data(), outcome.size()));
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

}  // namespace

void TranslateStatusErrors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*unused*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const StatusError& error) {
      RaiseInPython(error.status());
    }
  });
}

absl::Status StatusOfException(nb::handle exception) {
  const nb::object found =
      nb::module_::import_("rankherd._runtime.failures").attr("Failure")(exception);
  const auto text = [&](const char* name) { return PayloadOf(found.attr(name)); };
  if (nb::cast<bool>(found.attr("is_invalid_job"))) return Invalid(text("summary"));
  wire::Outcome outcome;
  std::ignore = outcome.ParseFromString(text("outcome"));
  if (!outcome.has_error()) {
    v1::Error error = ErrorOfException(
        text("summary"), nb::cast<bool>(found.attr("is_out_of_memory")), ResidentBytes());
    if (nb::cast<bool>(found.attr("in_import"))) error.set_kind(v1::Error::INVALID_JOB);
    AddEvidence(error, "exception", text("type"));
    outcome = ToOutcome(ToStatus(error));
  }
  // An error that comes from another process keeps that process's evidence in the first place.
  v1::Error& error = *outcome.mutable_error();
  const bool is_anothers =
      !error.culprits().empty() || error.evidence().fields().contains("traceback");
  AddEvidence(error, is_anothers ? "caller_traceback" : "traceback", text("traceback"));
  return FromOutcome(outcome);
}

absl::Status InPython(absl::FunctionRef<void()> body) {
  const nb::gil_scoped_acquire gil;
  try {
    body();
    return absl::OkStatus();
  } catch (const nb::python_error& error) {
    return StatusOfException(error.value());
  }
}

Buffers::Buffers(nb::handle objects) {
  for (const nb::handle object : objects) {
    View& view = views_.emplace_back();
    if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
    parts_.emplace_back(static_cast<const char*>(view.buf), view.len);
  }
}

std::string PayloadOf(nb::handle message) {
  if (nb::isinstance<nb::bytes>(message)) {
    const auto bytes = nb::borrow<nb::bytes>(message);
    return {bytes.c_str(), bytes.size()};
  }
  const Buffers buffers(message);
  const nb::gil_scoped_release release;
  return absl::StrJoin(buffers.parts(), "");
}

}  // namespace rankherd
