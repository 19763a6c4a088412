// This file connects a driver to a gang. It opens one stream to each worker, and sends calls under
// one lock, so that all workers see them in the same order.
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
