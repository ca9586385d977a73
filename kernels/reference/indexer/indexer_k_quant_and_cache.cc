#include "kernels/reference/indexer/indexer.h"

#include <cstring>

#include "kernels/abi/base/key_cache.h"
#include "kernels/ops/tensor.h"
#include "kernels/reference/indexer/indexer_cache.h"
#include "kernels/reference/indexer/mxfp4.h"

namespace expertd::ops {
namespace {

void StoreKey(const ExpertdIndexerKQuantAndCacheArgs& args, int64_t t, int64_t slot) {
  const Row key = LoadRow(Select(args.k, t));
  if (IsUnquantised(args.cache.format)) {
    std::memcpy(ValueAddress(args.cache, slot, 0), Address(args.k, {t}),
                key.size() * ElementBytes(args.k.dtype));
    return;
  }
  if (args.cache.format == kMxfp4Keys) {
    return EncodeMxfp4(key, ValueAddress(args.cache, slot, 0), ScalesAddress(args.cache, slot));
  }
  const Quantizer quantizer = {args.cache.format, 1e-4F, args.ue8m0 != 0};
  std::vector<uint8_t> bytes(key.size());
  std::vector<float> scales;
  for (size_t d = 0; d < key.size(); d += EXPERTD_KEY_GROUP) {
    scales.push_back(quantizer.Quantize(&key[d], EXPERTD_KEY_GROUP, &bytes[d]));
  }
  for (int64_t d = 0; d < std::ssize(key); ++d) *ValueAddress(args.cache, slot, d) = bytes[d];
  std::memcpy(ScalesAddress(args.cache, slot), scales.data(), scales.size() * sizeof(float));
}

}  // namespace

void Reference(const ExpertdIndexerKQuantAndCacheArgs& args) {
  const int64_t slots = args.cache.blocks.shape[0] * args.cache.blocks.shape[1];
  for (int64_t t = 0; t < args.k.shape[0]; ++t) {
    const int64_t slot = LoadInt(args.slot_mapping, {t});
    if (slot >= slots || (slot < -1 && !args.skip_negative_slots)) {
      Report(args.status, {EXPERTD_INDEX_SLOT_MAPPING, t, slot});
    }
    if (slot >= 0 && slot < slots) StoreKey(args, t, slot);
  }
}

}  // namespace expertd::ops
