#include "client/cpp/cuda/cuda_context.h"

#include "client/cpp/base/macros.h"
#include "expertd/cuda.h"

namespace expertd {
inline namespace api {

absl::StatusOr<std::shared_ptr<const CudaContext>> CudaContext::Retain(int ordinal) {
  const absl::StatusOr<const CudaDriver*> driver = CudaDriver::Get();
  if (!driver.ok()) return driver.status();
  const CudaDriver& cuda = **driver;
  auto made = std::make_shared<CudaContext>(cuda, ordinal);
  EXPERTD_CLIENT_TRY(cuda.Check(cuda.device_get(&made->device_, ordinal), "cuDeviceGet"));
  EXPERTD_CLIENT_TRY(cuda.Check(cuda.primary_context_retain(&made->context_, made->device_),
                                "cuDevicePrimaryCtxRetain"));
  return made;
}

CudaContext::~CudaContext() {
  if (context_ != nullptr && !owner_.forked()) cuda_.primary_context_release(device_);
}

std::optional<bool> CudaContext::UnderMps() const {
  int shared = 0;
  if (cuda_.device_get_attribute(&shared, CudaDriver::kMpsEnabled, device_) != 0) return {};
  return shared != 0;
}

int CudaContext::Generation() const {
  int major = 0;
  cuda_.device_get_attribute(&major, CudaDriver::kGeneration, device_);
  return major;
}

absl::Status CudaContext::Run(absl::FunctionRef<absl::Status()> work) const {
  if (owner_.forked()) return absl::FailedPreconditionError("CUDA does not survive fork()");
  EXPERTD_CLIENT_TRY(cuda_.Check(cuda_.context_push(context_), "cuCtxPushCurrent"));
  int mode = CudaDriver::kRelaxedCapture;
  cuda_.exchange_capture_mode(&mode);
  absl::Status status = work();
  cuda_.exchange_capture_mode(&mode);
  void* popped = nullptr;
  cuda_.context_pop(&popped);
  return status;
}

absl::Status CudaContext::Synchronize() const {
  return Run([this] { return cuda_.Check(cuda_.context_synchronize(), "cuCtxSynchronize"); });
}

bool IsCapturing(const CudaStream& stream) {
  if (stream.handle == nullptr) return false;
  const absl::StatusOr<const CudaDriver*> cuda = CudaDriver::Get();
  int status = 0;
  return cuda.ok() && (*cuda)->stream_is_capturing(stream.handle, &status) == 0 && status != 0;
}

}  // namespace api
}  // namespace expertd
