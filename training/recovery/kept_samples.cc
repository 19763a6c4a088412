#include "training/recovery/kept_samples.h"

#include <fcntl.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <openssl/evp.h>
#include <sys/stat.h>

#include <sstream>
#include <thread>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

fs::path SamplesIn(const fs::path& job_folder) { return job_folder / "samples"; }

int StepOfFile(const fs::path& file) {
  int step = 0;
  return absl::SimpleAtoi(file.stem().string(), &step) ? step : 0;
}

uint32_t ChecksumOf(const wire::KeptRecord& record) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(record.result()));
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

KeptSamples::KeptSamples(const fs::path& job_folder, int attempt, int next_step, int staleness)
    : first_step_(next_step), staleness_(staleness), launch_(int64_t{attempt} << 32) {
  const fs::path folder = SamplesIn(job_folder);
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + folder.string());
  for (const fs::path& file : FolderEntries(folder)) {
    if (StepOfFile(file) > next_step) {
      RemoveTree(file).IgnoreError();
    } else if (StepOfFile(file) >= next_step - staleness) {
      Read(file);
    }
  }
  // The thread is detached, because the storage may hang.
  std::thread([folder, attempt, writes = writes_] { WriteAll(folder, attempt, *writes); }).detach();
}

// Reads up to the first record that is not whole.
void KeptSamples::Read(const fs::path& path) {
  const absl::StatusOr<File> file = File::Open(path, O_RDONLY);
  if (!file.ok()) return;
  google::protobuf::io::FileInputStream input(file->fd());
  for (wire::KeptRecord record;
       google::protobuf::util::ParseDelimitedFromZeroCopyStream(&record, &input, nullptr);
       record.Clear()) {
    wire::KeptResult result;
    if (record.crc32c() != ChecksumOf(record) || !result.ParseFromString(record.result())) return;
    if (result.pieces().empty()) {
      earlier_.emplace(result.key(), result);
    } else {
      AddPieces(result);
    }
    ReportProgress();
  }
}

void KeptSamples::AddPieces(const wire::KeptResult& result) {
  Begun& begun = begun_[result.key()];
  if (result.launch() < begun.launch) return;
  if (result.launch() > begun.launch) begun = {result.launch(), {}};
  for (const wire::KeptResult::Piece& piece : result.pieces()) {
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

BegunSamples KeptSamples::TakeBegun(const std::string& key, int64_t version) {
  auto taken = begun_.extract(key);
  if (taken.empty()) return {};
  std::erase_if(taken.mapped().samples, [&](const auto& entry) {
    return entry.second.completion.versions().rbegin()->version() > version;
  });
  return std::move(taken.mapped().samples);
}

const wire::KeptResult* KeptSamples::Peek(const std::string& key) const {
  const auto found = earlier_.lower_bound(key);
  return found != earlier_.end() && found->first == key ? &found->second : nullptr;
}

std::optional<wire::KeptResult> KeptSamples::Take(const std::string& key) {
  if (Peek(key) == nullptr) return std::nullopt;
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

void KeptSamples::WriteAll(const fs::path& folder, int attempt, Mailbox<Write>& writes) {
  for (std::vector<Write> batch = writes.Take(); !batch.empty(); batch = writes.Take()) {
    std::map<int, std::ostringstream> by_step;
    for (const auto& [step, result] : batch) {
      if (result) {
        wire::KeptRecord record;
        record.set_result(result->SerializeAsString());
        record.set_crc32c(ChecksumOf(record));
        google::protobuf::util::SerializeDelimitedToOstream(record, &by_step[step]);
        continue;
      }
      for (const fs::path& file : FolderEntries(folder)) {
        if (StepOfFile(file) < step) RemoveTree(file).IgnoreError();
      }
    }
    // No folder above this one is created, because the user may have moved the run away.
    mkdir(folder.c_str(), 0777);
    for (const auto& [step, records] : by_step)
      AppendWhole(folder / absl::StrCat(step, ".", attempt), records.view()).IgnoreError();
  }
}

}  // namespace rankherd
