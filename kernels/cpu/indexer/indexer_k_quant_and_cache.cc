// Tasks divide the slots among them, and each takes its tokens in order, so the later
// of two tokens with one slot wins.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/abi/base/key_cache.h"
#include "kernels/cpu/indexer/conversions.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

constexpr int64_t kBatchTokens = 4096;
constexpr int64_t kTaskTokens = 128;

// The token's slot, which is negative if the token is skipped.
int64_t CheckedSlot(const ExpertdIndexerKQuantAndCacheArgs& args, int64_t token) {
  const int64_t slot = IndexAt(args.slot_mapping, token);
  if (slot < KeyCache(args.cache).slots() && (slot >= -1 || args.skip_negative_slots)) return slot;
  Report(args.status, {EXPERTD_INDEX_SLOT_MAPPING, token, slot});
  return -1;
}

void StoreKey(const Isa& isa, const ExpertdIndexerKQuantAndCacheArgs& args, int64_t token,
              int64_t slot) {
  constexpr int64_t kRuns = EXPERTD_KEY_GROUP / kKeyRun;
  const KeyCache cache(args.cache);
  const KeyPlace key = cache.Place(slot);
  if (IsUnquantised(cache.format)) {
    std::memcpy(cache.Values(key), Row(args.k, token), cache.value_bytes);
    return;
  }
  for (int64_t g = 0; g < cache.groups; ++g) {
    const char* const from =
        Row(args.k, token) + g * EXPERTD_KEY_GROUP * ElementBytes(args.k.dtype);
    if (cache.format == kMxfp4Keys) {
      const auto group = Mxfp4Group::Quantise(from, args.k.dtype);
      std::memcpy(cache.Values(key) + g * sizeof group.values, group.values, sizeof group.values);
      std::memcpy(cache.Scale(key, g), group.scales, sizeof group.scales);
      continue;
    }
    uint8_t values[EXPERTD_KEY_GROUP];
    const float scale = isa.quantise({from, args.k.dtype, EXPERTD_KEY_GROUP},
                                     {args.cache.format, kKeyEpsilon, args.ue8m0 != 0}, values);
    for (int64_t run = 0; run < kRuns; ++run) {
      std::memcpy(cache.Run(key, g * kRuns + run), values + run * kKeyRun, kKeyRun);
    }
    std::memcpy(cache.Scale(key, g), &scale, sizeof scale);
  }
}

}  // namespace

uint64_t ScratchBytes(const Device&, const ExpertdIndexerKQuantAndCacheArgs&) { return 0; }

void Run(Device& device, const ExpertdIndexerKQuantAndCacheArgs& args, void* /*scratch*/) {
  std::array<int64_t, kBatchTokens> slots;
  for (int64_t first = 0; first < args.k.shape[0]; first += kBatchTokens) {
    const int64_t count = std::min(kBatchTokens, args.k.shape[0] - first);
    for (int64_t i = 0; i < count; ++i) slots[i] = CheckedSlot(args, first + i);
    // The number of tasks is a power of two. Runs of 16 slots stay together, since their scales
    // share a cache line.
    const int64_t tasks = std::bit_floor<uint64_t>(CeilDiv(count, kTaskTokens));
    device.pool.ForEach(tasks, [&](int64_t task, int /*thread*/) {
      for (int64_t i = 0; i < count; ++i) {
        if (slots[i] < 0 || (slots[i] / 16 & (tasks - 1)) != task) continue;
        StoreKey(device.isa, args, first + i, slots[i]);
      }
    });
  }
}

}  // namespace expertd::cpu
