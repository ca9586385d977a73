// The long wait is a stream's memory operation. A kernel that spun throughout would keep the
// daemon's persistent kernels off its multiprocessor. But the stream is slow to go on from such an
// operation, so under MPS it ends at the daemon's notice, and a kernel spins for the rest.

#include "client/cpp/doorbell.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <string>
#include <utility>

#include "absl/strings/substitute.h"
#include "client/cpp/macros.h"

namespace expertd {
inline namespace api {
namespace {

constexpr uint64_t kCellOffset = sizeof(v1::RingHeader);
constexpr uint64_t kTraceOffset = offsetof(v1::RingHeader, client_asleep);
constexpr uint64_t kGaveUpOffset = offsetof(v1::RingHeader, client_gave_up);

// For each block. Past these, the driver's copy is sooner.
constexpr uint64_t kMaxVectors = 4096, kMaxWords = 2048;
// Those that spin must find room beside the daemon's, so blocks are small.
constexpr unsigned kBlockThreads = 512, kMaxClusterBlocks = 8;

// Vectors of 16 bytes where it is aligned to them, and else words.
bool ByVectors(const DeviceCopy& copy) { return (copy.to | copy.from | copy.bytes) % 16 == 0; }
uint64_t Units(const DeviceCopy& copy) { return copy.bytes / (ByVectors(copy) ? 16 : 4); }

}  // namespace

Doorbell::Doorbell(std::shared_ptr<const CudaContext> context, Options options)
    : context_(std::move(context)), cuda_(context_->cuda()), options_(options) {
  const std::string text = absl::Substitute(kDoorbellKernel, options.sm_90 ? "sm_90" : "sm_70",
                                            options.sm_90 ? "" : "//");
  const auto load = [&] {
    if (cuda_.module_load(&module_, text.c_str()) != 0) return absl::OkStatus();
    cuda_.module_get_function(&kernel_, module_, "expertd_doorbell");
    // A slice of a GPU may have no room for a whole cluster.
    const CudaDriver::LaunchConfig config = {.grid = {kMaxClusterBlocks, 1, 1},
                                             .block = {kBlockThreads, 1, 1}};
    if (int most = 1; options.sm_90 && cuda_.largest_cluster(&most, kernel_, &config) == 0)
      cluster_blocks_ = std::bit_floor(std::clamp<unsigned>(most, 1, kMaxClusterBlocks));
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

Doorbell::Copies Doorbell::Share(absl::Span<const DeviceCopy> copies, bool on_device,
                                 DoorbellArgs& args) const {
  Copies left;
  for (const DeviceCopy& copy : copies) {
    if (on_device && args.count < DoorbellArgs::kMaxCopies &&
        (copy.to | copy.from | copy.bytes) % 4 == 0 &&
        Units(copy) <= cluster_blocks_ * (ByVectors(copy) ? kMaxVectors : kMaxWords)) {
      args.copies[args.count++] = copy;
    } else {
      left.push_back(copy);
    }
  }
  return left;
}

absl::Status Doorbell::Launch(void* stream, DoorbellArgs args) const {
  uint64_t units = 0;
  for (const DeviceCopy& copy : absl::Span(args.copies, args.count)) units += Units(copy);
  const unsigned blocks = units > kBlockThreads ? cluster_blocks_ : 1;
  const unsigned threads = std::min<uint64_t>(std::bit_ceil(units) / blocks, kBlockThreads);
  CudaDriver::LaunchAttribute attributes[2];
  CudaDriver::LaunchConfig config = {
      .grid = {blocks, 1, 1}, .block = {threads, 1, 1}, .stream = stream, .attributes = attributes};
  if (blocks > 1) attributes[config.attribute_count++] = {CudaDriver::kCluster, {blocks, 1, 1}};
  if (options_.sm_90 && args.number != 0)
    attributes[config.attribute_count++] = {CudaDriver::kOverlapsPredecessor, {1}};
  void* parameters[] = {&args};
  return cuda_.Check(cuda_.launch(&config, kernel_, parameters, nullptr), "cuLaunchKernelEx");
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
  return Launch(stream, args);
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
  const Copies left = Share(copies, on_device, args);
  EXPERTD_CLIENT_TRY(Launch(stream, args));
  return Copy(stream, left);
}

}  // namespace api
}  // namespace expertd
