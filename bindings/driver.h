// This file runs a driver that is written in Python. python/rankherd/job.py wraps its bindings.
#pragma once

#include "bindings/conversions.h"
#include "rankherd/driver.h"

namespace rankherd {

void BindDriver(nb::module_& module);

// Runs the job with `host`, which is a rankherd._runtime.driver.Host. Call it without the GIL.
absl::Status DriveInPython(Job& job, nb::handle host);

}  // namespace rankherd
