#include "kernels/reference/moe_sum.h"

#include "kernels/ops/tensor.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {
namespace {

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
