// A gang's streams, and the lock that gives its workers one order of calls.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "rankherd/gang.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

Gang ConnectGang(const std::string& name, const wire::GangReady& ready,
                 const wire::Assignment& driver);

}  // namespace rankherd
