// rankherd's side of calls.py: bench-echo FOLDER. It starts a cluster there and submits a job whose
// driver is this same program, which writes its figures to FOLDER/figures.json.
#include "bench/echo.h"

#include "absl/time/clock.h"
#include "cli/controller_client.h"
#include "cli/local_cluster.h"
#include "common/file.h"
#include "common/os/process.h"
#include "nlohmann/json.hpp"
#include "rankherd/driver.h"
#include "runtime/exception.h"
#include "runtime/init.h"

namespace rankherd {
namespace {

// peers/ray_calls.py has the same two.
constexpr int kFanOut = 16;
constexpr int kInFlight = 1000;

double SecondsNow() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

// Over two seconds, after half a second of warming up.
double TimesASecond(absl::FunctionRef<void()> work) {
  for (const double start = SecondsNow(); SecondsNow() < start + 0.5;) work();
  const double start = SecondsNow();
  int times = 0;
  for (; SecondsNow() < start + 2; ++times) work();
  return times / (SecondsNow() - start);
}

ActorGroup<Echo> StartEchoes(Job& job, const std::string& name, int count) {
  const Gang gang = ValueOrThrow(
      job.Spawn({.name = name, .program = "bench-echo-worker", .slotless_size = count}));
  ActorGroup<Echo> echoes = ValueOrThrow(gang.Create<Echo>(name, {}).Get());
  ValueOrThrow(echoes.Broadcast(Echo::kEcho, {}).Get());
  return echoes;
}

absl::Status TimeCalls(Job& job) {
  const nlohmann::json argument = nlohmann::json::parse(job.argument());
  Echo::Number number;
  number.set_value(1);
  nlohmann::json figures;

  const ActorGroup<Echo> one = StartEchoes(job, "one", 1);
  figures["first_call"] = SecondsNow() - argument["start"].get<double>();
  figures["one_at_a_time"] =
      TimesASecond([&] { ValueOrThrow(one.Call(0, Echo::kEcho, number).Get()); });
  figures["pipelined"] = kInFlight * TimesASecond([&] {
                           std::vector<Future<Echo::Number>> calls;
                           calls.reserve(kInFlight);
                           for (int i = 0; i < kInFlight; ++i)
                             calls.push_back(one.Call(0, Echo::kEcho, number));
                           for (const Future<Echo::Number>& call : calls) ValueOrThrow(call.Get());
                         });

  const double start = SecondsNow();
  const ActorGroup<Echo> many = StartEchoes(job, "many", kFanOut);
  figures["start_many"] = SecondsNow() - start;
  figures["fan_out"] =
      TimesASecond([&] { ValueOrThrow(many.Broadcast(Echo::kEcho, number).Get()); });
  return ReplaceFile(argument["figures"].get<std::string>(), figures.dump());
}

void SubmitCalls(const fs::path& folder) {
  wire::Submission submission;
  submission.set_name("calls");
  submission.set_driver("bench-echo");
  submission.set_argument(
      nlohmann::json{{"start", SecondsNow()}, {"figures", folder / "figures.json"}}.dump());
  const std::unique_ptr<LocalCluster> cluster = ValueOrThrow(LocalCluster::Start({
      .folder = folder,
      .controller_flags = {"--listen", "127.0.0.1:0"},
      .agent_flags = {"--cpu"},
  }));
  const ControllerClient client = ValueOrThrow(ControllerClient::For({cluster->address()}));
  const std::string id = ValueOrThrow(client.Submit(submission));
  wire::JobUpdate update;
  while (!update.settled()) update = ValueOrThrow(client.Watch(id, update.next_note()));
  if (update.status().has_error()) throw std::runtime_error(update.status().error().DebugString());
}

}  // namespace
}  // namespace rankherd

int main(int argc, char** argv) {
  if (rankherd::GetEnv("RANKHERD_JOB")) return rankherd::RunDriver(rankherd::TimeCalls);
  if (argc != 2) return 2;
  rankherd::InitProcess();
  rankherd::SubmitCalls(argv[1]);
}
