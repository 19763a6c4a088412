// The controller's gRPC face.
#pragma once

#include <string>

#include "common/rpc.h"
#include "controller/shell.h"

namespace rankherd {

class ControllerService final : public wire::Controller::Service {
 public:
  ControllerService(ControllerShell& shell, std::string token)
      : shell_(shell), token_(std::move(token)) {}

  grpc::Status Submit(grpc::ServerContext* context, const wire::Submission* submission,
                      wire::JobId* id) override;
  grpc::Status Cancel(grpc::ServerContext* context, const wire::JobId* id,
                      google::protobuf::Empty* reply) override;
  grpc::Status Status(grpc::ServerContext* context, const wire::JobId* id,
                      v1::ClusterStatus* status) override;
  grpc::Status Watch(grpc::ServerContext* context, const wire::WatchRequest* request,
                     wire::JobUpdate* update) override;
  grpc::Status ReadLog(grpc::ServerContext* context, const wire::LogRequest* request,
                       wire::LogChunk* chunk) override;
  grpc::Status ReadStacks(grpc::ServerContext* context, const wire::JobId* id,
                          wire::Stacks* stacks) override;
  grpc::Status Attach(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<wire::AgentCommand, wire::AgentMessage>* stream) override;

 private:
  grpc::Status Guarded(const grpc::ServerContext* context,
                       absl::FunctionRef<absl::Status()> handle) const;

  ControllerShell& shell_;
  const std::string token_;
};

}  // namespace rankherd
