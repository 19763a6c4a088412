// What a job has told of its progress, in bounded space however long it runs.
#pragma once

#include "controller/core/state.h"

namespace rankherd {

// A step's curves, timeline and samples go to the job's history, and the rest to its notes.
void AddNote(JobRecord& job, const wire::Note& note);
void AddNote(JobRecord& job, std::string_view text);

// The job will do the later steps again.
void CutHistoryBackTo(JobRecord& job, int step);

}  // namespace rankherd
