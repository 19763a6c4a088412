#include "worker/checkpoint/load.h"

#include <fcntl.h>

#include "common/file.h"
#include "common/log.h"
#include "common/python.h"
#include "common/status.h"
#include "plan/weight_files.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

constexpr int64_t kLoadChunkElements = 1 << 22;

absl::Status ReadInto(const TensorInFile& stored, const at::Tensor& target) {
  const at::ScalarType type = stored.type == StoredType::kF32   ? at::kFloat
                              : stored.type == StoredType::kF16 ? at::kHalf
                                                                : at::kBFloat16;
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + stored.file.string());
  RH_ASSIGN(const File file, File::Open(stored.file, O_RDONLY));
  int64_t offset = stored.offset;
  for (const at::Tensor& chunk : target.view(-1).split(kLoadChunkElements)) {
    const at::Tensor staging = at::empty({chunk.numel()}, type);
    const auto bytes = static_cast<int64_t>(staging.nbytes());
    RH_ASSIGN(const int64_t read, file.ReadAt(offset, staging.data_ptr(), bytes));
    if (read != bytes)
      return absl::DataLossError(stored.file.string() + " shrank while it was being read");
    chunk.copy_(staging);
    offset += bytes;
    ReportProgress();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<fs::path> LocalModelFolder(const wire::ModelSource& source) {
  if (source.hub_name().empty()) return source.folder();
  const absl::StatusOr<ModelConfig> config = ReadModelConfig(source.folder());
  if (config.ok() && LocateWeights(source.folder(), LayOutWeights(*config)).ok())
    return source.folder();

  const DeclaredWait wait(DeclaredWait::Limit::kIo, "downloading " + source.hub_name());
  RH_ASSIGN(PythonProcess helper,
            PythonProcess::StartHelper([](const std::string& line) { Log(line); }));
  RH_ASSIGN(const nlohmann::json folder, helper.Call("download", {{"name", source.hub_name()},
                                                                  {"revision", source.revision()},
                                                                  {"weights", true}}));
  return folder.get<std::string>();
}

absl::StatusOr<Weights> LoadWeights(const fs::path& folder, at::TensorOptions options) {
  RH_ASSIGN(const ModelConfig config, ReadModelConfig(folder));
  Weights weights = Weights::Zeros(config, options);
  RH_ASSIGN(const auto stored, LocateWeights(folder, weights.layout));
  for (size_t block = 0; block < weights.blocks.size(); ++block) {
    for (const auto& [name, extent] : weights.layout[block].stored) {
      RH_TRY(ReadInto(stored.at(name), ViewOf(weights.blocks[block], extent)));
    }
  }
  weights.version = 0;
  return weights;
}

}  // namespace rankherd
