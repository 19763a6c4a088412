// How a worker program defines actors.
//
//   int main() {
//     ActorRegistry registry;
//     registry.Add<Counter>(&CounterActor::Create).On(Counter::kAdd, &CounterActor::Add);
//     return RunWorker(registry);
//   }
//
// All of a worker's constructors and methods run on its main thread, one at a time. An error that
// one returns goes to its caller's future, and the actor lives on. An exception fails the job, and
// so does a method that stalls: see progress.h.
#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "google/protobuf/message_lite.h"
#include "rankherd/error.h"
#include "rankherd/method.h"

namespace rankherd {

class Actor {
 public:
  virtual ~Actor() = default;

  // When a job recovers, the actors in the workers that stay are destroyed, and its new driver
  // creates them again. This is what the next of the same role inherits. It must hold no
  // communicator.
  virtual std::any Bequeath() { return {}; }
};

// This worker's place in a collective group that the controller built.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  virtual const std::string& name() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Differs for each group, and for each time that a group is built anew.
  virtual int64_t epoch() const { return 0; }

  // Waits for every member's data, relayed by the controller, and returns it by rank. It is for the
  // few bytes that connect a communicator.
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string_view data) = 0;
};

// Valid for the life of the worker. Not meant to be derived from: it will gain methods.
class ActorContext {
 public:
  // In the gang.
  virtual int rank() const = 0;
  virtual int gang_size() const = 0;

  // "cpu" or "cuda:N".
  virtual const std::string& device() const = 0;

  // Fails unless the driver has created the group, with this worker in it. To communicate, see
  // collective.h.
  virtual absl::StatusOr<std::unique_ptr<Rendezvous>> JoinGroup(std::string_view name) = 0;

  // An actor that was created earlier in this worker, or null.
  virtual Actor* FindColocated(std::string_view role) = 0;

  // In a constructor: what the last actor of its role in this worker bequeathed, if anything.
  virtual std::any inheritance() const { return {}; }

  // In a method: hands its caller a result ahead of the reply; see Future::TakeEarly().
  virtual void SendEarly(const google::protobuf::MessageLite& /*result*/) {}

  // In a method: whether its caller has given it up; see Future::Cancel(). The ranks of a gang
  // learn of that at different times, so they must agree before they leave out a collective.
  virtual bool cancelled() const { return false; }

 protected:
  ~ActorContext() = default;
};

namespace internal {

struct ActorType {
  std::function<absl::StatusOr<std::unique_ptr<Actor>>(ActorContext&, const std::string&)> create;
  std::map<std::string, std::function<absl::StatusOr<std::string>(Actor&, const std::string&)>>
      methods;
};

template <class Message>
absl::StatusOr<Message> Parse(const std::string& bytes) {
  Message message;
  if (message.ParseFromString(bytes)) return message;
  return absl::DataLossError("the request is not of the type that its method declares");
}

}  // namespace internal

// Binds the methods of `Type` to member functions of `Class`.
template <class Type, class Class>
class MethodBinder {
 public:
  template <class Request, class Reply>
  MethodBinder& On(Method<Type, Request, Reply> method,
                   absl::StatusOr<Reply> (Class::*function)(const Request&)) {
    type_->methods[std::string(method.name)] =
        [function](Actor& actor, const std::string& bytes) -> absl::StatusOr<std::string> {
      const auto request = internal::Parse<Request>(bytes);
      if (!request.ok()) return request.status();
      const absl::StatusOr<Reply> reply = (static_cast<Class&>(actor).*function)(*request);
      if (!reply.ok()) return reply.status();
      std::string serialized;
      if (reply->SerializeToString(&serialized)) return serialized;
      return absl::OutOfRangeError("the reply exceeds protobuf's limit of 2 GiB");
    };
    return *this;
  }

 private:
  friend class ActorRegistry;
  explicit MethodBinder(internal::ActorType* type) : type_(type) {}

  internal::ActorType* type_;
};

// The actor types that a worker program can host, by name.
class ActorRegistry {
 public:
  // If `create` returns INVALID_ARGUMENT and the driver passes that on, the job is an INVALID_JOB.
  template <class Type, class Class>
  MethodBinder<Type, Class> Add(absl::StatusOr<std::unique_ptr<Class>> (*create)(
      ActorContext&, const typename Type::Config&)) {
    internal::ActorType& type = types_[std::string(Type::kType)];
    type.create = [create](ActorContext& context,
                           const std::string& bytes) -> absl::StatusOr<std::unique_ptr<Actor>> {
      const auto config = internal::Parse<typename Type::Config>(bytes);
      if (!config.ok()) return config.status();
      return create(context, *config);
    };
    return MethodBinder<Type, Class>(&type);
  }

  // For a class whose constructor takes the context and the config, and throws if it fails.
  template <class Type, class Class>
  MethodBinder<Type, Class> Add() {
    return Add<Type, Class>(
        [](ActorContext& context,
           const typename Type::Config& config) -> absl::StatusOr<std::unique_ptr<Class>> {
          return std::make_unique<Class>(context, config);
        });
  }

 private:
  friend int RunWorker(const ActorRegistry& registry);

  std::map<std::string, internal::ActorType> types_;
};

// The rest of a worker's main(). Serves calls until the job ends.
int RunWorker(const ActorRegistry& registry);

}  // namespace rankherd
