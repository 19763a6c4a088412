// KeptSamples keeps the completions and the scores of the steps that are under way, so that the
// driver that takes over after a fault need not generate or score them again. It also keeps the
// pieces of unfinished samples that a ProgressKeeper gives it.
//
// A result is stored under a digest of its request, in the file samples/STEP.ATTEMPT of the job's
// own folder. Results are written in the background and never synced, and a write may fail: a
// result that is missing is only computed again. Only the version of the weights that a new driver
// starts from is written at once, by the constructor.
#pragma once

#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/file.h"
#include "common/mailbox.h"
#include "rankherd/wire/kept_samples.pb.h"
#include "training/roles/begun_samples.h"

namespace rankherd {

// Only Keep() is thread-safe.
class KeptSamples {
 public:
  // Removes all results, for a job that may have computed them wrongly.
  static absl::Status Discard(const fs::path& job_folder);
  static std::string KeyOf(std::initializer_list<std::string_view> request);

  // Reads what earlier drivers kept for `next_step`, and for the `staleness` steps before it, whose
  // requests may still be needed. It removes the results of later steps, which came from weights
  // that the job no longer has. `version` is that of the weights which the job has been restored
  // to.
  KeptSamples(const fs::path& job_folder, int attempt, int next_step, int64_t version,
              int staleness);
  ~KeptSamples() { writes_->Close(); }

  // These two see only the results of earlier drivers, and each result is given out once.
  bool Has(const std::string& key) const { return earlier_.contains(key); }
  std::optional<wire::KeptResult> Take(const std::string& key);
  // Returns how far an earlier driver got with a request's samples.
  BegunSamples TakeBegun(const std::string& key);

  int64_t NewLaunch() { return ++launch_; }
  void Keep(int step, wire::KeptResult result) const { writes_->Push({step, std::move(result)}); }
  // Forgets the results that no driver could need once `step` has begun.
  void BeginStep(int step);

 private:
  struct Write {
    int step;
    // If this is unset, the files of the steps before `step` are to be removed.
    std::optional<wire::KeptResult> result;
  };

  struct Begun {
    int64_t launch = 0;
    BegunSamples samples;
  };

  // These leave out what was sampled from a later version of the weights than `version`. Read()
  // returns the version that the file's driver was restored to, if the file has that.
  std::optional<int64_t> Read(const fs::path& path, int64_t version);
  void AddPieces(const wire::KeptResult& result, int64_t version);
  // Returns whether every result of `batch` has been stored. `preface` comes before the new records
  // of each file.
  static bool WriteBatch(const fs::path& folder, int attempt, std::string_view preface,
                         const std::vector<Write>& batch);

  const int first_step_;
  const int staleness_;
  std::multimap<std::string, wire::KeptResult> earlier_;
  std::map<std::string, Begun> begun_;
  int64_t launch_;
  const std::shared_ptr<Mailbox<Write>> writes_ = std::make_shared<Mailbox<Write>>();
};

}  // namespace rankherd
