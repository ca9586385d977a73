#include "client/cpp/mapped/mapped_gpu.h"

#include <atomic>
#include <chrono>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/cpp/base/macros.h"
#include "kernels/layer/module.h"

namespace expertd {
inline namespace api {

absl::StatusOr<std::shared_ptr<MappedGpu>> MappedGpu::Open(
    std::shared_ptr<const CudaContext> context, const ExpertdModule& module, Identity identity) {
  auto gpu = std::make_shared<MappedGpu>(std::move(context), module, std::move(identity));
  EXPERTD_CLIENT_TRY(gpu->context_->Run([&] { return gpu->Start(); }));
  return gpu;
}

MappedGpu::MappedGpu(std::shared_ptr<const CudaContext> context, const ExpertdModule& module,
                     Identity identity)
    : context_(std::move(context)), module_(module), identity_(std::move(identity)) {}

absl::Status MappedGpu::Start() {
  // The daemon's cap on the instruction set decides the kernels, and so the bits.
  const ExpertdDeviceOptions options = {.max_isa = identity_.isa.c_str()};
  EXPERTD_CLIENT_TRY(CallModule(module_.open_device, context_->ordinal(), &options, &device_));
  EXPERTD_CLIENT_TRY(CallModule(module_.pin, device_, pinned_.get(), sizeof(Pinned)));
  is_pinned_ = true;
  return CallModule(module_.create_stream, device_, &aside_);
}

MappedGpu::~MappedGpu() {
  const auto close = [this] {
    if (aside_ != nullptr) module_.destroy_stream(aside_);
    if (is_pinned_) module_.unpin(device_, pinned_.get());
    if (device_ != nullptr) module_.close_device(device_);
    return absl::OkStatus();
  };
  context_->Run(close).IgnoreError();
}

absl::Status MappedGpu::RunAside(absl::FunctionRef<absl::Status(ExpertdStream*)> enqueue) {
  constexpr std::chrono::nanoseconds kPatience = std::chrono::minutes(1);
  const std::lock_guard lock(mutex_);
  return context_->Run([&] {
    absl::Status status = enqueue(aside_);
    uint64_t token = 0;
    EXPERTD_CLIENT_TRY(CallModule(module_.record, aside_, &token));
    status.Update(CallModule(module_.wait, aside_, token, uint64_t{kPatience.count()}));
    return status;
  });
}

absl::Status MappedGpu::WithScratch(
    uint64_t bytes, const CallOptions& options,
    absl::FunctionRef<absl::Status(ExpertdStream*, void*)> enqueue) const {
  void* const handle = options.stream->handle;
  void* base = nullptr;
  const auto run = [&] {
    const std::unique_ptr<ExpertdStream, void (*)(ExpertdStream*)> stream(
        sharing().borrow_stream(device_, handle), sharing().return_stream);
    return enqueue(stream.get(), base);
  };
  if (options.allocate) {
    EXPERTD_CLIENT_ASSIGN(base, options.allocate(bytes));
    if (base == nullptr || reinterpret_cast<uintptr_t>(base) % 256 != 0)
      return absl::InvalidArgumentError("CallOptions::allocate must align its memory to 256 bytes");
    return run();
  }
  const CudaDriver& cuda = context_->cuda();
  EXPERTD_CLIENT_TRY(cuda.Check(cuda.allocate_async(&base, bytes, handle), "cuMemAllocAsync"));
  const absl::Cleanup free = [&] { cuda.free_async(base, handle); };
  return run();
}

bool MappedGpu::has_failure() const {
  return std::atomic_ref(pinned_->slot.state) == EXPERTD_HAS_FAILURE;
}

std::optional<ExpertdFailureSlot> MappedGpu::TakeFailure() {
  if (!has_failure()) return std::nullopt;
  const ExpertdFailureSlot taken = pinned_->slot;
  std::atomic_ref(pinned_->slot.state) = EXPERTD_NO_FAILURE;
  return taken;
}

}  // namespace api
}  // namespace expertd
