// Ways in which three ranks can go wrong together. faults_test.cc knows what must come of each.
#pragma once

#include <string>

#include "collectives/communicator.h"

namespace rankherd {

// Both groups have all three ranks, and `rendezvous` is that of one of them.
void RunMishap(const std::string& name, Communicator& first, Communicator& second,
               Rendezvous& rendezvous, at::Device device);

}  // namespace rankherd
