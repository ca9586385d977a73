// The long wait is a stream's memory operation. A kernel that spun throughout would keep the
// daemon's persistent kernels off its multiprocessor. But the stream is slow to go on from such an
// operation, so under MPS it ends at the daemon's early signal, and a kernel spins for the rest.

#include "client/cpp/cuda/doorbell.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "client/cpp/base/macros.h"

namespace expertd {
inline namespace api {
namespace {

constexpr uint64_t kCellOffset = sizeof(v1::RingHeader);
constexpr uint64_t kPoisonedOffset = offsetof(v1::RingHeader, client_asleep);
constexpr uint64_t kGaveUpOffset = offsetof(v1::RingHeader, client_gave_up);

// The most that one block copies. For more, the driver's copy is faster.
constexpr uint64_t kMaxVectors = 4096, kMaxWords = 2048;
// Blocks are small, since those that spin must find room beside the daemon's kernels.
constexpr unsigned kBlockThreads = 512, kMaxClusterBlocks = 8;
// Enough to fill a large output in milliseconds.
constexpr unsigned kLeastFillThreads = 128;

// A copy moves vectors of 16 bytes if it is aligned to them, and else words.
bool ByVectors(const DeviceCopy& copy) { return (copy.to | copy.from | copy.bytes) % 16 == 0; }
uint64_t Units(const DeviceCopy& copy) { return copy.bytes / (ByVectors(copy) ? 16 : 4); }

}  // namespace

absl::StatusOr<std::shared_ptr<const Doorbell>> Doorbell::Create(
    std::shared_ptr<const CudaContext> context, Options options) {
  std::shared_ptr<Doorbell> doorbell(new Doorbell(std::move(context), options));
  EXPERTD_CLIENT_TRY(doorbell->context_->Run([&] { return doorbell->Load(); }));
  return doorbell;
}

Doorbell::Doorbell(std::shared_ptr<const CudaContext> context, Options options)
    : context_(std::move(context)),
      cuda_(context_->cuda()),
      options_(options),
      words_(std::make_shared<PinnedWords>(context_)) {}

absl::Status Doorbell::Load() {
  const std::string text = absl::Substitute(kDoorbellKernel, options_.sm_90 ? "sm_90" : "sm_70",
                                            options_.sm_90 ? "" : "//");
  if (const int result = cuda_.module_load(&module_, text.c_str())) {
    return absl::FailedPreconditionError(absl::StrCat(
        "a stream-ordered call needs a driver that compiles PTX, and a GPU from sm_70 on: ",
        cuda_.Check(result, "cuModuleLoadData").message()));
  }
  EXPERTD_CLIENT_TRY(cuda_.Check(cuda_.module_get_function(&kernel_, module_, "expertd_doorbell"),
                                 "cuModuleGetFunction"));
  // A slice of a GPU may have no room for a whole cluster.
  const CudaDriver::LaunchConfig config = {.grid = {kMaxClusterBlocks, 1, 1},
                                           .block = {kBlockThreads, 1, 1}};
  if (int most = 1; options_.sm_90 && cuda_.largest_cluster(&most, kernel_, &config) == 0)
    cluster_blocks_ = std::bit_floor(std::clamp<unsigned>(most, 1, kMaxClusterBlocks));
  EXPERTD_CLIENT_ASSIGN(any_poisoned_, words_->Take());
  return absl::OkStatus();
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
  const unsigned threads = std::clamp<uint64_t>(
      std::bit_ceil(units) / blocks, args.fill_count > 0 ? kLeastFillThreads : 1, kBlockThreads);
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
  DoorbellArgs args = {.cell = ring + kCellOffset, .number = number};
  EXPERTD_CLIENT_TRY(Copy(stream, Share(copies, on_device, args)));
  return Launch(stream, args);
}

absl::Status Doorbell::Wait(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                            uint64_t ring, absl::Span<const DeviceFill> fills) const {
  const uint64_t cell = ring + kCellOffset;
  const uint64_t bits = v1::RingCell::kReleased | (options_.spins ? v1::RingCell::kNotice : 0);
  EXPERTD_CLIENT_TRY(cuda_.Check(cuda_.stream_wait(stream, cell, bits, CudaDriver::kWaitForAny),
                                 "cuStreamWaitValue64"));
  const uint64_t patience_ns = absl::ToInt64Nanoseconds(options_.patience);
  DoorbellArgs args = {.cell = cell,
                       .gave_up = ring + kGaveUpOffset,
                       .patience_ns = patience_ns,
                       .poisoned = {ring + kPoisonedOffset, any_poisoned_.address}};
  // The driver's copies come after the spin, and before the fills.
  if (const Copies left = Share(copies, on_device, args); !left.empty()) {
    if (options_.spins) {
      EXPERTD_CLIENT_TRY(Launch(stream, args));
      args.count = 0;
    }
    EXPERTD_CLIENT_TRY(Copy(stream, left));
  }
  do {
    args.fill_count = std::min<size_t>(fills.size(), DoorbellArgs::kMaxFills);
    std::copy_n(fills.begin(), args.fill_count, args.fills);
    fills.remove_prefix(args.fill_count);
    EXPERTD_CLIENT_TRY(Launch(stream, args));
    args.count = 0;
  } while (!fills.empty());
  return absl::OkStatus();
}

}  // namespace api
}  // namespace expertd
