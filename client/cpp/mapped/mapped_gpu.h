// One of the daemon's GPUs, opened in this process with the same kernel module.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_MAPPED_GPU_H_
#define EXPERTD_CLIENT_CPP_MAPPED_MAPPED_GPU_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/cuda/cuda_context.h"
#include "expertd/ops.h"
#include "kernels/abi/module.h"

namespace expertd {
inline namespace api {

// Thread-safe. Whatever calls the module does so within context().Run.
class MappedGpu {
 public:
  // What the daemon calls it and makes of it.
  struct Identity {
    std::string name;
    std::string uuid;
    std::string isa;
  };

  static absl::StatusOr<std::shared_ptr<MappedGpu>> Open(std::shared_ptr<const CudaContext> context,
                                                         const ExpertdModule& module,
                                                         Identity identity);

  MappedGpu(std::shared_ptr<const CudaContext> context, const ExpertdModule& module,
            Identity identity);
  MappedGpu(const MappedGpu&) = delete;
  MappedGpu& operator=(const MappedGpu&) = delete;
  ~MappedGpu();

  const CudaContext& context() const { return *context_; }
  const ExpertdModule& module() const { return module_; }
  const ExpertdSharing& sharing() const { return *module_.sharing; }
  ExpertdDevice* device() const { return device_; }
  const Identity& identity() const { return identity_; }

  // Lets `enqueue` use a stream that waits for none of the caller's, and then waits for that work.
  absl::Status RunAside(absl::FunctionRef<absl::Status(ExpertdStream*)> enqueue);

  // Lets `enqueue` use the stream of `options`, and `bytes` of scratch that last as long as its
  // work.
  absl::Status WithScratch(uint64_t bytes, const CallOptions& options,
                           absl::FunctionRef<absl::Status(ExpertdStream*, void*)> enqueue) const;

  // Where calls on this GPU leave their first failure.
  ExpertdFailureSlot* failure_slot() const { return &pinned_->slot; }
  bool has_failure() const;
  // One thread at a time.
  std::optional<ExpertdFailureSlot> TakeFailure();

 private:
  // Whole pages, at any page size.
  struct alignas(64 << 10) Pinned {
    ExpertdFailureSlot slot = {};
  };

  absl::Status Start();

  const std::shared_ptr<const CudaContext> context_;
  const ExpertdModule& module_;
  const Identity identity_;
  const std::unique_ptr<Pinned> pinned_ = std::make_unique<Pinned>();
  ExpertdDevice* device_ = nullptr;
  bool is_pinned_ = false;
  std::mutex mutex_;  // Guards the use of `aside_`.
  ExpertdStream* aside_ = nullptr;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_MAPPED_GPU_H_
