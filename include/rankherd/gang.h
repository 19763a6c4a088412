// Handles to workers and to the actors in them.
//
// A gang is a set of workers with ranks from 0. Each runs its calls one at a time, and all see the
// calls that they share in the same order, whichever threads made them. So collectives inside
// methods line up, even between actors that share workers. Handles are copyable and thread-safe,
// and no call blocks its caller.
#pragma once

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

struct CallBatch {
  std::string_view role;
  // A method, or with `create` an actor type.
  std::string_view name;
  bool create = false;
  // One payload for each rank from `first_rank` on.
  int first_rank = 0;
  std::vector<Payload> payloads = {};
};

class GangChannel {
 public:
  virtual ~GangChannel() = default;
  virtual const std::string& name() const = 0;
  virtual const std::string& device() const = 0;
  virtual int size() const = 0;
  // With `whole_gang`, anything but one payload for each rank is an error.
  virtual std::shared_ptr<Replies> Send(CallBatch batch, bool whole_gang) = 0;
  // Empty unless that role has been created, or is being.
  virtual std::string TypeOf(std::string_view role) const = 0;
};

absl::Status CheckType(const GangChannel& gang, std::string_view role, std::string_view type);

// Null if the message is too large, which fails the call.
Payload Serialize(const google::protobuf::MessageLite& message);

}  // namespace internal

// One actor in each worker of a gang.
template <class Type>
class ActorGroup {
 public:
  int size() const { return channel_->size(); }

  // Calls one rank.
  template <class Request, class Reply>
  Future<Reply> Call(int rank, Method<Type, Request, Reply> method, const Request& request) const {
    return Send<Reply>(method.name, rank, {internal::Serialize(request)}, false)
        .Then([](std::vector<Reply> replies) { return std::move(replies.front()); });
  }

  // Calls every rank with the same request. Replies are by rank.
  template <class Request, class Reply>
  Future<std::vector<Reply>> Broadcast(Method<Type, Request, Reply> method,
                                       const Request& request) const {
    return Send<Reply>(method.name, 0, std::vector(size(), internal::Serialize(request)), true);
  }

  // Calls every rank with its own request.
  template <class Request, class Reply>
  Future<std::vector<Reply>> Scatter(Method<Type, Request, Reply> method,
                                     const std::vector<Request>& requests) const {
    std::vector<internal::Payload> payloads;
    payloads.reserve(requests.size());
    for (const Request& request : requests) payloads.push_back(internal::Serialize(request));
    return Send<Reply>(method.name, 0, std::move(payloads), true);
  }

  // The same, but ranks that point to one request share its bytes. None may be null.
  template <class Request, class Reply>
  Future<std::vector<Reply>> ScatterShared(
      Method<Type, Request, Reply> method,
      const std::vector<std::shared_ptr<const Request>>& requests) const {
    std::map<const Request*, internal::Payload> serialized;
    std::vector<internal::Payload> payloads;
    payloads.reserve(requests.size());
    for (const std::shared_ptr<const Request>& request : requests) {
      const auto [entry, is_new] = serialized.try_emplace(request.get());
      if (is_new) entry->second = internal::Serialize(*request);
      payloads.push_back(entry->second);
    }
    return Send<Reply>(method.name, 0, std::move(payloads), true);
  }

  // Splits the repeated field `items` into even, consecutive runs, one for each rank, and gathers
  // the replies into one by merging them in rank order. Every rank gets the request's other fields,
  // and is called even if its run is empty.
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

  ActorGroup(std::shared_ptr<internal::GangChannel> channel, std::string role)
      : channel_(std::move(channel)), role_(std::move(role)) {}

  template <class Reply>
  Future<std::vector<Reply>> Send(std::string_view method, int first_rank,
                                  std::vector<internal::Payload> payloads, bool whole_gang) const {
    auto replies = channel_->Send(
        {.role = role_, .name = method, .first_rank = first_rank, .payloads = std::move(payloads)},
        whole_gang);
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
  // "cpu" or "cuda".
  const std::string& device() const { return channel_->device(); }

  // All of its ranks in order, for Job::CreateGroup().
  std::vector<GroupMember> members() const {
    std::vector<GroupMember> all(size(), {.gang = name()});
    for (int rank = 0; rank < size(); ++rank) all[rank].rank = rank;
    return all;
  }

  bool hosts(std::string_view role) const { return !channel_->TypeOf(role).empty(); }

  // The actors that were created under that name. NOT_FOUND if there are none.
  template <class Type>
  absl::StatusOr<ActorGroup<Type>> Find(const std::string& role) const {
    absl::Status found = internal::CheckType(*channel_, role, Type::kType);
    if (!found.ok()) return found;
    return ActorGroup<Type>(channel_, role);
  }

  // Constructs an actor in every worker. `role` names them in status, logs and errors.
  template <class Type>
  Future<ActorGroup<Type>> Create(const std::string& role,
                                  const typename Type::Config& config) const {
    auto replies = channel_->Send({.role = role,
                                   .name = Type::kType,
                                   .create = true,
                                   .payloads = std::vector(size(), internal::Serialize(config))},
                                  true);
    return {
        replies,
        [replies, group = ActorGroup<Type>(channel_, role)]() -> absl::StatusOr<ActorGroup<Type>> {
          const auto received = replies->Get();
          if (!received.ok()) return received.status();
          return group;
        }};
  }

 private:
  std::shared_ptr<internal::GangChannel> channel_;
};

}  // namespace rankherd
