#include "job/checks/job_lora.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/file.h"
#include "models/trained_parts.h"

namespace rankherd {
namespace {

// Returns the last part of a model's path or hub name, without any revision.
std::string ShortNameOf(const std::string& model) {
  const fs::path path = model.starts_with('/') ? model : model.substr(0, model.find('@'));
  return (path / "").parent_path().filename().string();
}

// A base that is given as a relative path is looked for from the current folder, as PEFT does.
std::string BaseOf(const PeftFolder& adapter) {
  return Exists(adapter.base) ? fs::absolute(adapter.base).lexically_normal().string()
                              : adapter.base;
}

absl::Status AdoptSettings(BoundJob& job, const stored::Lora& saved) {
  v1::JobSpec::Lora& lora = *job.spec.mutable_policy()->mutable_lora();
  const auto differs = [&](const std::string& key, bool is_same, const auto& value) {
    if (is_same || !job.origins.contains(key)) return absl::OkStatus();
    return job.InvalidKey(key, "is ", value, " in ", lora.adapter(), "; leave the key out");
  };
  RH_TRY(differs("policy.lora.rank", lora.rank() == saved.rank(), saved.rank()));
  RH_TRY(differs("policy.lora.alpha", lora.alpha() == saved.alpha(), saved.alpha()));
  RH_TRY(differs("policy.lora.targets",
                 std::ranges::is_permutation(lora.targets(), saved.targets()) ||
                     std::ranges::count(lora.targets(), kAllLoraTargets) > 0,
                 absl::StrJoin(saved.targets(), ", ")));
  lora.set_rank(saved.rank());
  lora.set_alpha(saved.alpha());
  *lora.mutable_targets() = saved.targets();
  return absl::OkStatus();
}

// An adapter expects the chat template that it was trained with, which may not be its base's. A
// folder with several templates can only have copied them from the base.
void AdoptTemplate(BoundJob& job, const fs::path& adapter) {
  v1::JobSpec::Data& data = *job.spec.mutable_data();
  const fs::path own = adapter / "chat_template.jinja";
  if (!job.origins.contains("data.chat_template") && Exists(own) &&
      !Exists(adapter / "additional_chat_templates") &&
      !data.chat_template_kwargs().fields().contains("chat_template"))
    data.set_chat_template(own.string());
}

}  // namespace

absl::Status ResolveLora(BoundJob& job) {
  v1::JobSpec& spec = job.spec;
  const fs::path model = spec.model();
  const bool is_adapter =
      model.is_absolute() && Exists(model / kAdapterConfigFile) && !Exists(model / "config.json");
  if (is_adapter && spec.policy().lora().has_adapter())
    return job.InvalidKey("model", "is an adapter, and so is policy.lora.adapter; name its base");
  if (is_adapter) spec.mutable_policy()->mutable_lora()->set_adapter(model.string());
  if (!spec.policy().has_lora()) return absl::OkStatus();

  v1::JobSpec::Lora& lora = *spec.mutable_policy()->mutable_lora();
  if (!lora.has_adapter()) {
    if (!lora.has_alpha()) lora.set_alpha(2 * lora.rank());
    if (!lora.targets().empty()) return absl::OkStatus();
    return job.InvalidKey("policy.lora.targets", "must name at least one matrix");
  }
  RH_ASSIGN(const PeftFolder adapter, ReadPeftFolder(lora.adapter()));
  if (is_adapter) {
    if (adapter.base.empty()) {
      return job.InvalidKey("model", "is an adapter that does not name its base; give the base as ",
                            "`model`, and this folder as policy.lora.adapter");
    }
    spec.set_model(BaseOf(adapter));
  } else if (!adapter.base.empty() && !Exists(fs::path(lora.adapter()) / kBaseChecksumFile) &&
             !absl::EqualsIgnoreCase(ShortNameOf(adapter.base), ShortNameOf(spec.model()))) {
    return job.InvalidKey("policy.lora.adapter", "was trained on ", adapter.base,
                          ", and the model is ", spec.model(), "; if they are the same, change ",
                          "base_model_name_or_path in its ", kAdapterConfigFile);
  }
  AdoptTemplate(job, lora.adapter());
  return AdoptSettings(job, adapter.lora);
}

}  // namespace rankherd
