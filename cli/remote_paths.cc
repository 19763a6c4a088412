#include "cli/remote_paths.h"

#include <algorithm>
#include <ranges>

#include "common/file.h"
#include "common/status.h"
#include "common/text.h"
#include "job/checks/job_programs.h"
#include "job/files/data_files.h"
#include "job/files/python_code.h"
#include "job/roles.h"

namespace rankherd {
namespace {

// At most this many nodes are asked, because the check only serves to report a mistake early. The
// job's own nodes are checked again when it starts.
constexpr size_t kMaxAskedNodes = 64;

bool HasLabels(const v1::NodeStatus& node, const v1::JobSpec& job) {
  return std::ranges::all_of(job.scheduling().labels().fields(), [&](const auto& label) {
    return node.labels().contains(label.first) &&
           node.labels().at(label.first) == label.second.string_value();
  });
}

absl::StatusOr<wire::Inspections> AskNodesFor(const ControllerClient& client,
                                              const v1::JobSpec& job,
                                              const std::vector<std::string>& paths,
                                              bool to_write) {
  RH_ASSIGN(const v1::ClusterStatus status, client.BriefStatus());
  wire::Inspects inspects;
  for (const v1::NodeStatus& node : status.nodes()) {
    if (node.state() != "READY" || !HasLabels(node, job) ||
        inspects.nodes().size() == kMaxAskedNodes)
      continue;
    wire::Inspect& inspect = (*inspects.mutable_nodes())[node.name()];
    inspect.mutable_paths()->Add(paths.begin(), paths.end());
    inspect.set_to_write(to_write);
  }
  return client.InspectNodes(inspects);
}

bool AnySees(const wire::Inspections& answers, const std::string& path) {
  return std::ranges::any_of(
      answers.nodes(), [&](const auto& answer) { return !answer.second.unseen().contains(path); });
}

}  // namespace

bool HasInputsOnlyOnNodes(const ControllerClient& client, const v1::JobSpec& job) {
  std::vector<std::string> absent = DataFiles(job);
  for (const auto& [key, path] : ProgramsOf(job)) absent.push_back(path);
  if (job.has_interpreter()) absent.push_back(job.interpreter());
  if (fs::path(job.model()).is_absolute()) absent.push_back(job.model());
  for (const RoleSpec& role : ModelRoles(job)) {
    if (fs::path(role.model).is_absolute()) absent.push_back(role.model);
  }
  for (const auto& [key, file] : CodeFiles(job)) absent.push_back(file);
  if (const auto file = TemplateFile(job)) absent.push_back(*file);
  std::erase_if(absent, [](const std::string& path) { return Exists(path); });
  if (absent.empty()) return false;
  std::ranges::transform(absent, absent.begin(), FixedPart);
  const absl::StatusOr<wire::Inspections> answers =
      AskNodesFor(client, job, absent, /*to_write=*/false);
  return answers.ok() && std::ranges::all_of(absent, [&](const std::string& path) {
           return AnySees(*answers, path);
         });
}

absl::StatusOr<bool> PrepareRunFolder(const ControllerClient& client, const v1::JobSpec& job,
                                      const fs::path& folder, bool is_new) {
  std::vector<fs::path> made;
  for (fs::path missing = folder; !Exists(missing); missing = missing.parent_path())
    made.push_back(missing);
  if (made.empty() && is_new) made.push_back(folder);
  const absl::Status created = MakeFolders(folder);
  const fs::path parent = folder.parent_path();
  RH_ASSIGN(const wire::Inspections answers,
            AskNodesFor(client, job, {folder, parent}, /*to_write=*/true));
  if (created.ok() && (answers.nodes().empty() || AnySees(answers, folder))) return true;

  std::error_code ignored;
  for (const fs::path& empty : made) fs::remove(empty, ignored);
  if (answers.nodes().empty()) return Invalid(created.message());
  // No node can write to a folder that is made here, because the nodes have another file system at
  // that path or their agents run as another user. They may still be able to create it themselves.
  const bool is_missing = !Exists(folder);
  if (AnySees(answers, folder) || (is_missing && AnySees(answers, parent))) return false;

  const auto keys = std::views::keys(answers.nodes());
  std::vector<std::string> nodes(keys.begin(), keys.end());
  std::ranges::sort(nodes);
  const std::string refused = is_missing ? parent : folder;
  return Invalid(
      ListNodes(nodes), " cannot write to ", refused, ": ",
      answers.nodes().at(nodes.front()).unseen().at(refused),
      "; pass an --out in a folder that the nodes share, and that their agents' user can write to");
}

}  // namespace rankherd
