#include "training/recovery/kept_samples.h"

#include <fcntl.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <openssl/evp.h>
#include <sys/stat.h>

#include <algorithm>
#include <sstream>
#include <thread>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

fs::path SamplesIn(const fs::path& job_folder) { return job_folder / "samples"; }

int StepOfFile(const fs::path& file) {
  int step = 0;
  return absl::SimpleAtoi(file.stem().string(), &step) ? step : 0;
}

int AttemptOfFile(const fs::path& file) {
  int attempt = 0;
  return absl::SimpleAtoi(absl::StripPrefix(file.extension().string(), "."), &attempt) ? attempt
                                                                                       : 0;
}

int64_t LatestVersionOf(const wire::Completion& completion) {
  return completion.versions().rbegin()->version();
}

uint32_t ChecksumOf(const wire::KeptRecord& record) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(record.result()));
}

std::string RecordOf(const wire::KeptResult& result) {
  wire::KeptRecord record;
  record.set_result(result.SerializeAsString());
  record.set_crc32c(ChecksumOf(record));
  std::ostringstream bytes;
  google::protobuf::util::SerializeDelimitedToOstream(record, &bytes);
  return std::move(bytes).str();
}

}  // namespace

absl::Status KeptSamples::Discard(const fs::path& job_folder) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "removing " + SamplesIn(job_folder).string());
  return RemoveTree(SamplesIn(job_folder));
}

std::string KeptSamples::KeyOf(std::initializer_list<std::string_view> request) {
  std::string text;
  for (const std::string_view part : request) absl::StrAppend(&text, part.size(), ":", part);
  std::string digest(32, '\0');
  EVP_Digest(text.data(), text.size(), reinterpret_cast<unsigned char*>(digest.data()), nullptr,
             EVP_sha256(), nullptr);
  return digest;
}

KeptSamples::KeptSamples(const fs::path& job_folder, int attempt, int next_step, int64_t version,
                         int staleness)
    : first_step_(next_step), staleness_(staleness), launch_(int64_t{attempt} << 32) {
  const fs::path folder = SamplesIn(job_folder);
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "using " + folder.string());
  std::map<int, std::vector<fs::path>, std::greater<>> by_attempt;
  for (const fs::path& file : FolderEntries(folder)) {
    if (StepOfFile(file) > next_step) {
      RemoveTree(file).IgnoreError();
    } else if (StepOfFile(file) >= next_step - staleness) {
      by_attempt[AttemptOfFile(file)].push_back(file);
    }
  }
  int64_t surviving = version;
  for (const auto& [earlier, files] : by_attempt) {
    const int64_t limit = surviving;
    for (const fs::path& file : files)
      surviving = std::min(surviving, Read(file, limit).value_or(limit));
  }
  // A result that is not stored only costs time. Without the restored version, however, the next
  // driver would accept samples of lost weights. So it is stored before this driver trains, and in
  // each of its files, since the next driver reads only those of the last steps.
  std::string preface;
  if (attempt > 0 && staleness > 0) {
    wire::KeptResult restored;
    restored.set_restored_version(version);
    preface = RecordOf(restored);
    if (!WriteBatch(folder, attempt, /*preface=*/"", {{next_step, restored}}))
      RemoveTree(folder).IgnoreError();
  }
  // The thread is detached, because the storage may hang.
  std::thread([folder, attempt, preface, writes = writes_] {
    for (std::vector<Write> batch = writes->Take(); !batch.empty(); batch = writes->Take())
      WriteBatch(folder, attempt, preface, batch);
  }).detach();
}

// Reads up to the first record that is not whole.
std::optional<int64_t> KeptSamples::Read(const fs::path& path, int64_t version) {
  const absl::StatusOr<File> file = File::Open(path, O_RDONLY);
  if (!file.ok()) return std::nullopt;
  // A synchronous job makes the same updates again, so its whole results stay true.
  const auto is_lost = [&](const wire::Completion& completion) {
    return staleness_ > 0 && LatestVersionOf(completion) > version;
  };
  std::optional<int64_t> restored;
  google::protobuf::io::FileInputStream input(file->fd());
  for (wire::KeptRecord record;
       google::protobuf::util::ParseDelimitedFromZeroCopyStream(&record, &input, nullptr);
       record.Clear()) {
    wire::KeptResult result;
    if (record.crc32c() != ChecksumOf(record) || !result.ParseFromString(record.result())) break;
    if (result.has_restored_version()) {
      restored = result.restored_version();
    } else if (!result.pieces().empty()) {
      AddPieces(result, version);
    } else if (std::ranges::none_of(result.completions(), is_lost)) {
      earlier_.emplace(result.key(), result);
    }
    ReportProgress();
  }
  return restored;
}

void KeptSamples::AddPieces(const wire::KeptResult& result, int64_t version) {
  Begun& begun = begun_[result.key()];
  if (result.launch() < begun.launch) return;
  if (result.launch() > begun.launch) begun = {result.launch(), {}};
  for (const wire::KeptResult::Piece& piece : result.pieces()) {
    if (LatestVersionOf(piece.completion()) > version) continue;
    const int sample = piece.completion().sample();
    if (piece.first_token() == 0) begun.samples[sample] = {};
    // A piece that comes after a failed write does not fit.
    const auto found = begun.samples.find(sample);
    if (found == begun.samples.end() ||
        found->second.completion.tokens_size() != piece.first_token())
      continue;
    AppendPiece(piece.completion(), found->second.completion);
    found->second.has_ended = piece.has_ended();
  }
}

BegunSamples KeptSamples::TakeBegun(const std::string& key) {
  auto taken = begun_.extract(key);
  return taken.empty() ? BegunSamples() : std::move(taken.mapped().samples);
}

std::optional<wire::KeptResult> KeptSamples::Take(const std::string& key) {
  if (!Has(key)) return std::nullopt;
  return std::move(earlier_.extract(earlier_.lower_bound(key)).mapped());
}

void KeptSamples::BeginStep(int step) {
  if (step > first_step_) {
    earlier_.clear();
    begun_.clear();
  }
  // The step before may have to be repeated too, until its snapshot is stored.
  writes_->Push({step - 1 - staleness_, std::nullopt});
}

bool KeptSamples::WriteBatch(const fs::path& folder, int attempt, std::string_view preface,
                             const std::vector<Write>& batch) {
  std::map<int, std::string> by_step;
  for (const auto& [step, result] : batch) {
    if (result) {
      by_step.try_emplace(step, preface).first->second += RecordOf(*result);
      continue;
    }
    for (const fs::path& file : FolderEntries(folder)) {
      if (StepOfFile(file) < step) RemoveTree(file).IgnoreError();
    }
  }
  // No folder above this one is created, because the user may have moved the run away.
  mkdir(folder.c_str(), 0777);
  bool is_stored = true;
  for (const auto& [step, records] : by_step)
    is_stored &= AppendWhole(folder / absl::StrCat(step, ".", attempt), records).ok();
  return is_stored;
}

}  // namespace rankherd
