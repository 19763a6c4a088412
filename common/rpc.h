// gRPC with this project's defaults. Slow to compile: include it only where RPCs are made or
// served.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "grpcpp/channel.h"
#include "grpcpp/server.h"
#include "rankherd/wire/services.grpc.pb.h"

namespace rankherd {

// Raised whenever a controller and an agent of different builds could misunderstand each other.
inline constexpr int kProtocolVersion = 2;

struct RpcServer {
  std::unique_ptr<grpc::Server> server;
  // With the port that was bound, where 0 was asked for.
  Address address;
};

absl::StatusOr<RpcServer> StartRpcServer(const Address& address, grpc::Service& service);

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address);

void PresentToken(grpc::ClientContext& context, std::string_view token);
absl::Status CheckToken(const grpc::ServerContext& context, std::string_view token);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace rankherd
