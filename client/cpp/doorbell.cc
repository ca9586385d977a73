// The wait is a stream's memory operation, not a kernel. One that spun would keep the daemon's
// persistent kernels off its multiprocessor, and without MPS would use up its whole time slice.

#include "client/cpp/doorbell.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "client/cpp/macros.h"

namespace expertd {
inline namespace api {
namespace {

// One block copies a small input and rings, which is sooner than a copy and a stream's write. It is
// PTX so that the client builds without a toolkit.
constexpr char kKernel[] = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry expertd_ring(.param .u64 to, .param .u64 from, .param .u64 bytes,
                             .param .u64 cell, .param .u32 number, .param .u64 trace) {
  .reg .pred done;
  .reg .b32 thread, value, a<4>;
  .reg .b64 end, at, address;
  ld.param.u64 end, [bytes];
  mov.u32 thread, %tid.x;
  setp.eq.u64 done, end, 0;
  @done bra ring;
  mul.wide.u32 at, thread, 16;
  ld.param.u64 address, [from];
  add.u64 address, address, at;
  ld.global.v4.b32 {a0, a1, a2, a3}, [address];
  ld.param.u64 address, [to];
  add.u64 address, address, at;
  st.global.v4.b32 [address], {a0, a1, a2, a3};
  barrier.sync 0;
  setp.ne.u32 done, thread, 0;
  @done ret;
  fence.acq_rel.gpu;
ring:
  ld.param.u64 address, [cell];
  ld.param.u32 value, [number];
  st.relaxed.sys.global.u32 [address], value;
  ld.param.u64 address, [trace];
  st.relaxed.sys.global.u32 [address], value;
  ret;
}
)";

constexpr uint64_t kUnitBytes = 16;  // That a thread copies.
constexpr uint64_t kMaxFusedBytes = 1024 * kUnitBytes;

constexpr uint64_t kCellOffset = sizeof(v1::RingHeader);
constexpr uint64_t kTraceOffset = offsetof(v1::RingHeader, client_asleep);

bool SuitsKernel(const DeviceCopy& copy) {
  return copy.bytes <= kMaxFusedBytes && (copy.to | copy.from | copy.bytes) % kUnitBytes == 0;
}

}  // namespace

Doorbell::Doorbell(std::shared_ptr<const CudaContext> context)
    : context_(std::move(context)), cuda_(context_->cuda()) {
  const auto load = [this] {
    if (cuda_.module_load(&module_, kKernel) == 0) {
      cuda_.module_get_function(&kernel_, module_, "expertd_ring");
    }
    return absl::OkStatus();
  };
  context_->Run(load).IgnoreError();
}

Doorbell::~Doorbell() {
  if (module_ == nullptr) return;
  context_->Run([this] { return cuda_.Check(cuda_.module_unload(module_), "cuModuleUnload"); })
      .IgnoreError();
}

absl::Status Doorbell::Copy(void* stream, const DeviceCopy& copy) const {
  return cuda_.Check(cuda_.copy(copy.to, copy.from, copy.bytes, stream), "cuMemcpyAsync");
}

absl::Status Doorbell::Ring(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                            uint64_t ring, uint32_t number) const {
  DeviceCopy fused = {};
  for (const DeviceCopy& copy : copies) {
    if (kernel_ != nullptr && on_device && fused.bytes == 0 && SuitsKernel(copy)) {
      fused = copy;
    } else {
      EXPERTD_CLIENT_TRY(Copy(stream, copy));
    }
  }
  uint64_t cell = ring + kCellOffset, trace = ring + kTraceOffset;
  if (kernel_ == nullptr) {
    for (const uint64_t word : {cell, trace}) {
      EXPERTD_CLIENT_TRY(
          cuda_.Check(cuda_.stream_write(stream, word, number, 0), "cuStreamWriteValue32"));
    }
    return absl::OkStatus();
  }
  void* parameters[] = {&fused.to, &fused.from, &fused.bytes, &cell, &number, &trace};
  const unsigned threads = std::max<uint64_t>(fused.bytes / kUnitBytes, 1);
  return cuda_.Check(cuda_.launch(kernel_, 1, 1, 1, threads, 1, 1, 0, stream, parameters, nullptr),
                     "cuLaunchKernel");
}

absl::Status Doorbell::Wait(void* stream, uint64_t ring,
                            absl::Span<const DeviceCopy> copies) const {
  const uint64_t cell = ring + kCellOffset;
  EXPERTD_CLIENT_TRY(
      cuda_.Check(cuda_.stream_wait(stream, cell, v1::RingCell::kReleased, CudaDriver::kWaitForAny),
                  "cuStreamWaitValue64"));
  for (const DeviceCopy& copy : copies) EXPERTD_CLIENT_TRY(Copy(stream, copy));
  return absl::OkStatus();
}

}  // namespace api
}  // namespace expertd
