// A fixture that runs scenarios as jobs, on a cluster of real processes.
#pragma once

#include <iostream>
#include <set>

#include "absl/time/clock.h"
#include "cli/controller_client.h"
#include "cli/local_cluster.h"
#include "common/actor_names.h"
#include "common/text.h"
#include "tests/cluster/case_journal.h"
#include "tests/cluster/harness.h"
#include "tests/support/testing.h"

namespace rankherd {

// A sanitizer slows the longest job down more than tenfold.
#ifdef RANKHERD_SANITIZED
inline constexpr absl::Duration kPatience = absl::Minutes(45);
#else
inline constexpr absl::Duration kPatience = absl::Minutes(5);
#endif

class Jobs : public testing::Test {
 protected:
  explicit Jobs(std::string_view gang = "trio", int slots = kTrioSize, int slots_elsewhere = 0)
      : gang_(gang), slots_(slots), slots_elsewhere_(slots_elsewhere) {}

  // Returns once its processes are gone.
  v1::JobStatus Run(const std::string& scenario) {
    wire::Submission submission;
    submission.set_name(scenario.substr(0, 40));
    submission.set_driver("cluster_tests");
    submission.set_argument(scenario);
    submission.add_reservations()->set_gang(gang_);
    submission.mutable_reservations(0)->set_slots(slots_);
    *submission.mutable_timeouts() = timeouts_;
    (*submission.mutable_env())["TMPDIR"] = folder_.path();
    id_ = ValueOrThrow(client_.Submit(submission));

    wire::JobUpdate update;
    for (const absl::Time give_up = absl::Now() + kPatience;
         !update.settled() && absl::Now() < give_up;) {
      update = ValueOrThrow(client_.Watch(id_, update.next_note()));
    }
    EXPECT_TRUE(update.settled());
    return update.status();
  }

  v1::Error RunToError(const std::string& scenario, v1::Error::Kind kind,
                       const std::set<std::string>& culprits) {
    v1::Error error = Run(scenario).error();
    std::set<std::string> named;
    for (const v1::ActorRef& culprit : error.culprits()) {
      EXPECT_GT(culprit.pid(), 0);
      named.insert(LabelOf(culprit));
    }
    EXPECT_EQ(v1::Error::Kind_Name(error.kind()), v1::Error::Kind_Name(kind)) << error.summary();
    EXPECT_EQ(named, culprits) << error.summary();
    return error;
  }

  void RunToSuccess(const std::string& scenario) {
    const v1::JobStatus job = Run(scenario);
    EXPECT_EQ(job.state(), "SUCCEEDED") << job.error().DebugString();
  }

  // Runs the tests that match `filter` in a driver, and in a new job after each crash. Returns a
  // line for each crash, and one for each job in which tests failed.
  std::vector<std::string> RunInDriver(const std::string& filter) {
    std::vector<std::string> failures;
    for (size_t tried = 0;;) {
      const v1::JobStatus job = Run("suite:" + filter);
      std::cout << LogOf("driver/0");
      if (job.state() == "SUCCEEDED") return failures;
      const std::vector<std::string> journal = ReadCaseJournal(folder_.path());
      const std::string& summary = job.error().summary();
      if (summary.ends_with(kTestsFailed) ||
          std::exchange(tried, journal.size()) == journal.size()) {
        failures.push_back(summary);
        return failures;
      }
      failures.push_back(absl::StrCat(journal.back(), ": ", summary));
    }
  }

  std::string LogOf(const std::string& actor) const {
    return ValueOrThrow(client_.ReadLog(id_, actor, 0)).data();
  }

  static std::string EvidenceText(const v1::Error& error, const std::string& name) {
    const auto found = error.evidence().fields().find(name);
    return found == error.evidence().fields().end() ? "" : ToJson(found->second);
  }

  const std::string gang_;
  const int slots_;
  // The job's slots that the test itself provides, with another agent.
  const int slots_elsewhere_;
  wire::Submission::Timeouts timeouts_;
  std::string id_;
  const TemporaryFolder folder_;
  const std::unique_ptr<LocalCluster> cluster_ = ValueOrThrow(LocalCluster::Start({
      .folder = folder_.path(),
      .controller_flags = {"--listen", "127.0.0.1:0"},
      .agent_flags = {"--slots", absl::StrCat(slots_ - slots_elsewhere_), "--share-gpus"},
  }));
  const ControllerClient client_ = ValueOrThrow(ControllerClient::For({cluster_->address()}));
};

}  // namespace rankherd
