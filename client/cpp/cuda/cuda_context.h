// A GPU's primary context, the one that CUDA's runtime uses.

#ifndef EXPERTD_CLIENT_CPP_CUDA_CUDA_CONTEXT_H_
#define EXPERTD_CLIENT_CPP_CUDA_CUDA_CONTEXT_H_

#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/cuda/cuda_driver.h"

namespace expertd {
inline namespace api {

// Keeps the context alive. Thread-safe.
class CudaContext {
 public:
  static absl::StatusOr<std::shared_ptr<const CudaContext>> Retain(int ordinal);

  CudaContext(const CudaDriver& cuda, int ordinal) : cuda_(cuda), ordinal_(ordinal) {}
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

  const CudaDriver& cuda() const { return cuda_; }
  int ordinal() const { return ordinal_; }
  // Whether the process runs under MPS, or nothing if the driver cannot say.
  std::optional<bool> UnderMps() const;
  // The major part of the GPU's compute capability.
  int Generation() const;

  // Runs `work` in the context, and leaves the thread's current one as it was. `work` may allocate
  // while a graph is being captured.
  absl::Status Run(absl::FunctionRef<absl::Status()> work) const;
  // Waits for all its streams.
  absl::Status Synchronize() const;

 private:
  const CudaDriver& cuda_;
  const ProcessMark owner_;
  const int ordinal_;
  int device_ = 0;
  void* context_ = nullptr;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_CUDA_CONTEXT_H_
