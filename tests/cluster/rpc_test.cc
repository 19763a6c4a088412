// What the servers do with requests that no rankherd command would make.
#include "common/rpc/rpc.h"

#include "absl/synchronization/notification.h"
#include "common/version.h"
#include "grpcpp/generic/generic_stub.h"
#include "re2/re2.h"
#include "tests/cluster/jobs.h"

namespace rankherd {
namespace {

// Every method, also one that is added later. A stream of one empty message is a valid call of any.
std::vector<grpc::StatusCode> CallEveryMethod(const std::string& address,
                                              const std::string& service,
                                              const std::string& token) {
  std::string schema;
  RE2::PartialMatch(ValueOrThrow(ReadFile("proto/rankherd/wire/services.proto", 1 << 20)),
                    absl::StrCat("service ", service.substr(service.rfind('.') + 1), " {([^}]*)}"),
                    &schema);
  std::vector<grpc::StatusCode> codes;
  std::string_view rest = schema;
  for (std::string method; RE2::FindAndConsume(&rest, R"(rpc (\w+))", &method);) {
    grpc::ClientContext context;
    if (!token.empty()) PresentToken(context, token);
    const std::string name = absl::StrCat("/", service, "/", method);
    const grpc::Slice nothing(std::string{});
    const grpc::ByteBuffer request(&nothing, 1);
    grpc::ByteBuffer reply;
    absl::Notification done;
    grpc::GenericStub stub(OpenChannel(address));
    stub.UnaryCall(&context, name, {}, &request, &reply, [&](const grpc::Status& status) {
      codes.push_back(status.error_code());
      done.Notify();
    });
    done.WaitForNotification();
  }
  return codes;
}

TEST_F(Jobs, EveryMethodOfTheControllerAndOfAWorkerNeedsTheToken) {
  wire::Submission submission;
  submission.set_name("waits");
  submission.set_driver("cluster_tests");
  submission.set_argument("idle");
  submission.add_reservations()->set_gang("trio");
  submission.mutable_reservations(0)->set_slots(kTrioSize);
  id_ = ValueOrThrow(client_.Submit(submission));
  std::string worker;
  for (const absl::Time give_up = absl::Now() + absl::Minutes(2);
       worker.empty() && absl::Now() < give_up; absl::SleepFor(absl::Milliseconds(20)))
    RE2::PartialMatch(client_.ReadLog(id_, "trio/0", 0).value_or(wire::LogChunk()).data(),
                      "listens on (\\S+)\n", &worker);

  for (const std::string token : {"", "wrong", "a-token-for-test", "a-token-for-testss"}) {
    EXPECT_THAT(
        CallEveryMethod(cluster_->address(), wire::Controller::service_full_name(), token),
        AllOf(testing::SizeIs(testing::Ge(10)), testing::Each(grpc::StatusCode::UNAUTHENTICATED)));
    EXPECT_THAT(CallEveryMethod(worker, wire::Worker::service_full_name(), token),
                ElementsAre(grpc::StatusCode::UNAUTHENTICATED));
  }
  const std::string view_key = ValueOrThrow(client_.Introduce()).view_key();
  EXPECT_THAT(CallEveryMethod(cluster_->address(), wire::Controller::service_full_name(), view_key),
              testing::Each(grpc::StatusCode::UNAUTHENTICATED));
  EXPECT_THAT(CallEveryMethod(cluster_->address(), wire::Controller::service_full_name(),
                              "a-token-for-tests"),
              testing::Not(testing::Contains(grpc::StatusCode::UNAUTHENTICATED)));
}

TEST_F(Jobs, ARequestOverTheLimitIsRefusedAndOneJustUnderItReachesItsDriver) {
  wire::Submission submission;
  submission.set_name("large");
  submission.set_driver("cluster_tests");
  submission.set_argument(std::string(kMaxRequestBytes + 1, 'x'));
  EXPECT_THAT(client_.Submit(submission), FailsWith("64 MiB"));
  grpc::ClientContext context;
  PresentToken(context, "a-token-for-tests");
  wire::JobId id;
  EXPECT_FALSE(wire::Controller::NewStub(OpenChannel(cluster_->address()))
                   ->Submit(&context, submission, &id)
                   .ok());
  EXPECT_THAT(ValueOrThrow(client_.Status("")).jobs(), IsEmpty());
  RunToSuccess("padded:" + std::string(kMaxRequestBytes - 4096, ' '));
}

TEST_F(Jobs, AnAgentOfAnotherProtocolIsToldBothVersions) {
  grpc::ClientContext context;
  PresentToken(context, "a-token-for-tests");
  const auto stub = wire::Controller::NewStub(OpenChannel(cluster_->address()));
  const auto stream = stub->Attach(&context);
  wire::AgentMessage message;
  message.mutable_offer()->set_protocol(999);
  message.mutable_offer()->set_version("9.0.0, commit abc");
  stream->Write(message);
  wire::AgentCommand command;
  EXPECT_FALSE(stream->Read(&command));
  EXPECT_EQ(stream->Finish().error_message(),
            "the agent is rankherd 9.0.0, commit abc, protocol 999, and the controller is " +
                DescribeBuild() + "; install the same version of rankherd on both");
}

TEST(RpcServer, ConnectionsBeyondItsLimitAreRefused) {
  wire::Controller::Service unimplemented;
  const RpcServer rpc =
      ValueOrThrow(StartRpcServer({.address = {"127.0.0.1"}, .max_connections = 2}, unimplemented));
  std::vector<std::unique_ptr<wire::Controller::Stub>> stubs;
  const auto call_anew = [&] {
    grpc::ClientContext context;
    v1::ClusterStatus reply;
    return stubs.emplace_back(wire::Controller::NewStub(OpenChannel(rpc.address.ToString())))
        ->Status(&context, {}, &reply)
        .error_code();
  };
  EXPECT_THAT((std::array{call_anew(), call_anew(), call_anew()}),
              ElementsAre(grpc::StatusCode::UNIMPLEMENTED, grpc::StatusCode::UNIMPLEMENTED,
                          grpc::StatusCode::UNAVAILABLE));
}

}  // namespace
}  // namespace rankherd
