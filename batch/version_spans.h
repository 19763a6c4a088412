// This file records which version of the weights sampled each token of a completion.
#pragma once

#include <cstdint>

#include "rankherd/wire/rollout.pb.h"

namespace rankherd {

// Records that `version` sampled the next `tokens` tokens of `completion`.
inline void ExtendVersions(int64_t version, int32_t tokens, wire::Completion& completion) {
  if (completion.versions().empty() || completion.versions().rbegin()->version() != version)
    completion.add_versions()->set_version(version);
  wire::Completion::VersionSpan& latest = *completion.mutable_versions()->rbegin();
  latest.set_tokens(latest.tokens() + tokens);
}

}  // namespace rankherd
