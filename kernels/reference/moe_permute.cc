#include "kernels/reference/moe_permute.h"

#include <cstring>
#include <vector>

#include "kernels/ops/tensor.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {
namespace {

// Local experts come first, then every global one, then a bucket for what is neither.
int64_t Bucket(const ExpertdMoePermuteArgs& args, int64_t local_experts, int64_t slot, int64_t id) {
  const int64_t last = local_experts + args.num_experts;
  if (id < 0 || id >= args.num_experts) {
    if (id != -1 && !args.drop_invalid_ids) Report(args.status, {EXPERTD_INDEX_TOPK_IDS, slot, id});
    return last;
  }
  const int64_t local = Present(args.expert_map) ? LoadInt(args.expert_map, {id}) : id;
  if (local == -1) return local_experts + id;
  if (local >= 0 && local < local_experts) return local;
  Report(args.status, {EXPERTD_INDEX_EXPERT_MAP, id, local});
  return last;
}

}  // namespace

void Reference(const ExpertdMoePermuteArgs& args) {
  const int64_t k = args.topk_ids.shape[1];
  const int64_t slots = ElementCount(args.topk_ids);
  const int64_t local_experts = args.expert_first_token_offset.shape[0] - 1;
  const size_t row_bytes = args.x.shape[1] * ElementBytes(args.x.dtype);
  std::vector<std::vector<int64_t>> buckets(local_experts + args.num_experts + 1);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t id = LoadInt(args.topk_ids, {slot / k, slot % k});
    buckets[Bucket(args, local_experts, slot, id)].push_back(slot);
  }

  int64_t row = 0;
  for (int64_t bucket = 0; bucket < std::ssize(buckets); ++bucket) {
    if (bucket <= local_experts) StoreInt(args.expert_first_token_offset, {bucket}, row);
    const bool local = bucket < local_experts;
    for (const int64_t slot : buckets[bucket]) {
      StoreInt(args.inv_permuted_idx, {slot / k, slot % k}, row);
      StoreInt(args.permuted_idx, {row}, local ? slot : slots);
      if (local) {
        std::memcpy(Address(args.permuted, {row}), Address(args.x, {slot / k}), row_bytes);
      } else {
        std::memset(Address(args.permuted, {row}), 0, row_bytes);
      }
      ++row;
    }
  }
}

}  // namespace expertd::ops
