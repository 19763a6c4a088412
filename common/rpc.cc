#include "common/rpc.h"

#include <limits>

#include "absl/log/globals.h"
#include "absl/strings/str_cat.h"
#include "common/token.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"

namespace rankherd {
namespace {

// Control messages only; actor payloads are cut into frames far below this.
constexpr int kMaxRpcBytes = 64 << 20;

}  // namespace

absl::StatusOr<RpcServer> StartRpcServer(const Address& address, grpc::Service& service) {
  RpcServer result = {.server = nullptr, .address = address};
  grpc::ServerBuilder builder;
  // With SO_REUSEPORT, two controllers would share one port in silence.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // A server's keep-alive brings deadlines of 20 s for TCP and a minute for pings, which would
  // break the streams of a job that is suspended. Heartbeats tell who is alive.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, std::numeric_limits<int>::max());
  builder.SetMaxReceiveMessageSize(kMaxRpcBytes);
  builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(),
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

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxRpcBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  return grpc::CreateCustomChannel("dns:///" + address, grpc::InsecureChannelCredentials(),
                                   arguments);
}

void PresentToken(grpc::ClientContext& context, std::string_view token) {
  context.AddMetadata("authorization", Bearer(token));
}

absl::Status CheckToken(const grpc::ServerContext& context, std::string_view token) {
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
