// The memory of the simulated GPU, and the host memory that has been pinned for it.
//
// A device address is never readable. Its bytes are kept at a second address, which only the
// simulation knows, so a host read of device memory faults at no cost to the kernels.
#pragma once

#include <cstddef>

namespace rankherd::simulated_gpu {

// Device addresses take no memory until Map() is called on them.
void* ReserveAddresses(size_t bytes);
// Returns the size of the reservation.
size_t ReleaseAddresses(void* first);
void Map(void* address, size_t bytes);
void Unmap(void* address, size_t bytes);

bool IsOnDevice(const void* address);
// Where the bytes at a device address are kept. Any other address is a violation.
std::byte* BackingOf(const void* address, size_t bytes);

// NCCL takes its memory from the same GPU, but it does not count as reserved.
enum class Owner : bool { kAllocator, kNccl };
// Returns false if the GPU has no room. Processes that share a GPU do not see each other's use.
bool Claim(Owner owner, size_t bytes);
void GiveBack(Owner owner, size_t bytes);
size_t FreeBytes();

void Pin(void* first, size_t bytes);
void Unpin(void* first);
bool IsPinned(const void* address);

}  // namespace rankherd::simulated_gpu
