// Kernels report bad indices to records in scratch, which are then copied to the caller's.
// Those lie in host memory: SYCL lets no kernel address it, HIP may map it at another
// address, and PCIe has no atomic minimum.

#ifndef EXPERTD_KERNELS_GPU_COMMON_STATUS_RELAY_H_
#define EXPERTD_KERNELS_GPU_COMMON_STATUS_RELAY_H_

#include <algorithm>
#include <cstdint>
#include <utility>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/fused_moe.h"
#include "kernels/gpu/common/device.h"

namespace expertd::gpu {

// What the records take from the start of scratch.
inline constexpr uint64_t kRelayBytes =
    RoundUp(EXPERTD_MAX_SEGMENTS * sizeof(ExpertdStatusRecord), 256);

// An op's arguments, with those records in place of the caller's.
template <typename Args>
class StatusRelay {
 public:
  StatusRelay(const Args& args, ExpertdStatusRecord* records) : args_(args), records_(records) {
    if constexpr (requires { args.segments; }) {
      for (int64_t i = 0; i < args.segment_count; ++i) {
        segments_[i] = *args.segments[i];
        pointers_[i] = &segments_[i];
        Redirect(segments_[i].status);
      }
      args_.segments = pointers_;
    } else if constexpr (requires { args.status; }) {
      Redirect(args_.status);
    }
    if constexpr (requires { args.scratch_budget; }) {
      args_.scratch_budget -= std::min<uint64_t>(args.scratch_budget, kRelayBytes);
    }
  }
  StatusRelay(const StatusRelay&) = delete;
  StatusRelay& operator=(const StatusRelay&) = delete;

  const Args& args() const { return args_; }

  ExpertdCode Reset(ExpertdStream* stream, ExpertdError* error) const {
    if (count_ == 0) return EXPERTD_OK;
    return ThisModule().fill(stream, records_, 0xff, count_ * kBytes, error);
  }

  ExpertdCode CopyBack(ExpertdStream* stream, ExpertdError* error) const {
    for (int i = 0; i < count_; ++i) {
      const ExpertdCopy copy = {theirs_[i], records_ + i, kBytes, 1, kBytes, kBytes};
      if (const ExpertdCode code = ThisModule().copy(stream, &copy, error)) return code;
    }
    return EXPERTD_OK;
  }

 private:
  static constexpr uint64_t kBytes = sizeof(ExpertdStatusRecord);

  void Redirect(ExpertdStatusRecord*& status) {
    if (status == nullptr || records_ == nullptr) return;
    theirs_[count_] = std::exchange(status, records_ + count_);
    ++count_;
  }

  Args args_;
  ExpertdStatusRecord* records_;
  ExpertdMoeSegment segments_[EXPERTD_MAX_SEGMENTS];
  const ExpertdMoeSegment* pointers_[EXPERTD_MAX_SEGMENTS];
  ExpertdStatusRecord* theirs_[EXPERTD_MAX_SEGMENTS];
  int count_ = 0;
};

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_STATUS_RELAY_H_
