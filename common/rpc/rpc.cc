#include "common/rpc/rpc.h"

#include <limits>

#include "absl/log/globals.h"
#include "absl/strings/str_cat.h"
#include "common/rpc/token.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"

namespace rankherd {
namespace {

// The largest reply is a cluster's status. Even for the largest cluster, it is far below this
// limit.
constexpr int kMaxReplyBytes = 1 << 30;
// gRPC refuses a call that would exceed these limits with RESOURCE_EXHAUSTED.
constexpr int kMaxRpcThreads = 256;
constexpr int kMaxCallsOnAConnection = 64;
// The server closes a connection on which the peer has made no call for this long.
constexpr int kIdleConnectionMs = 120'000;

std::shared_ptr<grpc::ServerCredentials> ServerCredentials(
    const std::optional<TlsIdentity>& identity) {
  if (!identity) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({identity->private_key, identity->certificate});
  return grpc::SslServerCredentials(options);
}

}  // namespace

absl::StatusOr<RpcServer> StartRpcServer(const RpcServerOptions& options, grpc::Service& service) {
  const Address& address = options.address;
  RpcServer result = {.server = nullptr, .address = address};
  grpc::ServerBuilder builder;
  // Turn SO_REUSEPORT off, because it would let two controllers share one port without any error.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Turn keep-alive off. It comes with timeouts of 20 s for TCP and a minute for pings, which would
  // break the streams of a suspended job. Dead peers are detected by rankherd's own heartbeats.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, std::numeric_limits<int>::max());
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, options.max_connections);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsOnAConnection);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleConnectionMs);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxRpcThreads));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.AddListeningPort(address.ToString(), ServerCredentials(options.identity),
                           &result.address.port);
  builder.RegisterService(&service);
  {
    // gRPC would log a failure to bind as a page of nested statuses.
    const absl::ScopedStderrThreshold quiet(absl::LogSeverityAtLeast::kFatal);
    result.server = builder.BuildAndStart();
  }
  if (result.server == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address.ToString(),
                     ": the port is in use, or the host is not this machine"));
  }
  return result;
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const std::optional<TlsTrust>& trust) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  if (trust && !trust->name.empty()) arguments.SetSslTargetNameOverride(trust->name);
  return grpc::CreateCustomChannel("dns:///" + address,
                                   trust ? grpc::SslCredentials({trust->authorities, "", ""})
                                         : grpc::InsecureChannelCredentials(),
                                   arguments);
}

void PresentToken(grpc::ClientContext& context, std::string_view token) {
  context.AddMetadata("authorization", Bearer(token));
}

absl::Status CheckToken(const grpc::ServerContextBase& context, std::string_view token) {
  const auto header = context.client_metadata().find("authorization");
  if (header != context.client_metadata().end() &&
      Authorizes({header->second.data(), header->second.size()}, token)) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError(
      "the token was refused; set RANKHERD_TOKEN to the controller's, which by default is in "
      "~/.config/rankherd/token on its machine");
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.raw_code()), std::string(status.message())};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace rankherd
