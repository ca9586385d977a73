// One call on several GPUs: copies between their memories, and order between their streams.
//
// A decode step's tensors are a few kilobytes. One kernel writes them all to the other GPUs, as a
// programmatic dependent of the kernel that made them, where each copy by the driver would be a
// node of its own. Large tensors, and cards that cannot address each other, take the driver's.

#include <algorithm>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/common/device.h"
#include "kernels/gpu/cuda/launcher.cuh"

namespace expertd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostCopies = 24;                 // Of one launch.
constexpr uint64_t kMostKernelBytes = 2 << 20;  // Of one copy.

struct Copies {
  ExpertdCopy each[kMostCopies];
};

EXPERTD_HOST_DEVICE bool IsAligned(const ExpertdCopy& copy, uint64_t bytes) {
  const uint64_t pitches = copy.rows > 1 ? copy.to_pitch | copy.from_pitch : 0;
  return (reinterpret_cast<uintptr_t>(copy.to) | reinterpret_cast<uintptr_t>(copy.from) |
          copy.row_bytes | pitches) %
             bytes ==
         0;
}

template <typename Word>
EXPERTD_DEVICE void CopyWords(const ExpertdCopy& copy) {
  const uint32_t row_words = copy.row_bytes / sizeof(Word), words = row_words * copy.rows;
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < words; i += gridDim.x * kThreads) {
    const uint32_t row = i / row_words, column = i % row_words;
    const char* const from = static_cast<const char*>(copy.from) + row * copy.from_pitch;
    char* const to = static_cast<char*>(copy.to) + row * copy.to_pitch;
    reinterpret_cast<Word*>(to)[column] = reinterpret_cast<const Word*>(from)[column];
  }
}

// blockIdx.y picks the copy.
__global__ __launch_bounds__(kThreads) void SendCopies(const __grid_constant__ Copies copies) {
  const ExpertdCopy& copy = copies.each[blockIdx.y];
  AwaitPredecessor();
  if (IsAligned(copy, sizeof(uint4))) {
    CopyWords<uint4>(copy);
  } else {
    CopyWords<uint32_t>(copy);
  }
}

ExpertdCode Connect(ExpertdDevice* device, ExpertdDevice* peer, int32_t* direct,
                    ExpertdError* error) {
  *direct = 1;
  if (device->index == peer->index) return EXPERTD_OK;
  EXPERTD_CUDA_TRY(cudaSetDevice(device->index));
  EXPERTD_CUDA_TRY(cudaDeviceCanAccessPeer(direct, device->index, peer->index));
  if (*direct == 0) return EXPERTD_OK;
  // It also fails once a card has as many peers as it can address.
  const cudaError_t enabled = cudaDeviceEnablePeerAccess(peer->index, 0);
  *direct = enabled == cudaSuccess || enabled == cudaErrorPeerAccessAlreadyEnabled;
  cudaGetLastError();
  return EXPERTD_OK;
}

ExpertdCode Send(ExpertdStream* stream, const ExpertdCopy* copies, int32_t count, int32_t direct,
                 ExpertdError* error) {
  Launcher launcher(*stream);
  Copies small;
  unsigned gathered = 0;
  uint64_t largest = 0;
  for (int32_t i = 0; i < count; ++i) {
    const uint64_t bytes = copies[i].rows * copies[i].row_bytes;
    if (direct != 0 && bytes <= kMostKernelBytes && IsAligned(copies[i], sizeof(uint32_t))) {
      small.each[gathered++] = copies[i];
      largest = std::max(largest, bytes);
    } else if (const ExpertdCode code = gpu::ThisModule().copy(stream, &copies[i], error)) {
      return code;
    }
    if (gathered == kMostCopies || (gathered > 0 && i + 1 == count)) {
      const int64_t blocks = CeilDiv(largest, kThreads * sizeof(uint4));
      launcher.Launch<SendCopies>({.blocks = blocks, .threads = kThreads, .copies = gathered},
                                  small);
      gathered = largest = 0;
    }
  }
  return Translate(launcher.result(), "a copy to another GPU", error);
}

ExpertdCode Follow(ExpertdStream* stream, ExpertdStream* other, ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(other->device->index));
  if (other->followed == nullptr)
    EXPERTD_CUDA_TRY(cudaEventCreateWithFlags(&other->followed, cudaEventDisableTiming));
  EXPERTD_CUDA_TRY(cudaEventRecord(other->followed, other->handle));
  EXPERTD_CUDA_TRY(cudaSetDevice(stream->device->index));
  EXPERTD_CUDA_TRY(cudaStreamWaitEvent(stream->handle, other->followed, cudaEventWaitDefault));
  return EXPERTD_OK;
}

}  // namespace

void AddPeerFunctions(ExpertdModule& table) {
  static constexpr ExpertdPeers kPeers{.connect = Connect, .send = Send, .follow = Follow};
  table.peers = &kPeers;
}

}  // namespace expertd::cuda
