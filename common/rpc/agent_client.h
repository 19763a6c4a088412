// AgentClient calls the service of one agent. proto/rankherd/wire/services.proto describes the
// calls.
#pragma once

#include <memory>
#include <span>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "rankherd/wire/agent.pb.h"

namespace rankherd {

// This class is thread-safe. A call fails with an UNAVAILABLE NETWORK_FAULT if the agent cannot be
// reached, or has not answered within `patience`. It fails with CANCELLED once `stop` is requested.
class AgentClient {
 public:
  // The most bytes that one call may read or write.
  static constexpr int64_t kMaxChunkBytes = 2 << 20;

  AgentClient(const wire::AgentAddress& agent, std::string token, absl::Duration patience,
              std::stop_token stop = {});

  absl::StatusOr<wire::ShardBuffer> Begin(const wire::BeginShard& request) const;
  absl::Status Write(wire::ShardBytes request) const;
  absl::Status Seal(const wire::SealedShard& shard) const;
  absl::StatusOr<wire::ShardList> List(const std::string& job) const;
  absl::Status Read(const wire::ShardBuffer& buffer, int64_t offset, std::span<char> into) const;
  absl::Status Keep(const wire::KeepSnapshots& request) const;
  absl::StatusOr<wire::Gathered> FetchGathered(const wire::GatherId& id) const;

 private:
  class Connection;
  std::shared_ptr<const Connection> connection_;
};

}  // namespace rankherd
