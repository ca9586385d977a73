#include "client/cpp/cuda/cuda_mapping.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/base/interrupt.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/cuda/cuda_context.h"
#include "client/cpp/cuda/stream_mark.h"
#include "expertd/region.h"

namespace expertd {
inline namespace api {
namespace {

class CudaMapping final : public Mapping {
 public:
  CudaMapping(std::shared_ptr<const CudaContext> context, uint64_t bytes)
      : context_(std::move(context)), cuda_(context_->cuda()), bytes_(bytes) {}

  ~CudaMapping() override {
    const auto unmap = [this] {
      if (mapped_) cuda_.unmap(address_, bytes_);
      if (address_ != 0) cuda_.address_free(address_, bytes_);
      return absl::OkStatus();
    };
    context_->Run(unmap).IgnoreError();
  }

  absl::Status Map(int fd) {
    return context_->Run([&] { return Import(fd); });
  }

  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  void* data() const override { return reinterpret_cast<void*>(address_); }
  std::optional<int> cuda_ordinal() const override { return context_->ordinal(); }

  absl::Status Synchronize(std::optional<void*> stream) const override {
    if (!stream) return context_->Synchronize();
    return context_->Run(
        [&] { return cuda_.Check(cuda_.stream_synchronize(*stream), "cuStreamSynchronize"); });
  }

  absl::Status NoteLastUse(void* stream) override {
    absl::Status status = last_use_.Set(stream);
    marked_ = status.ok();
    return status;
  }

  // Unlike cudaFree, cuMemUnmap does not wait for kernels that use the memory.
  void AwaitLastUse() override {
    const auto wait = [this] {
      const InterruptScope deaf([] { return false; });
      if (!marked_ || !last_use_.Await().ok()) cuda_.context_synchronize();
      return absl::OkStatus();
    };
    context_->Run(wait).IgnoreError();
  }

  // The driver keeps exported memory for as long as anyone maps it.
  absl::Status Unshare() override { return absl::OkStatus(); }

 private:
  absl::Status Import(int fd) {
    uint64_t handle = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the descriptor itself is the pointer.
    void* const descriptor = reinterpret_cast<void*>(static_cast<intptr_t>(fd));
    EXPERTD_CLIENT_TRY(
        cuda_.Check(cuda_.import_handle(&handle, descriptor, CudaDriver::kPosixDescriptor),
                    "cuMemImportFromShareableHandle"));
    const absl::Cleanup release = [&] { cuda_.release_handle(handle); };
    EXPERTD_CLIENT_TRY(
        cuda_.Check(cuda_.address_reserve(&address_, bytes_, 0, 0, 0), "cuMemAddressReserve"));
    EXPERTD_CLIENT_TRY(cuda_.Check(cuda_.map(address_, bytes_, 0, handle, 0), "cuMemMap"));
    mapped_ = true;
    const CudaDriver::Access access = {.ordinal = context_->ordinal()};
    return cuda_.Check(cuda_.set_access(address_, bytes_, &access, 1), "cuMemSetAccess");
  }

  const std::shared_ptr<const CudaContext> context_;
  const CudaDriver& cuda_;
  const uint64_t bytes_;
  uint64_t address_ = 0;
  bool mapped_ = false;
  StreamMark last_use_{context_};
  bool marked_ = false;
};

void WarnOfTimeSlices(const CudaContext& context, const DeviceInfo& device) {
  static std::atomic<bool> warned = false;
  const char* const wanted = std::getenv("EXPERTD_MPS_WARNING");
  if ((!device.time_sliced && context.UnderMps().value_or(true)) ||
      (wanted != nullptr && std::string_view(wanted) == "0") || warned.exchange(true)) {
    return;
  }
  std::fprintf(
      stderr,
      "expertd: warning: this process and the daemon share %s, but are not both under "
      "MPS, so every served call pays for two context switches: about 280 us, against 10 under "
      "MPS. Run `nvidia-cuda-mps-control -d`, then start both as the same user, with the "
      "same CUDA_MPS_PIPE_DIRECTORY. EXPERTD_MPS_WARNING=0 silences this.\n",
      device.name.c_str());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Mapping>> MapCuda(int fd, uint64_t bytes, const DeviceInfo& device) {
  int ordinal = 0;
  EXPERTD_CLIENT_ASSIGN(ordinal, LocalCudaOrdinal(device));
  const auto context = CudaContext::Retain(ordinal);
  if (!context.ok()) return context.status();
  auto mapping = std::make_unique<CudaMapping>(*context, bytes);
  EXPERTD_CLIENT_TRY(mapping->Map(fd));
  WarnOfTimeSlices(**context, device);
  return mapping;
}

absl::StatusOr<int> LocalCudaOrdinal(const DeviceInfo& device) {
  if (!device.name.starts_with("cuda:")) {
    return absl::InvalidArgumentError(absl::StrCat(device.name, " is not a CUDA device"));
  }
  const absl::StatusOr<const CudaDriver*> driver = CudaDriver::Get();
  if (!driver.ok()) return driver.status();
  const CudaDriver& cuda = **driver;
  int count = 0;
  EXPERTD_CLIENT_TRY(cuda.Check(cuda.device_get_count(&count), "cuDeviceGetCount"));
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int handle = 0;
    CudaDriver::Uuid uuid = {};
    EXPERTD_CLIENT_TRY(cuda.Check(cuda.device_get(&handle, ordinal), "cuDeviceGet"));
    EXPERTD_CLIENT_TRY(cuda.Check(cuda.device_get_uuid(&uuid, handle), "cuDeviceGetUuid"));
    if (device.uuid == std::string_view(uuid.bytes, sizeof uuid.bytes)) return ordinal;
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the daemon's ", device.name, " is none of the ", count, " GPUs that this process sees"));
}

}  // namespace api
}  // namespace expertd
