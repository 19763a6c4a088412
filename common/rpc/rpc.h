// This file creates gRPC servers and channels with rankherd's settings. It is slow to compile, so
// include it only where RPCs are made or served.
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
  // The address that the server listens on. If port 0 was requested, this has the port that was
  // bound.
  Address address;
};

// The size limit of one gRPC request. It does not limit actor payloads, which are split into much
// smaller frames.
inline constexpr int kMaxRequestBytes = 64 << 20;

struct RpcServerOptions {
  Address address;
  // The server's certificate and key. If this is unset, the server does not use TLS.
  std::optional<TlsIdentity> identity = {};
  int max_connections = 0;
};

absl::StatusOr<RpcServer> StartRpcServer(const RpcServerOptions& options, grpc::Service& service);

// Opens a channel with its own TCP connection. Without `trust`, the connection is not encrypted.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const std::optional<TlsTrust>& trust = {});

void PresentToken(grpc::ClientContext& context, std::string_view token);
absl::Status CheckToken(const grpc::ServerContextBase& context, std::string_view token);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace rankherd
