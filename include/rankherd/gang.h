// This file defines the driver's handles to workers (Gang) and to the actors in them (ActorGroup).
//
// A gang is a set of worker processes, with ranks that count from 0. Each worker runs one call at a
// time. Workers that get the same calls get them in the same order, even if different threads made
// the calls. Collectives inside methods therefore match up, even when several actors share the
// workers. Handles are copyable and thread-safe, and no call blocks its caller.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "google/protobuf/repeated_ptr_field.h"
#include "rankherd/future.h"
#include "rankherd/method.h"

namespace rankherd {

struct GroupMember {
  std::string gang;
  int rank = 0;
};

namespace internal {

// Callees says which ranks a batch of calls goes to. Calls to several ranks are numbered and are
// never dropped, because the ranks may run collectives in them.
enum class Callees : uint8_t { kOneRank, kSomeRanks, kAllRanks };

struct CallBatch {
  std::string_view role;
  // The name of the method to call or, if `create` is set, of the actor type to construct.
  std::string_view name;
  bool create = false;
  // The payloads go to consecutive ranks, starting with `first_rank`.
  int first_rank = 0;
  std::vector<Payload> payloads = {};
};

class GangChannel {
 public:
  virtual ~GangChannel() = default;
  virtual const std::string& name() const = 0;
  virtual const std::string& device() const = 0;
  virtual int size() const = 0;
  // Sends the calls. With kAllRanks, they fail unless there is exactly one payload per rank.
  virtual std::shared_ptr<Replies> Send(CallBatch batch, Callees callees) = 0;
  // Returns the actor type of `role`, or "" unless the role has been or is being created.
  virtual std::string TypeOf(std::string_view role) const = 0;
};

absl::Status CheckType(const GangChannel& gang, std::string_view role, std::string_view type);

// This gives the Python bindings access to a gang's channel.
struct GangParts;

// Returns the serialized message, or null if it is too large. A null payload fails its call.
Payload Serialize(const google::protobuf::MessageLite& message);

}  // namespace internal

// An ActorGroup is a handle to the actors of one role. Each worker of a gang hosts one of those
// actors.
template <class Type>
class ActorGroup {
 public:
  int size() const { return channel_->size(); }

  // Calls `method` on a single rank.
  template <class Request, class Reply>
  Future<Reply> Call(int rank, Method<Type, Request, Reply> method, const Request& request) const {
    return Send<Reply>(method.name, rank, {internal::Serialize(request)}, Callees::kOneRank)
        .Then([](std::vector<Reply> replies) { return std::move(replies.front()); });
  }

  // Calls every rank with the same request, and returns the replies in rank order.
  template <class Request, class Reply>
  Future<std::vector<Reply>> Broadcast(Method<Type, Request, Reply> method,
                                       const Request& request) const {
    return Send<Reply>(method.name, 0, std::vector(size(), internal::Serialize(request)),
                       Callees::kAllRanks);
  }

  // Calls each rank with `requests[rank]`, and returns the replies in rank order.
  template <class Request, class Reply>
  Future<std::vector<Reply>> Scatter(Method<Type, Request, Reply> method,
                                     const std::vector<Request>& requests) const {
    std::vector<internal::Payload> payloads;
    payloads.reserve(requests.size());
    for (const Request& request : requests) payloads.push_back(internal::Serialize(request));
    return Send<Reply>(method.name, 0, std::move(payloads), Callees::kAllRanks);
  }

  // Works like Scatter(), but a request that several ranks point to is serialized only once. None
  // of the pointers may be null.
  template <class Request, class Reply>
  Future<std::vector<Reply>> ScatterShared(
      Method<Type, Request, Reply> method,
      const std::vector<std::shared_ptr<const Request>>& requests) const {
    return Send<Reply>(method.name, 0, SerializeEachOnce(requests), Callees::kAllRanks);
  }

  // Works like ScatterShared(), but calls only the consecutive ranks that start at `first_rank`,
  // one for each request. Those ranks may run collectives among themselves in the call.
  template <class Request, class Reply>
  Future<std::vector<Reply>> ScatterFrom(
      int first_rank, Method<Type, Request, Reply> method,
      const std::vector<std::shared_ptr<const Request>>& requests) const {
    return Send<Reply>(method.name, first_rank, SerializeEachOnce(requests), Callees::kSomeRanks);
  }

  // Splits the request's repeated field `items` evenly into consecutive chunks, one for each rank,
  // and merges the replies into one message in rank order. Every rank gets the request's other
  // fields, and is called even if its chunk is empty.
  template <class Request, class Reply, class Item>
  Future<Reply> Split(Method<Type, Request, Reply> method, Request request,
                      google::protobuf::RepeatedPtrField<Item>* (Request::*items)()) const {
    google::protobuf::RepeatedPtrField<Item> all;
    all.Swap((request.*items)());
    std::vector<Request> requests(size(), request);
    for (int i = 0; i < all.size(); ++i) {
      (requests[int64_t{i} * size() / all.size()].*items)()->Add(std::move(all[i]));
    }
    return Scatter(method, requests).Then([](const std::vector<Reply>& replies) {
      Reply gathered;
      for (const Reply& reply : replies) gathered.MergeFrom(reply);
      return gathered;
    });
  }

 private:
  friend class Gang;
  using Callees = internal::Callees;

  template <class Request>
  static std::vector<internal::Payload> SerializeEachOnce(
      const std::vector<std::shared_ptr<const Request>>& requests) {
    std::map<const Request*, internal::Payload> serialized;
    std::vector<internal::Payload> payloads;
    payloads.reserve(requests.size());
    for (const std::shared_ptr<const Request>& request : requests) {
      const auto [entry, is_new] = serialized.try_emplace(request.get());
      if (is_new) entry->second = internal::Serialize(*request);
      payloads.push_back(entry->second);
    }
    return payloads;
  }

  ActorGroup(std::shared_ptr<internal::GangChannel> channel, std::string role)
      : channel_(std::move(channel)), role_(std::move(role)) {}

  template <class Reply>
  Future<std::vector<Reply>> Send(std::string_view method, int first_rank,
                                  std::vector<internal::Payload> payloads, Callees callees) const {
    auto replies = channel_->Send(
        {.role = role_, .name = method, .first_rank = first_rank, .payloads = std::move(payloads)},
        callees);
    return {replies, [replies]() -> absl::StatusOr<std::vector<Reply>> {
              const auto received = replies->Get();
              if (!received.ok()) return received.status();
              std::vector<Reply> parsed;
              for (const internal::Payload& payload : *received) {
                if (!parsed.emplace_back().ParseFromString(*payload)) {
                  return absl::DataLossError("a reply is not of the type that its method declares");
                }
              }
              return parsed;
            }};
  }

  std::shared_ptr<internal::GangChannel> channel_;
  std::string role_;
};

class Gang {
 public:
  // Gangs come from Job::Spawn(); this constructor is not part of the API.
  explicit Gang(std::shared_ptr<internal::GangChannel> channel) : channel_(std::move(channel)) {}

  const std::string& name() const { return channel_->name(); }
  int size() const { return channel_->size(); }
  // Returns the kind of device that the workers use, which is "cpu" or "cuda".
  const std::string& device() const { return channel_->device(); }

  // Returns all of the gang's ranks in order, in the form that Job::CreateGroup() takes.
  std::vector<GroupMember> members() const {
    std::vector<GroupMember> all(size(), {.gang = name()});
    for (int rank = 0; rank < size(); ++rank) all[rank].rank = rank;
    return all;
  }

  bool hosts(std::string_view role) const { return !channel_->TypeOf(role).empty(); }

  // Returns the actors that were created with this role. It returns NOT_FOUND if there are none,
  // and FAILED_PRECONDITION if they are not of type `Type`.
  template <class Type>
  absl::StatusOr<ActorGroup<Type>> Find(const std::string& role) const {
    absl::Status found = internal::CheckType(*channel_, role, Type::kType);
    if (!found.ok()) return found;
    return ActorGroup<Type>(channel_, role);
  }

  // Constructs an actor in every worker. `role` is the actors' name in status, logs and errors.
  template <class Type>
  Future<ActorGroup<Type>> Create(const std::string& role,
                                  const typename Type::Config& config) const {
    auto replies = channel_->Send({.role = role,
                                   .name = Type::kType,
                                   .create = true,
                                   .payloads = std::vector(size(), internal::Serialize(config))},
                                  internal::Callees::kAllRanks);
    return {
        replies,
        [replies, group = ActorGroup<Type>(channel_, role)]() -> absl::StatusOr<ActorGroup<Type>> {
          const auto received = replies->Get();
          if (!received.ok()) return received.status();
          return group;
        }};
  }

 private:
  friend struct internal::GangParts;

  std::shared_ptr<internal::GangChannel> channel_;
};

}  // namespace rankherd
