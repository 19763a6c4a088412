// This file implements `rankherd samples` and `rankherd dashboard DIR`, which read run folders and
// need no controller.
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "cli/commands.h"
#include "common/os/process.h"
#include "common/rpc/token.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/http/run_routes.h"
#include "controller/http/site.h"
#include "job/job_secrets.h"
#include "results/run_summary.h"

namespace rankherd {
namespace {

std::string TextOf(const ResultJson& value) {
  if (value.is_number_float()) return absl::StrFormat("%.4g", value.get<double>());
  if (value.is_null()) return "none";
  return value.is_string() ? value.get<std::string>() : value.dump();
}

void PrintField(std::string_view label, const std::string& text) {
  // The indentation keeps a sample's own text from passing for a label.
  std::cout << absl::StrFormat("%-9s ", OneLine(label))
            << absl::StrReplaceAll(Printable(text), {{"\n", "\n          "}}) << "\n";
}

void PrintMessages(const ResultJson& messages) {
  for (const ResultJson& message : messages) {
    if (!message.is_object()) continue;
    for (const char* part : {"reasoning_content", "content", "tool_calls"}) {
      const std::string text = message.contains(part) ? TextOf(message[part]) : "";
      if (!text.empty()) PrintField(TextOf(message.value("role", ResultJson())), text);
    }
  }
}

void PrintSample(const ResultJson& sample) {
  std::string head = "──";
  for (const char* key : {"step", "row", "sample", "source", "reward", "stop"}) {
    if (sample.contains(key)) absl::StrAppend(&head, " ", key, " ", TextOf(sample[key]), " ");
  }
  std::cout << OneLine(head) << "\n";
  if (sample.contains("messages")) PrintMessages(sample["messages"]);
  for (const std::string key : {"prompt", "response", "answer", "failure"}) {
    const bool is_in_messages =
        sample.contains("messages") && (key == "prompt" || key == "response");
    if (sample.contains(key) && !is_in_messages) PrintField(key, TextOf(sample[key]));
  }
  for (const char* key : {"rewards", "notes"}) {
    const ResultJson entries = sample.value(key, ResultJson::object());
    const char* label = key;
    for (const auto& [name, value] : entries.items())
      PrintField(std::exchange(label, ""), absl::StrCat(name, ": ", TextOf(value)));
  }
  std::cout << "\n";
}

std::vector<NamedRun> RunsUnder(const std::vector<std::string>& folders) {
  std::vector<NamedRun> runs;
  for (const std::string& folder : folders) {
    for (const fs::path& found : RunFoldersIn(folder)) {
      const std::string id = (found / "").lexically_normal().parent_path().string();
      if (std::ranges::count(runs, id, &NamedRun::id) == 0)
        runs.push_back({id.empty() ? "." : id, found});
    }
  }
  return runs;
}

}  // namespace

absl::StatusOr<ExitCode> SamplesCommand(const std::string& folder, SampleQuery query, bool json) {
  if (RunFoldersIn(folder) != std::vector<fs::path>{folder})
    return Invalid(folder, " is not a run folder");
  // The folder of `rankherd eval` has only validation responses.
  if (StepFile(folder, "metrics.jsonl").LastStep() == 0) query.validation = true;
  const std::optional<int> last = StepFile(folder, query.file()).LastStep();
  if (!last) {
    return absl::NotFoundError(absl::StrCat(
        folder, " has no such samples yet; see log.few_samples, log.samples and data.validation"));
  }
  if (!query.step && !query.row) query.step = last;
  if (query.source) query.source = ValidUtf8(*query.source);
  const FoundSamples found = FindSamples(folder, query);
  if (found.total == 0) {
    return absl::NotFoundError(
        absl::StrCat("no sample in ", query.file(), " fits; the last step there is ", *last,
                     query.validation ? "" : ", and --validation reads validation.jsonl"));
  }
  for (const ResultJson& sample : found.samples) {
    if (json) {
      std::cout << sample.dump(-1, ' ', /*ensure_ascii=*/true) << "\n";
    } else {
      PrintSample(sample);
    }
  }
  if (found.total > std::ssize(found.samples))
    std::cerr << found.samples.size() << " of " << found.total << " samples; --limit shows more\n";
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> FolderDashboardCommand(const std::vector<std::string>& folders,
                                                const ListenArguments& listen) {
  BlockStopSignals();
  for (const std::string& folder : folders) {
    if (!Exists(fs::path(folder) / ".")) return Invalid("there is no folder ", folder);
  }
  if (RunsUnder(folders).empty()) return Invalid("there is no run in ", ListSome(folders));
  RH_ASSIGN(const std::optional<TlsIdentity> identity, listen.LoadIdentity());
  RH_ASSIGN(const Address address, Address::Parse(listen.listen));
  RH_TRY(CheckExposure(address.host, listen.insecure || identity));
  RH_ASSIGN(const std::string token, LoadToken());
  const std::string key = RandomSecret();
  const auto answer = [&](const HttpRequest& request) {
    return AnswerOnSite(request, {.keys = {token, key}, .home = "runs"}, [&] {
      return AnswerAboutRuns(request, RunsUnder(folders), SettingsToShow);
    });
  };
  RH_ASSIGN(const auto server, HttpServer::Start(address, identity, answer));
  std::cout << (identity ? "https://" : "http://") << server->address().ToString()
            << "/#key=" << key << "\n"
            << std::flush;
  std::cerr << "serving " << Count(std::ssize(RunsUnder(folders)), "run") << " until Ctrl-C\n";
  while (AwaitStopSignal(absl::Hours(1)) == 0) {
  }
  return ExitCode::kDone;
}

}  // namespace rankherd
