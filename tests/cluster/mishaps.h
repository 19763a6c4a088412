// Ways in which three ranks can go wrong together. faults_test.cc knows what must come of each.
#pragma once

#include <string>

#include "collectives/communicator.h"
#include "tests/support/simulated_nccl.h"

namespace rankherd {

// `backend` is "Ucc", "Nccl" or "SimulatedNccl".
std::unique_ptr<Communicator> ConnectThrough(const std::string& backend, Rendezvous& group,
                                             at::Device device, const SimulatedGpu& gpu);

// Both groups have all three ranks.
void RunMishap(const std::string& name, Communicator& first, Communicator& second,
               at::Device device, SimulatedGpu& gpu);

}  // namespace rankherd
