// This file lets a worker program define actors and serve calls to them.
//
//   int main() {
//     ActorRegistry registry;
//     registry.Add<Counter>(&CounterActor::Create).On(Counter::kAdd, &CounterActor::Add);
//     return RunWorker(registry);
//   }
//
// A worker runs all actor constructors and methods on its main thread, one at a time. If a method
// returns an error, the caller's future gets that error and the actor stays alive. A method that
// throws an exception fails the job, and so does a method that stalls (see progress.h). A method
// can also defer its reply, so that the actor serves many calls at once (see responder.h).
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
#include "rankherd/responder.h"

namespace rankherd {

class Actor {
 public:
  virtual ~Actor() = default;

  // Returns state that should survive a recovery, such as model weights. When a job recovers, the
  // actors in the surviving workers are destroyed, and the new driver creates them again. The next
  // actor of the same role in this worker gets the returned value from ActorContext::inheritance().
  // The value must not hold a communicator.
  virtual std::any Bequeath() { return {}; }
};

// A Rendezvous is this worker's membership in a collective group that the controller has created.
// The members use it to bootstrap a communicator.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  virtual const std::string& name() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Returns a number that identifies the group. It changes whenever the group is created again.
  virtual int64_t epoch() const { return 0; }

  // Sends `data` to all members through the controller, waits for theirs, and returns every
  // member's data by rank. Use it only for small bootstrap data, such as NCCL's unique id.
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string_view data) = 0;
};

// An ActorContext gives an actor access to the worker that hosts it, and is valid for the life of
// that worker. Do not derive from this class, because it will gain methods.
class ActorContext {
 public:
  // Returns this worker's rank in its gang.
  virtual int rank() const = 0;
  virtual int gang_size() const = 0;

  // Returns this worker's device, which is "cpu" or "cuda:N".
  virtual const std::string& device() const = 0;

  // Joins the named collective group. It fails unless the driver has created the group with this
  // worker as a member. To run collectives, use CollectiveGroup from collective.h.
  virtual absl::StatusOr<std::unique_ptr<Rendezvous>> JoinGroup(std::string_view name) = 0;

  // Returns the actor with this role that was created earlier in this worker, or null.
  virtual Actor* FindColocated(std::string_view role) = 0;

  // Returns the value of Actor::Bequeath() from the previous actor of the same role in this worker,
  // or an empty value if there was none. Call it from an actor's constructor.
  virtual std::any inheritance() const { return {}; }

  // Streams a partial result to the caller of the running method, ahead of the final reply. The
  // caller reads it with Future::TakeEarly().
  virtual void SendEarly(const google::protobuf::MessageLite& /*result*/) {}

  // Returns whether the caller has cancelled the running method (see Future::Cancel()). The ranks
  // of a gang learn of a cancellation at different times, so they must agree among themselves
  // before they skip a collective.
  virtual bool cancelled() const { return false; }

 protected:
  ~ActorContext() = default;
};

namespace internal {

struct DeferredMethod {
  std::function<void(Actor&, const std::string&, const std::shared_ptr<DeferredCall>&)> begin;
  absl::Duration limit;
};

struct ActorType {
  std::function<absl::StatusOr<std::unique_ptr<Actor>>(ActorContext&, const std::string&)> create;
  std::map<std::string, std::function<absl::StatusOr<std::string>(Actor&, const std::string&)>>
      methods;
  std::map<std::string, DeferredMethod> deferred_methods;
};

template <class Message>
absl::StatusOr<Message> Parse(const std::string& bytes) {
  Message message;
  if (message.ParseFromString(bytes)) return message;
  return absl::DataLossError("the request is not of the type that its method declares");
}

}  // namespace internal

// A MethodBinder binds the methods that `Type` declares to member functions of `Class`.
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
      return internal::SerializeReply((static_cast<Class&>(actor).*function)(*request));
    };
    return *this;
  }

  // Binds a method that only begins its work, and replies later through the Responder. `limit` is
  // the time that each call has for its reply, unless Responder::ExpectWithin() changes it.
  template <class Request, class Reply>
  MethodBinder& OnDeferred(Method<Type, Request, Reply> method,
                           void (Class::*function)(const Request&, const Responder<Reply>&),
                           absl::Duration limit) {
    const auto begin = [function](Actor& actor, const std::string& bytes,
                                  const std::shared_ptr<internal::DeferredCall>& call) {
      const auto request = internal::Parse<Request>(bytes);
      if (!request.ok()) return call->Finish(request.status());
      (static_cast<Class&>(actor).*function)(*request, Responder<Reply>(call));
    };
    type_->deferred_methods[std::string(method.name)] = {begin, limit};
    return *this;
  }

 private:
  friend class ActorRegistry;
  explicit MethodBinder(internal::ActorType* type) : type_(type) {}

  internal::ActorType* type_;
};

// An ActorRegistry holds the actor types that a worker program can host, by name.
class ActorRegistry {
 public:
  // Registers the actor type `Type`, whose instances are made by `create`. If `create` returns
  // INVALID_ARGUMENT and the driver returns that error, the job fails as INVALID_JOB.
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

  // Registers the actor type `Type`, whose instances are made by the constructor of `Class`. The
  // constructor takes the context and the config, and throws if it fails.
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

// Serves actor calls until the job ends. A worker's main() should return the result.
int RunWorker(const ActorRegistry& registry);

}  // namespace rankherd
