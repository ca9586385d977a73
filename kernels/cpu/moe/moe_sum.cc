#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

bool IsSummed(const ExpertdMoeSumArgs& args, int64_t t, int64_t k) {
  if (!Present(args.topk_ids)) return true;
  const int64_t id = IndexAt(args.topk_ids, t, k);
  const bool mapped = Present(args.expert_map);
  if (id < -1 || (mapped && id >= args.expert_map.shape[0])) {
    Report(args.status, {EXPERTD_INDEX_TOPK_IDS, t * args.x.shape[1] + k, id});
    return false;
  }
  // The number of local experts is not known here.
  return id >= 0 && (!mapped || MapExpert(args.expert_map, id, INT64_MAX, args.status) >= 0);
}

}  // namespace

uint64_t ScratchBytes(const Device&, const ExpertdMoeSumArgs&) { return 0; }

void Run(Device& device, const ExpertdMoeSumArgs& args, void* /*scratch*/) {
  const int64_t top_k = args.x.shape[1];
  const int64_t hidden = args.x.shape[2];
  const int element_bytes = ElementBytes(args.x.dtype);
  device.pool.ForEachRow(args.x.shape[0], top_k * hidden * element_bytes, [&](int64_t t) {
    RowSum sum;
    for (int64_t k = 0; k < top_k; ++k) {
      if (IsSummed(args, t, k)) sum.Add(Row(args.x, t) + k * args.x.strides[1] * element_bytes, 1);
    }
    device.isa.sum_rows(sum, args.x.dtype, {Row(args.out, t), args.out.dtype, hidden, args.scale});
  });
}

}  // namespace expertd::cpu
