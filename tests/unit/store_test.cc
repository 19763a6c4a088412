#include "controller/store.h"

#include "tests/unit/controller_core.h"

namespace rankherd {
namespace {

// The same cluster, whose controller is killed.
class StoredController : public ControllerCore {
 protected:
  void Save() {
    ThrowIfError(ValueOrThrow(Store::Open(path_))
                     .Commit(RecordsOf(state_, std::exchange(state_.unsaved, {}))));
  }

  Commands Restart() {
    state_ = ValueOrThrow(Restore(ValueOrThrow(ValueOrThrow(Store::Open(path_)).Load())));
    return Do(Restarted{absl::Seconds(5)});
  }

  // Of an agent that has had all that was sent, and has sent nothing numbered.
  wire::NodeOffer Resumption(const std::string& node) const {
    wire::NodeOffer offer = state_.nodes.at(node).offer;
    offer.set_resumes(true);
    offer.mutable_receipt()->set_received(state_.nodes.at(node).link.Receipt().sent());
    return offer;
  }

  const JobRecord& Job(const std::string& id) const { return *ValueOrThrow(FindJob(state_, id)); }

  const TemporaryFolder folder_;
  const fs::path path_ = folder_.path() / "controller.db";
};

TEST_F(StoredController, AnAgentThatIsAheadOfTheStoredStateMustStartAfresh) {
  Save();
  Spawn(Submit("unsaved", 2));
  const wire::NodeOffer ahead = Resumption("n1");
  Restart();
  EXPECT_TRUE(absl::IsFailedPrecondition(CheckOffer(state_, ahead)));
  EXPECT_OK(CheckOffer(state_, Resumption("n1")));
}

TEST_F(StoredController, ANodeThatDoesNotReturnIsLostAfterTheGraceAndItsTimeout) {
  Spawn(Submit("a", 2, /*node_timeout=*/3));
  Save();
  Restart();
  Do(NodeJoined{Resumption("n0")});
  Pass(absl::Seconds(7), {"n0"});
  EXPECT_THAT(Job("a").waiting_for, HasSubstr("to find the controller"));
  Pass(absl::Seconds(2), {"n0"});
  EXPECT_EQ(Job("a").error.value_or(v1::Error()).kind(), v1::Error::NODE_LOST);
}

TEST_F(StoredController, AnErrorIsWrittenAgainUntilItIsKnownToBeInItsFile) {
  Exit(Spawn(Submit("a", 2))[0]);
  Pass(absl::Seconds(1));
  Save();
  ASSERT_EQ(Restart().errors.size(), 1);
  Do(ErrorRecorded{Job("a").number});
  Save();
  EXPECT_THAT(Restart().errors, IsEmpty());
}

TEST_F(StoredController, AJobWhoseSecretsNobodyKeptFailsByTheirNames) {
  wire::Submission submission;
  submission.add_reservations()->set_slots(3);
  (*submission.mutable_secrets())["HF_TOKEN"] = "hunter2";
  Do(JobSubmitted{"a", submission});
  Save();
  Restart();
  Join("n2", 3);
  Pass(absl::Seconds(26), {"n2"});
  EXPECT_THAT(Job("a").error.value_or(v1::Error()).summary(),
              HasSubstr("no agent had kept HF_TOKEN"));
  EXPECT_THAT(Job("a").processes, IsEmpty());
}

}  // namespace
}  // namespace rankherd
