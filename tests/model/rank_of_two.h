// One rank of two, whose peer is played by the test.
#pragma once

#include "collectives/communicator.h"
#include "runtime/vitals.h"
#include "tests/support/testing.h"

namespace rankherd {

class LonelyRendezvous final : public Rendezvous {
 public:
  explicit LonelyRendezvous(int size) : size_(size) {}

  const std::string& name() const override { return name_; }
  int rank() const override { return 0; }
  int size() const override { return size_; }
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view data) override {
    return std::vector<std::string>(size_, std::string(data));
  }

 private:
  const std::string name_ = "lonely";
  const int size_;
};

// Completes every all-reduce as if the peer had passed the same, or with `differs`, something else.
class MirrorBackend final : public Backend {
 public:
  absl::StatusOr<std::unique_ptr<Transfer>> Start(const Collective& collective) override {
    struct Done final : Transfer {
      absl::StatusOr<bool> Test() override { return true; }
    };
    ++started;
    collective.output.mul_(differs ? 3 : 2);
    return std::make_unique<Done>();
  }

  std::atomic<int> started = 0;
  bool differs = false;
};

inline LaneCell PublishedLane() { return Vitals::page().lanes[0].Load(); }

}  // namespace rankherd
