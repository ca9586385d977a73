// Finding and loading kernel modules.

#ifndef EXPERTD_KERNELS_LAYER_MODULE_H_
#define EXPERTD_KERNELS_LAYER_MODULE_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/abi/module.h"

namespace expertd {

// ../lib/expertd, seen from the running executable.
std::string DefaultModuleDirectory();

// Loads libexpertd_<name>.so and checks that it was built from this interface. NOT_FOUND if there
// is no such file. A module stays loaded for good: vendor runtimes leave threads and exit handlers.
absl::StatusOr<const ExpertdModule*> LoadModule(const std::string& directory,
                                                const std::string& name);

// The hash that the linker gave the module's file: the same only for the same code. Empty if the
// file has none.
std::string BuildIdOf(const ExpertdModule& module);

// UNAVAILABLE and the reason where there is no driver.
absl::StatusOr<int> CountDevices(const ExpertdModule& module);

// Calls one of a module's functions, supplying its last argument, the ExpertdError.
template <typename Function, typename... Arguments>
absl::Status CallModule(Function* function, Arguments... arguments) {
  ExpertdError error;
  error.message[0] = '\0';
  const ExpertdCode code = function(arguments..., &error);
  if (code == EXPERTD_OK) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(code), error.message};
}

}  // namespace expertd

#endif  // EXPERTD_KERNELS_LAYER_MODULE_H_
