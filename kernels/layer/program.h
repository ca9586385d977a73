// One call's steps as kernel launches, with the choices that the daemon makes for a lone call.

#ifndef EXPERTD_KERNELS_LAYER_PROGRAM_H_
#define EXPERTD_KERNELS_LAYER_PROGRAM_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/abi/module.h"
#include "kernels/ops/step.h"

namespace expertd::layer {

class Program {
 public:
  // No step is empty. Their data pointers may still be null.
  static absl::StatusOr<Program> Choose(const ExpertdModule& module, const ExpertdDevice* device,
                                        absl::Span<const ops::Step> steps);

  uint64_t scratch_bytes() const { return scratch_bytes_; }

  using LaunchCached = absl::FunctionRef<absl::Status(const ExpertdKernel&, const ops::Step&)>;

  // `steps` are those that it was chosen for, with their data pointers. Any on cached experts are
  // left to `launch_cached`.
  absl::Status Enqueue(ExpertdStream* stream, absl::Span<const ops::Step> steps, void* scratch,
                       LaunchCached launch_cached) const;

 private:
  struct Launch {
    const ExpertdKernel* kernel;
    bool routes;  // It runs two steps, as a Router.
  };

  absl::InlinedVector<Launch, 8> launches_;
  uint64_t scratch_bytes_ = 0;
};

}  // namespace expertd::layer

#endif  // EXPERTD_KERNELS_LAYER_PROGRAM_H_
