#include "cli/hub_datasets.h"

#include "common/status.h"
#include "job/files/data_files.h"
#include "rankherd/progress.h"
#include "runtime/python_process.h"

namespace rankherd {
namespace {

absl::StatusOr<std::string> Fetch(const std::string& name, DataSplit split,
                                  const std::string& interpreter) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "loading the data set " + name);
  RH_ASSIGN(PythonProcess host, PythonProcess::StartHost("datasets_host.py", interpreter));
  RH_ASSIGN(const nlohmann::json file,
            host.Call("fetch", {{"name", name}, {"for_training", split == DataSplit::kTrain}}));
  return file.get<std::string>();
}

}  // namespace

absl::Status FetchDatasets(v1::JobSpec& spec) {
  absl::Status failure;
  ReplaceDataFiles(spec, [&](const std::string& path, DataSplit split) -> Paths {
    if (!failure.ok() || !IsForDatasets(path)) return {path};
    const absl::StatusOr<std::string> file = Fetch(path, split, spec.interpreter());
    if (!file.ok()) {
      failure = Invalid(split == DataSplit::kTrain ? "data.train: " : "data.validation: ",
                        file.status().message());
    }
    return {file.value_or(path)};
  });
  return failure;
}

}  // namespace rankherd
