// The ways to run a problem.

#ifndef EXPERTD_CONFORMANCE_BACKEND_H_
#define EXPERTD_CONFORMANCE_BACKEND_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "conformance/comparator.h"
#include "expertd/info.h"

namespace expertd::conformance {

class Backend {
 public:
  virtual ~Backend() = default;

  // The comparator's verdict, or CANCELLED and the reason why the problem does not apply.
  virtual absl::Status Run(const Comparator& comparator) = 0;
};

struct DirectOptions {
  std::string module_directory;
  std::string device;  // "cpu", "cuda:0"
  // A cap below the device's own instruction set, or empty for that.
  std::string max_isa;
  bool all_ops = true;     // Whether an op without kernels is a fault.
  bool as_cached = false;  // FusedMoe alone, on images that lie as in the slots of a cache.
};

// Launches on every kernel of a module that accepts the problem. NOT_FOUND or
// UNAVAILABLE if the device is absent, and CANCELLED if the cap changes nothing.
absl::StatusOr<std::unique_ptr<Backend>> OpenDirect(const DirectOptions& options);

// Where the tensors of a call lie.
enum class Transport { kInline, kHostRegion, kDeviceRegion };

// Calls a private daemon through the C++ client. NOT_FOUND or UNAVAILABLE if the device
// is absent.
absl::StatusOr<std::unique_ptr<Backend>> OpenServed(const std::string& device, Transport transport,
                                                    Door door);

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_BACKEND_H_
