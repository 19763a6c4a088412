// The real controller core among simulated agents, over links that lose, delay and repeat messages.
// Now and then the controller is killed, and starts again from what it had stored.
#pragma once

#include <map>
#include <string>

namespace rankherd::simulation {

// How often each kind of error, or of other outcome, came up.
using Tally = std::map<std::string, int>;

// Depends on nothing but the seed. Returns what went wrong, or nothing. Describes all that happened
// in `trace`.
std::string Simulate(int seed, Tally& tally, std::string& trace);

}  // namespace rankherd::simulation
