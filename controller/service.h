// ControllerService implements the controller's gRPC API by forwarding calls to ControllerShell.
#pragma once

#include <string>

#include "controller/agent_stream.h"

namespace rankherd {

// Unary calls use gRPC's "streamed unary" mode, so that the token is checked before the request is
// read.
class ControllerService final
    : public wire::Controller::WithCallbackMethod_Attach<wire::Controller::StreamedUnaryService> {
 public:
  template <class Request, class Reply>
  using Call = grpc::ServerUnaryStreamer<Request, Reply>;
  using Context = grpc::ServerContext;
  using Empty = google::protobuf::Empty;

  ControllerService(ControllerShell& shell, std::string token, wire::ControllerFacts facts)
      : shell_(shell), token_(std::move(token)), facts_(std::move(facts)) {}

 private:
  grpc::Status StreamedSubmit(Context* context, Call<wire::Submission, wire::JobId>* call) override;
  grpc::Status StreamedCancel(Context* context, Call<wire::CancelRequest, Empty>* call) override;
  grpc::Status StreamedStatus(Context* context,
                              Call<wire::StatusRequest, v1::ClusterStatus>* call) override;
  grpc::Status StreamedWatch(Context* context,
                             Call<wire::WatchRequest, wire::JobUpdate>* call) override;
  grpc::Status StreamedReadLog(Context* context,
                               Call<wire::LogRequest, wire::LogChunk>* call) override;
  grpc::Status StreamedReadStacks(Context* context, Call<wire::JobId, wire::Stacks>* call) override;
  grpc::Status StreamedDrain(Context* context, Call<wire::DrainRequest, Empty>* call) override;
  grpc::Status StreamedInspectNodes(Context* context,
                                    Call<wire::Inspects, wire::Inspections>* call) override;
  grpc::Status StreamedIntroduce(Context* context,
                                 Call<Empty, wire::ControllerFacts>* call) override;
  grpc::Status StreamedLeave(Context* context, Call<wire::Departure, Empty>* call) override;
  AgentReactor* Attach(grpc::CallbackServerContext* context) override;

  // Checks the token, reads the request, and replies with `handle(request)`, which returns either
  // the reply or an error status.
  template <class Request, class Reply, class Handle>
  grpc::Status Answer(const Context* context, Call<Request, Reply>* call, Handle handle) const;

  ControllerShell& shell_;
  const std::string token_;
  const wire::ControllerFacts facts_;
};

}  // namespace rankherd
