#include "runtime/vitals_page.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

namespace rankherd {

absl::StatusOr<Descriptor> NewVitalsFile() {
  Descriptor file(memfd_create("rankherd-vitals", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (file.get() < 0 || ftruncate(file.get(), sizeof(VitalsPage)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create shared memory");
  }
  return file;
}

absl::StatusOr<std::shared_ptr<VitalsPage>> MapVitals(int fd) {
  if (lseek(fd, 0, SEEK_END) != sizeof(VitalsPage)) {
    return absl::FailedPreconditionError(
        "this program and its agent were built from different versions of rankherd");
  }
  void* memory = mmap(nullptr, sizeof(VitalsPage), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map shared memory");
  return std::shared_ptr<VitalsPage>(static_cast<VitalsPage*>(memory),
                                     [](VitalsPage* page) { munmap(page, sizeof *page); });
}

}  // namespace rankherd
