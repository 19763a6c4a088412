// What every back end must do, as cases that all ranks of a group run together.
#pragma once

#include <string>

#include "collectives/communicator.h"

namespace rankherd {

// Throws if this rank sees a wrong result.
void RunConformanceCase(const std::string& name, Communicator& group, Rendezvous& rendezvous,
                        at::Device device);

}  // namespace rankherd
