#include "bindings/worker.h"

#include <map>
#include <memory>

#include "common/log.h"
#include "runtime/host/worker.h"

namespace rankherd {
namespace {

struct BoundCall {
  std::shared_ptr<internal::DeferredCall> call;
};

// The Python host owns the actor itself, so that no C++ destructor needs the GIL.
class PythonActor final : public Actor {
 public:
  explicit PythonActor(nb::handle host) : host_(host) {}

  std::any Bequeath() override {
    const absl::Status status = InPython([&] { host_.attr("reset")(); });
    if (!status.ok()) RH_LOG(kWarning, "the actor's state is lost: ", status.message());
    return {};
  }

 private:
  const nb::handle host_;
};

// The driver may handle an ordinary exception. After any other, such as a failed collective or a
// lack of memory, the actor cannot go on, so this throws, which is a fault of the job.
absl::Status InActor(absl::FunctionRef<void()> body) {
  absl::Status status = InPython(body);
  const std::optional<v1::Error> error = ErrorIn(status);
  if (error && (error->kind() != v1::Error::ACTOR_EXCEPTION ||
                !error->evidence().fields().contains("exception")))
    throw StatusError(status);
  return status;
}

void AddMethod(nb::handle host, const std::string& name, internal::ActorType& type) {
  type.methods[name] = [host, name](Actor& /*actor*/,
                                    const std::string& payload) -> absl::StatusOr<std::string> {
    std::string reply;
    RH_TRY(InActor([&] { reply = PayloadOf(host.attr("call")(name, MessageOf(payload))); }));
    return reply;
  };
}

void AddAsyncMethod(nb::handle host, const std::string& name, absl::Duration limit,
                    internal::ActorType& type) {
  const auto begin = [host, name](Actor& /*actor*/, const std::string& payload,
                                  const std::shared_ptr<internal::DeferredCall>& call) {
    int64_t number = 0;
    const absl::Status begun = InActor([&] {
      number = nb::cast<int64_t>(host.attr("begin")(name, MessageOf(payload), BoundCall{call}));
    });
    if (!begun.ok()) return call->Finish(begun);
    call->Watch([host, number] { InPython([&] { host.attr("cancel")(number); }).IgnoreError(); },
                [host, number] {
                  std::string stack;
                  InPython([&] { stack = PayloadOf(host.attr("stack")(number)); }).IgnoreError();
                  return stack;
                });
  };
  type.deferred_methods[name] = {begin, limit};
}

}  // namespace

void BindWorker(nb::module_& module) {
  nb::class_<BoundCall>(module, "Call")
      .def("reply",
           [](const BoundCall& self, nb::handle message) { self.call->Finish(PayloadOf(message)); })
      .def("fail", [](const BoundCall& self,
                      nb::handle exception) { self.call->Finish(StatusOfException(exception)); })
      .def("expect_within", [](const BoundCall& self, double seconds, std::string_view what) {
        self.call->ExpectWithin(absl::Seconds(seconds), what);
      });
  nb::class_<BoundContext>(module, "Context")
      .def_prop_ro("rank", [](const BoundContext& self) { return self.context->rank(); })
      .def_prop_ro("gang_size", [](const BoundContext& self) { return self.context->gang_size(); })
      .def_prop_ro("device", [](const BoundContext& self) { return self.context->device(); })
      .def("cancelled", [](const BoundContext& self) { return self.context->cancelled(); });
}

int ServePythonActors(nb::handle host) {
  std::map<std::string, internal::ActorType> types;
  internal::ActorType& type = types[std::string(kPythonActorType)];
  // A worker hosts one Python actor at a time, so the type takes the methods of that actor's class.
  type.create = [&type, host](ActorContext& context,
                              const std::string& config) -> absl::StatusOr<std::unique_ptr<Actor>> {
    type.methods.clear();
    type.deferred_methods.clear();
    // Each async method maps to the seconds that a call may take, and any other to nullopt.
    std::map<std::string, std::optional<double>> methods;
    RH_TRY(InActor([&] {
      methods = nb::cast<decltype(methods)>(
          host.attr("create")(BoundContext{&context}, MessageOf(config)));
    }));
    for (const auto& [name, seconds] : methods) {
      if (seconds) {
        AddAsyncMethod(host, name, absl::Seconds(*seconds), type);
      } else {
        AddMethod(host, name, type);
      }
    }
    return std::make_unique<PythonActor>(host);
  };
  return ServeActors(types);
}

}  // namespace rankherd
