#include <algorithm>

#include "kernels/cpu/moe/sort.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

SlotSort LayOut(BumpAllocator& allocator, const ExpertdMoeAlignBlockSizeArgs& args) {
  return {allocator, args.topk_ids.shape[0] * args.topk_ids.shape[1], args.num_experts};
}

int32_t Bucket(const ExpertdMoeAlignBlockSizeArgs& args, int64_t id) {
  if (id == -1) return -1;
  if (!Present(args.expert_map)) return id;
  return MapExpert(args.expert_map, id, args.num_experts, args.status);
}

}  // namespace

uint64_t ScratchBytes(const Device&, const ExpertdMoeAlignBlockSizeArgs& args) {
  BumpAllocator allocator(nullptr);
  LayOut(allocator, args);
  return allocator.bytes();
}

void Run(Device&, const ExpertdMoeAlignBlockSizeArgs& args, void* scratch) {
  BumpAllocator allocator(scratch);
  const SlotSort sort = LayOut(allocator, args);
  int64_t slots = 0;
  for (int64_t t = 0; t < args.topk_ids.shape[0]; ++t) {
    for (int64_t k = 0; k < args.topk_ids.shape[1]; ++k) {
      sort.bucket[slots++] = Bucket(args, CheckedId(args, t, k));
    }
  }
  sort.Sort(slots, args.block_size);

  int32_t* const sorted = Data<int32_t>(args.sorted_token_ids);
  std::fill_n(sorted, args.sorted_token_ids.shape[0], slots);
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (sort.row[slot] >= 0) sorted[sort.row[slot]] = slot;
  }
  int32_t* const owners = Data<int32_t>(args.expert_ids);
  std::fill_n(owners, args.expert_ids.shape[0], -1);
  for (int64_t expert = 0; expert < args.num_experts; ++expert) {
    std::fill(owners + sort.first_row[expert] / args.block_size,
              owners + sort.first_row[expert + 1] / args.block_size, expert);
  }
  *Data<int32_t>(args.num_tokens_post_pad) = sort.first_row[args.num_experts];
}

}  // namespace expertd::cpu
