#include "kernels/reference/sort.h"

#include <algorithm>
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

bool Counts(const ExpertdMoeSumArgs& args, int64_t t, int64_t k) {
  if (!Present(args.topk_ids)) return true;
  const bool mapped = Present(args.expert_map);
  const int64_t id = LoadInt(args.topk_ids, {t, k});
  if (id < -1 || (mapped && id >= args.expert_map.shape[0])) {
    Report(args.status, {EXPERTD_INDEX_TOPK_IDS, t * args.x.shape[1] + k, id});
    return false;
  }
  if (id == -1 || !mapped) return id != -1;
  const int64_t local = LoadInt(args.expert_map, {id});
  if (local < -1) Report(args.status, {EXPERTD_INDEX_EXPERT_MAP, id, local});
  return local >= 0;
}

}  // namespace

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

void Reference(const ExpertdMoeUnpermuteArgs& args) {
  const int64_t rows = args.permuted.shape[0];
  const int64_t slots = args.inv_permuted_idx.shape[1];
  const int64_t bound = std::max(rows, ElementCount(args.inv_permuted_idx));
  int64_t valid = rows;
  if (Present(args.expert_first_token_offset)) {
    const int64_t last = args.expert_first_token_offset.shape[0] - 1;
    valid = LoadInt(args.expert_first_token_offset, {last});
    if (valid < 0 || valid > rows) {
      Report(args.status, {EXPERTD_INDEX_EXPERT_FIRST_TOKEN_OFFSET, last, valid});
      valid = 0;
    }
  }
  for (int64_t t = 0; t < args.out.shape[0]; ++t) {
    Row sum(args.out.shape[1]);
    for (int64_t k = 0; k < slots; ++k) {
      const int64_t row = LoadInt(args.inv_permuted_idx, {t, k});
      if (row < 0 || row >= bound) {
        Report(args.status, {EXPERTD_INDEX_INV_PERMUTED_IDX, t * slots + k, row});
      } else if (row < valid) {
        AddRow(sum, LoadRow(Select(args.permuted, row)), LoadFloat(args.topk_weights, {t, k}));
      }
    }
    StoreRow(Select(args.out, t), sum);
  }
}

void Reference(const ExpertdMoeSumArgs& args) {
  for (int64_t t = 0; t < args.x.shape[0]; ++t) {
    Row sum(args.x.shape[2]);
    for (int64_t k = 0; k < args.x.shape[1]; ++k) {
      if (Counts(args, t, k)) AddRow(sum, LoadRow(Select(Select(args.x, t), k)), args.scale);
    }
    StoreRow(Select(args.out, t), sum);
  }
}

}  // namespace expertd::ops
