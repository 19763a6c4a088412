// gRPC with this project's defaults. Slow to compile: include it only where RPCs are made or
// served.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/rpc/address.h"
#include "common/rpc/tls.h"
#include "grpcpp/channel.h"
#include "grpcpp/server.h"
#include "rankherd/wire/services.grpc.pb.h"

namespace rankherd {

struct RpcServer {
  std::unique_ptr<grpc::Server> server;
  // With the port that was bound, where 0 was asked for.
  Address address;
};

// Actor payloads are cut into frames far below this.
inline constexpr int kMaxRequestBytes = 64 << 20;

struct RpcServerOptions {
  Address address;
  // Unset: no TLS.
  std::optional<TlsIdentity> identity = {};
  int max_connections = 0;
};

absl::StatusOr<RpcServer> StartRpcServer(const RpcServerOptions& options, grpc::Service& service);

// Each has a connection of its own. With no `trust`, it is not encrypted.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const std::optional<TlsTrust>& trust = {});

void PresentToken(grpc::ClientContext& context, std::string_view token);
absl::Status CheckToken(const grpc::ServerContextBase& context, std::string_view token);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace rankherd
