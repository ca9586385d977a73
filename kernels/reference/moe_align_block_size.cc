#include "kernels/reference/moe_align_block_size.h"

#include <vector>

#include "kernels/ops/tensor.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

void Reference(const ExpertdMoeAlignBlockSizeArgs& args) {
  const int64_t k = args.topk_ids.shape[1];
  const int64_t slots = ElementCount(args.topk_ids);
  std::vector<std::vector<int64_t>> by_expert(args.num_experts);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t id = LoadInt(args.topk_ids, {slot / k, slot % k});
    if (id < 0 || id >= args.num_experts) {
      if (id != -1 && !args.drop_invalid_ids) {
        Report(args.status, {EXPERTD_INDEX_TOPK_IDS, slot, id});
      }
      continue;
    }
    const int64_t local = Present(args.expert_map) ? LoadInt(args.expert_map, {id}) : id;
    if (local >= 0 && local < args.num_experts) {
      by_expert[local].push_back(slot);
    } else if (local != -1) {
      Report(args.status, {EXPERTD_INDEX_EXPERT_MAP, id, local});
    }
  }

  std::vector<int64_t> sorted;
  std::vector<int64_t> owners;
  for (int64_t expert = 0; expert < args.num_experts; ++expert) {
    sorted.insert(sorted.end(), by_expert[expert].begin(), by_expert[expert].end());
    sorted.resize(RoundUp(std::ssize(sorted), args.block_size), slots);
    owners.resize(sorted.size() / args.block_size, expert);
  }
  StoreInt(args.num_tokens_post_pad, {0}, std::ssize(sorted));
  sorted.resize(args.sorted_token_ids.shape[0], slots);
  owners.resize(args.expert_ids.shape[0], -1);
  for (int64_t i = 0; i < std::ssize(sorted); ++i) StoreInt(args.sorted_token_ids, {i}, sorted[i]);
  for (int64_t i = 0; i < std::ssize(owners); ++i) StoreInt(args.expert_ids, {i}, owners[i]);
}

}  // namespace expertd::ops
