// The long wait is a stream's memory operation. A kernel that spun throughout would keep the
// daemon's persistent kernels off its multiprocessor. But the stream is slow to go on from such an
// operation, so under MPS it ends at the daemon's notice, and a kernel spins for the rest.

#include "client/cpp/doorbell.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "client/cpp/macros.h"

namespace expertd {
inline namespace api {
namespace {

constexpr uint64_t kCellOffset = sizeof(v1::RingHeader);
constexpr uint64_t kTraceOffset = offsetof(v1::RingHeader, client_asleep);
constexpr uint64_t kGaveUpOffset = offsetof(v1::RingHeader, client_gave_up);

// Past these, the driver's copy is sooner than one block's.
constexpr uint64_t kMaxVectors = 8192, kMaxWords = 2048;
// The block that spins must find room beside the daemon's.
constexpr uint64_t kRingThreads = 1024, kSpinThreads = 512;

// Vectors of 16 bytes where it is aligned to them, and else words.
bool ByVectors(const DeviceCopy& copy) { return (copy.to | copy.from | copy.bytes) % 16 == 0; }
uint64_t Units(const DeviceCopy& copy) { return copy.bytes / (ByVectors(copy) ? 16 : 4); }

// Gives the kernel what copies it can take, and returns the others.
absl::InlinedVector<DeviceCopy, 8> Share(absl::Span<const DeviceCopy> copies, bool on_device,
                                         DoorbellArgs& args) {
  absl::InlinedVector<DeviceCopy, 8> left;
  for (const DeviceCopy& copy : copies) {
    if (on_device && args.count < DoorbellArgs::kMaxCopies &&
        (copy.to | copy.from | copy.bytes) % 4 == 0 &&
        Units(copy) <= (ByVectors(copy) ? kMaxVectors : kMaxWords)) {
      args.copies[args.count++] = copy;
    } else {
      left.push_back(copy);
    }
  }
  return left;
}

}  // namespace

Doorbell::Doorbell(std::shared_ptr<const CudaContext> context, Options options)
    : context_(std::move(context)), cuda_(context_->cuda()), options_(options) {
  const auto load = [this] {
    if (cuda_.module_load(&module_, kDoorbellKernel) == 0) {
      cuda_.module_get_function(&kernel_, module_, "expertd_doorbell");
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

absl::Status Doorbell::Copy(void* stream, absl::Span<const DeviceCopy> copies) const {
  for (const auto& [to, from, bytes] : copies) {
    EXPERTD_CLIENT_TRY(cuda_.Check(cuda_.copy(to, from, bytes, stream), "cuMemcpyAsync"));
  }
  return absl::OkStatus();
}

absl::Status Doorbell::Launch(void* stream, DoorbellArgs args, uint64_t most_threads) const {
  uint64_t units = 0;
  for (const DeviceCopy& copy : absl::Span(args.copies, args.count)) units += Units(copy);
  const unsigned threads = std::min(std::bit_ceil(units), most_threads);
  void* parameters[] = {&args};
  return cuda_.Check(cuda_.launch(kernel_, 1, 1, 1, threads, 1, 1, 0, stream, parameters, nullptr),
                     "cuLaunchKernel");
}

absl::Status Doorbell::Ring(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                            uint64_t ring, uint32_t number) const {
  const uint64_t cell = ring + kCellOffset, trace = ring + kTraceOffset;
  if (kernel_ == nullptr) {
    EXPERTD_CLIENT_TRY(Copy(stream, copies));
    for (const uint64_t word : {cell, trace}) {
      EXPERTD_CLIENT_TRY(
          cuda_.Check(cuda_.stream_write(stream, word, number, 0), "cuStreamWriteValue32"));
    }
    return absl::OkStatus();
  }
  DoorbellArgs args = {.cell = cell, .flag = trace, .number = number};
  EXPERTD_CLIENT_TRY(Copy(stream, Share(copies, on_device, args)));
  return Launch(stream, args, kRingThreads);
}

absl::Status Doorbell::Wait(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                            uint64_t ring) const {
  const uint64_t cell = ring + kCellOffset;
  const bool spins = options_.spins && kernel_ != nullptr;
  const uint64_t bits = v1::RingCell::kReleased | (spins ? v1::RingCell::kNotice : 0);
  EXPERTD_CLIENT_TRY(cuda_.Check(cuda_.stream_wait(stream, cell, bits, CudaDriver::kWaitForAny),
                                 "cuStreamWaitValue64"));
  if (!spins) return Copy(stream, copies);

  const uint64_t patience_ns = absl::ToInt64Nanoseconds(options_.patience);
  DoorbellArgs args = {.cell = cell, .flag = ring + kGaveUpOffset, .patience_ns = patience_ns};
  const auto left = Share(copies, on_device, args);
  EXPERTD_CLIENT_TRY(Launch(stream, args, kSpinThreads));
  return Copy(stream, left);
}

}  // namespace api
}  // namespace expertd
