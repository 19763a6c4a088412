#include "bindings/futures.h"

#include "runtime/client/reply_set.h"

namespace rankherd {
namespace {

nb::object ValueOfFuture(const BoundFuture& future) {
  if (future.get) return future.get();
  *future.is_read = true;
  const std::vector<internal::Payload> payloads = [&] {
    const nb::gil_scoped_release release;
    return ValueOrThrow(future.replies->Get());
  }();
  nb::list messages;
  for (const internal::Payload& payload : payloads) messages.append(MessageOf(*payload));
  return messages;
}

// Waits until `needed` of the futures have succeeded, which is one or all, or until any has failed.
// Returns false if the time runs out first.
bool AwaitSome(const std::vector<BoundFuture*>& futures, size_t needed,
               std::optional<double> seconds, bool throws) {
  const auto joined = std::make_shared<ReplySet>(needed);
  for (size_t i = 0; i < futures.size(); ++i)
    static_cast<ReplySet&>(*futures[i]->replies).ForwardTo(joined, i % needed);
  if (!joined->WaitFor(SecondsOrForever(seconds))) return false;
  if (!throws) return true;
  for (const BoundFuture* future : futures) {
    if (future->is_read != nullptr) *future->is_read = true;
  }
  ThrowIfError(joined->Get().status());
  return true;
}

}  // namespace

void BindFutures(nb::module_& module) {
  nb::class_<BoundFuture>(module, "Future")
      .def("get", ValueOfFuture)
      .def(
          "wait",
          [](const BoundFuture& self, double seconds) {
            return self.replies->WaitFor(absl::Seconds(seconds));
          },
          WithoutGil())
      .def(
          "cancel", [](const BoundFuture& self) { self.replies->Cancel(); }, WithoutGil())
      .def("expire_in", [](const BoundFuture& self, double seconds) {
        self.replies->ExpireIn(absl::Seconds(seconds));
      });
  module.def(
      "await_all",
      [](const std::vector<BoundFuture*>& futures, std::optional<double> seconds) {
        return AwaitSome(futures, futures.size(), seconds, /*throws=*/true);
      },
      nb::arg(), nb::arg().none(), WithoutGil());
  module.def(
      "await_any",
      [](const std::vector<BoundFuture*>& futures, std::optional<double> seconds) {
        return AwaitSome(futures, 1, seconds, /*throws=*/false);
      },
      nb::arg(), nb::arg().none(), WithoutGil());
}

}  // namespace rankherd
