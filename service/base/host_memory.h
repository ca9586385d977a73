// How much host memory can really be had. Past that the kernel does not refuse; it kills.

#ifndef EXPERTD_SERVICE_BASE_HOST_MEMORY_H_
#define EXPERTD_SERVICE_BASE_HOST_MEMORY_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace expertd::service {

// The least of what the machine has available and what each enclosing cgroup still allows, with
// file cache counted as free. /proc and /sys are looked for under `root`.
uint64_t AvailableHostBytes(const std::filesystem::path& root = "/");

// Runs `take`, which makes `bytes` of host memory resident, if that many are available beside
// what other threads are taking. Else RESOURCE_EXHAUSTED, naming `what`.
absl::Status TakeHostMemory(absl::string_view what, uint64_t bytes,
                            absl::FunctionRef<absl::Status()> take);

// Resident, zeroed, whole pages.
using HostPages = std::unique_ptr<char, std::function<void(char*)>>;
absl::StatusOr<HostPages> AllocateHostPages(absl::string_view what, uint64_t bytes);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_HOST_MEMORY_H_
