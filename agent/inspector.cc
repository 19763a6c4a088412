#include "agent/inspector.h"

#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <future>

#include "absl/time/clock.h"
#include "agent/gpus.h"
#include "agent/reachability.h"
#include "common/detached.h"
#include "common/os/process.h"
#include "common/text.h"
#include "common/version.h"

namespace rankherd {
namespace {

constexpr absl::Duration kListenFor = absl::Seconds(15);

// Returns why `path` cannot be accessed with `mode`, which is as for access(2), or an empty string
// if it can. Gives up after `timeout`.
std::string WhyInaccessible(const fs::path& path, int mode, absl::Duration timeout) {
  // The call may hang forever on a dead file system.
  std::future<std::string> result = RunDetached([path, mode]() -> std::string {
    // An NFS client caches that a name is missing. Opening the parent folder refreshes that cache.
    const Descriptor parent(open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return access(path.c_str(), mode) == 0 ? "" : std::generic_category().message(errno);
  });
  if (result.wait_for(absl::ToChronoMilliseconds(timeout)) == std::future_status::ready)
    return result.get();
  return "its file system has not answered in " + Rounded(timeout);
}

}  // namespace

wire::Inspection Inspector::Answer(const wire::Inspect& request) {
  wire::Inspection inspection;
  inspection.set_id(request.id());
  inspection.set_job(request.job());
  for (const std::string& path : request.paths()) {
    const std::string why = WhyInaccessible(path, request.to_write() ? R_OK | W_OK : R_OK,
                                            absl::Milliseconds(request.patience_ms()));
    if (!why.empty()) (*inspection.mutable_unseen())[path] = ValidUtf8(why);
  }
  if (request.survey()) {
    *inspection.mutable_survey() =
        Survey(HostFor(node_, request.peers().empty() ? "" : request.peers(0).address()));
  } else {
    for (auto& peer : FindUnreachable(request.peers()))
      *inspection.add_unreachable() = std::move(peer);
  }
  return inspection;
}

wire::Inspection::Survey Inspector::Survey(const std::string& host) {
  wire::Inspection::Survey survey;
  survey.set_version(Version());
  // The survey reports the machine's GPUs even if this agent offers only CPU slots.
  const Gpus gpus = Gpus::Find();
  survey.set_driver_version(gpus.driver_version());
  survey.set_installed_gpus(gpus.installed());
  survey.set_built_with_cuda(RANKHERD_WITH_CUDA != 0);
  if (struct statvfs shared = {}; statvfs("/dev/shm", &shared) == 0)
    survey.set_free_shared_memory_bytes(static_cast<int64_t>(shared.f_bavail * shared.f_frsize));
  for (const std::string& adapter : DescribeAdapters(host)) survey.add_adapters(ValidUtf8(adapter));

  if (absl::StatusOr<Listener> listener = Listen(host); listener.ok()) {
    survey.set_address(listener->address.ToString());
    const absl::MutexLock lock(mutex_);
    listeners_.emplace(absl::Now() + kListenFor, std::move(listener->socket));
  }
  return survey;
}

void Inspector::CloseOldListeners() {
  const absl::MutexLock lock(mutex_);
  listeners_.erase(listeners_.begin(), listeners_.lower_bound(absl::Now()));
}

}  // namespace rankherd
