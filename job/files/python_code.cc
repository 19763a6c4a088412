#include "job/files/python_code.h"

#include "re2/re2.h"

namespace rankherd {
namespace {

std::multimap<std::string, std::string*> FunctionsInFiles(v1::JobSpec& job) {
  std::multimap<std::string, std::string*> functions;
  for (v1::JobSpec::Reward& term : *job.mutable_reward()) {
    if (term.has_python()) functions.emplace("reward", term.mutable_python());
  }
  if (HasPythonDriver(job)) functions.emplace("driver", job.mutable_driver());
  if (job.has_grpo()) {
    functions.emplace("grpo.objective", job.mutable_grpo()->mutable_objective());
    functions.emplace("grpo.advantage", job.mutable_grpo()->mutable_advantage());
  }
  if (job.has_episode()) {
    v1::JobSpec::Episode& episode = *job.mutable_episode();
    for (std::string& tool : *episode.mutable_tools()) functions.emplace("episode.tools", &tool);
    if (episode.has_environment())
      functions.emplace("episode.environment", episode.mutable_environment());
    if (episode.has_program()) functions.emplace("episode.program", episode.mutable_program());
  }
  std::erase_if(functions, [](const auto& entry) { return !entry.second->starts_with('/'); });
  return functions;
}

}  // namespace

bool IsPythonFunction(std::string_view text) {
  static const LazyRE2 kFunction = {R"((?s)(.+\.py|[\pL\d_.]+):[\pL\d_]+)"};
  return RE2::FullMatch(text, *kFunction);
}

std::multimap<std::string, std::string> CodeFiles(const v1::JobSpec& job) {
  v1::JobSpec copy = job;
  std::multimap<std::string, std::string> files;
  for (const auto& [key, function] : FunctionsInFiles(copy))
    files.emplace(key, function->substr(0, function->rfind(':')));
  return files;
}

void ReplaceCodeFiles(v1::JobSpec& job,
                      const std::function<std::string(const std::string&)>& replace) {
  for (const auto& [key, function] : FunctionsInFiles(job)) {
    const size_t colon = function->rfind(':');
    function->replace(0, colon, replace(function->substr(0, colon)));
  }
}

}  // namespace rankherd
