#include "agent/farewell.h"

#include "absl/time/clock.h"
#include "common/rpc/rpc.h"
#include "rankherd/wire/services.grpc.pb.h"

namespace rankherd {

void SendFarewell(const wire::Farewell& farewell) {
  std::optional<TlsTrust> trust;
  if (farewell.has_authorities()) trust = {farewell.authorities()};
  grpc::ClientContext context;
  PresentToken(context, farewell.token());
  context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(1)));
  google::protobuf::Empty nothing;
  wire::Controller::NewStub(OpenChannel(farewell.controller(), trust))
      ->Leave(&context, farewell.departure(), &nothing);
}

}  // namespace rankherd
