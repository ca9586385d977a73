// The kernels before and after those of a mapped call. Each is one block, and a programmatic
// dependent like the rest, so that neither breaks the chain of overlapping launches.

#include "kernels/abi/base/support.h"
#include "kernels/gpu/cuda/launcher.cuh"

namespace expertd::cuda {
namespace {

constexpr int kEndThreads = 256;

__global__ void ResetRecord(ExpertdStatusRecord* record) {
  AwaitPredecessor();  // The record's memory may have been the scratch of the grid before.
  for (uint64_t& word : record->words) word = UINT64_MAX;
  record->failure_flag = UINT64_MAX;
}

EXPERTD_DEVICE uint64_t Add(uint64_t* total, uint64_t amount) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(total), amount);  // NOLINT
}

// `earlier` is the number of calls before this one.
EXPERTD_DEVICE void CountIds(const ExpertdCallEnd& end, uint32_t earlier) {
  const int tokens = end.ids.shape[0], k = end.ids.shape[1];
  const int stride = CeilDiv(tokens, EXPERTD_MOST_COUNTED_IDS / k), first = earlier % stride;
  const int count = CeilDiv(tokens - first, stride) * k;
  for (int i = threadIdx.x; i < count; i += kEndThreads) {
    const int64_t token = first + i / k * stride;
    const int64_t id = LoadIndex(end.ids.data, end.ids.dtype, token * end.ids.strides[0] + i % k);
    if (id < 0 || id >= end.experts) continue;
    Add(end.expert_tokens + id, stride);
    Add(end.expert_tokens + end.experts, 1);
  }
}

EXPERTD_DEVICE void Poison(const ExpertdTensor& out) {
  const int halves = ElementBytes(out.dtype) / 2;
  for (int64_t token = 0; token < out.shape[0]; ++token) {
    uint16_t* const row = static_cast<uint16_t*>(out.data) + token * out.strides[0] * halves;
    for (int i = threadIdx.x; i < out.shape[1] * halves; i += kEndThreads) row[i] = 0xffff;
  }
}

EXPERTD_DEVICE void TellHost(const ExpertdCallEnd& end) {
  ExpertdFailureSlot& slot = *end.failure;
  volatile uint32_t& state = slot.state;
  // Over PCIe an atomic reads and writes back, so it could undo the host's reset of a full slot.
  if (state != EXPERTD_NO_FAILURE ||
      atomicCAS(&slot.state, EXPERTD_NO_FAILURE, EXPERTD_WRITING_FAILURE) != EXPERTD_NO_FAILURE) {
    return;
  }
  slot.record = *end.status;
  slot.label = end.label;
  __threadfence_system();
  state = EXPERTD_HAS_FAILURE;
}

// It counts before its wait, while the call's last grid runs. The ids may be read so early because
// they were written at least two grids before this one.
__global__ __launch_bounds__(kEndThreads) void EndCall(const __grid_constant__ ExpertdCallEnd end) {
  __shared__ uint32_t earlier;
  if (threadIdx.x == 0) {
    earlier = Add(&end.counts->calls, 1);
    Add(&end.counts->tokens, end.tokens);
  }
  __syncthreads();
  if (Present(end.ids)) CountIds(end, earlier);

  AwaitPredecessor();
  if (end.status == nullptr) return;
  if (static_cast<const volatile ExpertdStatusRecord*>(end.status)->words[0] == UINT64_MAX) return;
  Poison(end.out);
  if (threadIdx.x != 0) return;
  Add(&end.counts->failures, 1);
  TellHost(end);
}

}  // namespace

void AddMappedCallFunctions(ExpertdSharing& sharing) {
  sharing.begin_call = [](ExpertdStream* stream, ExpertdStatusRecord* record, ExpertdError* error) {
    Launcher launcher(*stream);
    launcher.Launch<ResetRecord>({1, 1}, record);
    return Translate(launcher.result(), "the start of a mapped call", error);
  };
  sharing.end_call = [](ExpertdStream* stream, const ExpertdCallEnd* end, ExpertdError* error) {
    Launcher launcher(*stream);
    launcher.Launch<EndCall>({1, kEndThreads}, *end);
    return Translate(launcher.result(), "the end of a mapped call", error);
  };
}

}  // namespace expertd::cuda
