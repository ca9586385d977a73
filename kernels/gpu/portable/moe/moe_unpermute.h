// MoeUnpermute, as a weighted sum of the rows that inv_permuted_idx names.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_UNPERMUTE_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_UNPERMUTE_H_

#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/sort.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/moe/slots.h"
#include "kernels/gpu/portable/moe/sum_terms.h"
#include "kernels/gpu/portable/moe/weighted_sum.h"

namespace expertd::portable {

struct MoeUnpermuteSource {
  ExpertdMoeUnpermuteArgs args;

  template <typename Wave>
  EXPERTD_DEVICE SumTerm Term(const Wave& wave, int32_t slot) const {
    const int64_t row = LoadSlotIndex(args.inv_permuted_idx, slot);
    const int64_t valid_rows = ValidRows(wave, slot);
    const float weight =
        static_cast<const float*>(args.topk_weights.data)[SlotOffset(args.topk_weights, slot)];
    if (row < 0 || (row >= args.permuted.shape[0] && row >= SlotCount(args.topk_weights))) {
      Report(wave, args.status, {EXPERTD_INDEX_INV_PERMUTED_IDX, slot, row});
    }
    return {row >= 0 && row < valid_rows ? row * args.permuted.strides[0] : kLeftOut, weight};
  }

  // Every slot checks what it read, and the first reports it.
  template <typename Wave>
  EXPERTD_DEVICE int64_t ValidRows(const Wave& wave, int32_t slot) const {
    const ExpertdTensor& offsets = args.expert_first_token_offset;
    if (!Present(offsets)) return args.permuted.shape[0];
    const int64_t last = offsets.shape[0] - 1;
    const int64_t rows = LoadIndex(offsets.data, EXPERTD_I64, last);
    if (rows >= 0 && rows <= args.permuted.shape[0]) return rows;
    if (slot == 0) Report(wave, args.status, {EXPERTD_INDEX_EXPERT_FIRST_TOKEN_OFFSET, last, rows});
    return 0;
  }
};

struct MoeUnpermuteKernel {
  using Args = ExpertdMoeUnpermuteArgs;
  static constexpr char kName[] = "portable.moe_unpermute";

  static uint64_t ScratchBytes(const Args& args) {
    return SlotCount(args.topk_weights) * sizeof(SumTerm);
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    const SumTerm* terms =
        CheckTerms(launcher, MoeUnpermuteSource{args}, SlotCount(args.topk_weights), scratch);
    WeightedSum(launcher, {.rows = args.permuted.data,
                           .dtype = args.permuted.dtype,
                           .rows_aligned = RowsAligned(args.permuted, 16),
                           .terms = terms,
                           .k = static_cast<int32_t>(args.topk_weights.shape[1]),
                           .scale = 1,
                           .out = args.out});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_UNPERMUTE_H_
