// This file copies the parts of a job that the controller and the workers need into their own
// messages. They never see a JobSpec, so adding a job key does not recompile them.
#pragma once

#include "rankherd/v1/job.pb.h"
#include "rankherd/wire/control.pb.h"
#include "rankherd/wire/reward.pb.h"
#include "rankherd/wire/trained_model.pb.h"

namespace rankherd {

wire::Submission::Timeouts SubmittedTimeouts(const v1::JobSpec& job);
wire::AdamWSettings AdamWSettingsOf(const v1::JobSpec& job);
wire::RewardTerm TermOf(const v1::JobSpec::Reward& reward);

}  // namespace rankherd
