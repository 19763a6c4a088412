// This file records the progress that a job reports, in bounded memory however long the job runs.
#pragma once

#include "controller/core/state.h"

namespace rankherd {

// Appends a note to the job's notes, which clients follow. If the note reports a step, its curves,
// timeline and samples go to `job.history` instead of staying in the note.
void AddNote(JobRecord& job, const wire::Note& note);
void AddNote(JobRecord& job, std::string_view text);

// Drops the history after `step`, because a recovered job is going to repeat those steps.
void CutHistoryBackTo(JobRecord& job, int step);

}  // namespace rankherd
