// A stream of this module's, for work that its caller waits for.

#ifndef EXPERTD_KERNELS_GPU_COMMON_TRANSFER_H_
#define EXPERTD_KERNELS_GPU_COMMON_TRANSFER_H_

#include <cstdint>

#include "kernels/gpu/common/device.h"

namespace expertd::gpu {

// After a failure it does nothing more, and `code()` and `error` keep the cause.
class Transfer {
 public:
  Transfer(ExpertdDevice* device, ExpertdError* error)
      : error_(error), code_(module_.create_stream(device, &stream_, error)) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() {
    if (stream_ != nullptr) module_.destroy_stream(stream_);
  }

  ExpertdCode code() const { return code_; }

  // Returns when the bytes, and all work before them, have arrived.
  void Copy(void* to, const void* from, uint64_t bytes) {
    const ExpertdCopy copy = {to, from, bytes, 1, bytes, bytes};
    uint64_t token = 0;
    if (code_ == EXPERTD_OK) code_ = module_.copy(stream_, &copy, error_);
    if (code_ == EXPERTD_OK) code_ = module_.record(stream_, &token, error_);
    if (code_ == EXPERTD_OK) code_ = module_.wait(stream_, token, UINT64_MAX, error_);
  }

  void Launch(const ExpertdKernel& kernel, const void* args, void* scratch) {
    if (code_ == EXPERTD_OK) code_ = kernel.launch(stream_, args, scratch, error_);
  }

 private:
  const ExpertdModule& module_ = ThisModule();
  ExpertdStream* stream_ = nullptr;
  ExpertdError* error_;
  ExpertdCode code_;
};

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_TRANSFER_H_
