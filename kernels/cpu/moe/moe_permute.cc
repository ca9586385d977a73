#include <algorithm>
#include <cstring>

#include "kernels/cpu/moe/sort.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

int64_t LocalExperts(const ExpertdMoePermuteArgs& args) {
  return args.expert_first_token_offset.shape[0] - 1;
}

// The buckets are the local experts, then the others by global id, then one for
// the ids that name no expert.
SlotSort LayOut(BumpAllocator& allocator, const ExpertdMoePermuteArgs& args) {
  return {allocator, args.topk_ids.shape[0] * args.topk_ids.shape[1],
          LocalExperts(args) + args.num_experts + 1};
}

int32_t Bucket(const ExpertdMoePermuteArgs& args, int64_t id) {
  const int64_t locals = LocalExperts(args);
  if (id == -1) return locals + args.num_experts;
  if (!Present(args.expert_map)) return id;
  const int32_t local = MapExpert(args.expert_map, id, locals, args.status);
  return local >= 0 ? local : locals + id;
}

}  // namespace

uint64_t ScratchBytes(const Device&, const ExpertdMoePermuteArgs& args) {
  BumpAllocator allocator(nullptr);
  LayOut(allocator, args);
  return allocator.bytes();
}

void Run(Device& device, const ExpertdMoePermuteArgs& args, void* scratch) {
  BumpAllocator allocator(scratch);
  const SlotSort sort = LayOut(allocator, args);
  const int64_t tokens = args.topk_ids.shape[0];
  const int64_t top_k = args.topk_ids.shape[1];
  const int64_t slots = tokens * top_k;
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t k = 0; k < top_k; ++k) {
      sort.bucket[t * top_k + k] = Bucket(args, CheckedId(args, t, k));
    }
  }
  sort.Sort(slots);
  const int64_t locals = LocalExperts(args);
  std::copy_n(sort.first_row, locals + 1, Data<int64_t>(args.expert_first_token_offset));

  const int64_t valid_rows = sort.first_row[locals];
  const int64_t row_bytes = args.x.shape[1] * ElementBytes(args.x.dtype);
  device.pool.ForEachRow(tokens, top_k * row_bytes, [&](int64_t t) {
    for (int64_t k = 0; k < top_k; ++k) {
      const int32_t row = sort.row[t * top_k + k];
      Row<int32_t>(args.inv_permuted_idx, t)[k] = row;
      Data<int32_t>(args.permuted_idx)[row] = row < valid_rows ? t * top_k + k : slots;
      if (row < valid_rows) {
        std::memcpy(Row(args.permuted, row), Row(args.x, t), row_bytes);
      } else {
        std::memset(Row(args.permuted, row), 0, row_bytes);
      }
    }
  });
}

}  // namespace expertd::cpu
