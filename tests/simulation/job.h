// A job in the shape of GRPO, the mishap that befalls it, and the error that must come of that.
#pragma once

#include <list>
#include <set>

#include "tests/simulation/process.h"
#include "tests/support/dice.h"

namespace rankherd::simulation {

inline constexpr absl::Duration kTick = absl::Milliseconds(40);

enum class Mishap : uint8_t {
  // None of these is a fault.
  kNone,
  kSlowRank,
  kLongWrite,
  kSuspension,
  // Each of these is.
  kCrash,
  kOomKill,
  kException,
  kStop,
  kWedge,
  kHang,
  kDeviceStall,
  kWrongShape,
  kWrongShapeKillsAnother,
  kSkip,
  kCount,
};

struct Expectation {
  v1::Error::Kind kind = v1::Error::KIND_UNSPECIFIED;
  std::set<std::string> culprits = {};
};

class Job {
 public:
  using Reachable = std::function<bool(const std::string&, const std::string&)>;

  Job(std::string id, int most_slots, Mishap mishap, bool recovers, Dice& dice,
      Reachable reachable);

  const std::string& id() const { return id_; }
  const wire::Submission& submission() const { return submission_; }
  // Of no kind, unless a fault has occurred.
  const Expectation& expectation() const { return expectation_; }
  int stale_messages_refused() const { return stale_messages_refused_; }

  bool was_rescued() const { return was_rescued_; }

  // Each gives the process its script.
  void AdoptRescuer(Process& rescuer);
  void Adopt(const std::shared_ptr<Process>& process);
  // What happens between the processes.
  void Tick();

 private:
  struct Group {
    std::vector<std::string> members;
    // By epoch and sequence number: the digest of each member whose device has come to it.
    std::map<std::pair<int64_t, int64_t>, std::map<std::string, uint64_t>> entered = {};
  };
  struct Message {
    Process* from;
    Process* to;
    int attempt;
    std::function<void()> deliver;
  };

  std::vector<std::string> Ranks(const std::string& gang) const;
  void ScriptDriver(Process& driver);
  void ScriptCall(Process& driver, const std::vector<std::string>& gangs, const std::string& method,
                  int step);
  void ScriptMethod(Process& worker, const std::string& method, int step, int64_t call);
  void ScriptJoin(Process& worker, const std::string& group);
  void ScriptCollective(Process& worker, const std::string& group, const std::string& label,
                        bool afflicted);
  bool AdvanceCollective(Process& worker, const std::string& group_name);
  void ScriptMishap(Process& victim);
  void Expect(v1::Error::Kind kind, const std::string& group = "");

  const std::string id_;
  Dice& dice_;
  const Reachable reachable_;
  wire::Submission submission_;
  std::map<std::string, int> gang_sizes_;
  bool on_stream_;

  Mishap mishap_;
  std::string victim_;
  int mishap_step_;
  Expectation expectation_;
  // Ticks since the suspension began, or -1.
  int suspended_for_ = -1;
  int stale_messages_refused_ = 0;
  bool was_rescued_ = false;

  std::map<std::string, std::shared_ptr<Process>> processes_;
  // Scripts and messages still point to them.
  std::vector<std::shared_ptr<Process>> replaced_;
  std::map<std::string, Group> groups_;
  std::list<Message> in_flight_;
  int64_t calls_ = 0;
};

}  // namespace rankherd::simulation
