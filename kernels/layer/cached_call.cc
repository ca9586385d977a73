#include "kernels/layer/cached_call.h"

#include <algorithm>

#include "kernels/layer/module.h"
#include "kernels/ops/limits.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"

namespace expertd::layer {
namespace {

int64_t MostPicks(const CacheShape& shape) {
  return std::max(shape.tokens * shape.top_k, ops::kMaxTopK);
}

int64_t MostSlabTokens(const CacheShape& shape, const ops::FusedMoeCall& whole) {
  return std::min(shape.tokens, MostPicks(shape) / whole.segment.topk_ids.shape[1]);
}

// A round costs launches even if it is empty. But two rounds' fetches need slots at once, and
// displace other experts, so a call with many misses needs many rounds.
int32_t FetchRounds(const CacheShape& shape, int64_t picks) {
  const int64_t most_misses = std::min(picks, shape.experts);
  const int64_t wanted = CeilDiv(most_misses, std::max<int64_t>(shape.slots / 16, 1));
  if (IsBulk(picks, shape.experts)) return std::clamp<int64_t>(wanted, 2, EXPERTD_MAX_ROUNDS - 1);
  return std::min<int64_t>(wanted, 2 * picks <= shape.experts ? 1 : 2);
}

}  // namespace

int64_t LeastSlots(int64_t experts) { return 2 * CeilDiv(experts, EXPERTD_MAX_ROUNDS - 1); }

// A round takes a quarter of the slots at most, if it can, so that several calls fit at once.
int32_t FixedRounds(const CacheShape& shape) {
  return std::min<int64_t>(CeilDiv(shape.experts, std::max<int64_t>(shape.slots / 4, 1)),
                           EXPERTD_MAX_ROUNDS - 1);
}

int64_t FixedRoundExperts(const CacheShape& shape) {
  return CeilDiv(shape.experts, FixedRounds(shape));
}

ExpertdMailbox LayOutMailbox(const CacheShape& shape, BumpAllocator& memory) {
  return {.head = memory.Take<ExpertdMailboxHead>(1),
          .slots = memory.Take<int32_t>(EXPERTD_MAX_ROUNDS * shape.experts),
          .ids = memory.Take<int32_t>(MostPicks(shape)),
          .weights = memory.Take<float>(MostPicks(shape)),
          .x = memory.Take<uint16_t>(shape.tokens * shape.hidden),
          .sums = memory.Take<float>(shape.tokens * shape.hidden),
          .tokens = shape.tokens,
          .picks = MostPicks(shape)};
}

ExpertdCachedCall TakeCachedScratch(const CacheShape& shape, const ops::FusedMoeCall& whole,
                                    BumpAllocator& memory) {
  const int64_t tokens = std::min(whole.segment.x.shape[0], MostSlabTokens(shape, whole));
  return {.progress = memory.Take<ExpertdCallProgress>(1),
          .ids = memory.Take<int32_t>(tokens * whole.segment.topk_ids.shape[1]),
          .slots = memory.Take<int32_t>(shape.experts),
          .sums = memory.Take<float>(tokens * shape.hidden)};
}

// Equal slabs: a short last one would fetch all the misses for few tokens.
int64_t DescribeSlab(const CacheShape& shape, const ops::FusedMoeCall& whole, int64_t first_token,
                     ExpertdCachedCall& call) {
  const int64_t left = whole.segment.x.shape[0] - first_token;
  const int64_t tokens = CeilDiv(left, CeilDiv(left, MostSlabTokens(shape, whole)));
  ExpertdMoeSegment& segment = call.segment = whole.segment;
  for (ExpertdTensor* const rows :
       {&segment.x, &segment.topk_weights, &segment.topk_ids, &segment.addend, &segment.out}) {
    *rows = ops::Slice(*rows, first_token, tokens);
  }
  call.request.tokens = tokens;
  call.request.k = segment.topk_ids.shape[1];
  call.request.rounds =
      1 + (whole.rounding.batch_invariant ? FixedRounds(shape)
                                          : FetchRounds(shape, tokens * call.request.k));
  call.request.weight_on_input = whole.args.weight_on_input;
  call.first_token = first_token;
  call.first_expert = whole.args.first_expert;
  call.global_experts = whole.args.global_experts;
  call.experts = shape.experts;
  return first_token + tokens;
}

ops::FusedMoeCall RoundOf(const ops::FusedMoeCall& whole, const ExpertdCachedCall& slab,
                          bool first) {
  ops::FusedMoeCall round = whole;
  round.args.first_expert = 0;
  round.args.images.data = slab.slots;
  ExpertdMoeSegment& segment = round.segment = slab.segment;
  segment.topk_ids = ops::DenseView(slab.ids, EXPERTD_I32, {slab.request.tokens, slab.request.k});
  segment.expert_map = {};
  segment.out = ops::DenseView(slab.sums, EXPERTD_F32, {slab.request.tokens, whole.spec.hidden});
  if (!first) segment.addend = segment.out;
  return round;
}

void CheckPicks(const ExpertdCachedCall& slab, int32_t* ids) {
  const ExpertdMoeSegment& segment = slab.segment;
  const ExpertdTensor& map = segment.expert_map;
  const int64_t k = slab.request.k, known = Present(map) ? map.shape[0] : slab.global_experts;
  for (int64_t pick = 0; pick < slab.request.tokens * k; ++pick) {
    const int64_t id = LoadIndex(segment.topk_ids.data, segment.topk_ids.dtype,
                                 pick / k * segment.topk_ids.strides[0] + pick % k);
    ids[pick] = -1;
    if (id == -1) continue;
    if (id < 0 || id >= known) {
      ops::Report(segment.status, {EXPERTD_INDEX_TOPK_IDS, slab.first_token * k + pick, id});
      continue;
    }
    const int64_t stored =
        Present(map) ? LoadIndex(map.data, map.dtype, id) : id - slab.first_expert;
    if (stored >= 0 && stored < slab.experts) {
      ids[pick] = stored;
    } else if (Present(map) && stored != -1) {
      ops::Report(segment.status, {EXPERTD_INDEX_EXPERT_MAP, id, stored});
    }
  }
}

absl::Status ClosedMailboxError(uint64_t cause) {
  if (cause == EXPERTD_TIMED_OUT) {
    return absl::DeadlineExceededError(
        "the daemon's expert cache did not answer in time; capture any graph with this call again");
  }
  return absl::UnavailableError(
      "the daemon's expert cache has gone; capture any graph with this call again");
}

absl::Status EnqueueRounds(const ExpertdSharing& sharing, ExpertdStream* stream,
                           const ExpertdKernel& kernel, void* scratch, const CacheShape& shape,
                           const ops::FusedMoeCall& whole, ExpertdCachedCall call) {
  absl::Status status;
  for (int64_t first = 0; status.ok() && first < whole.segment.x.shape[0];) {
    first = DescribeSlab(shape, whole, first, call);
    if (status = CallModule(sharing.begin_round, stream, &call, 0); !status.ok()) break;
    // Even after a failure the call must end, or it would keep its turn at the mailbox.
    for (int32_t round = 0; round < call.request.rounds; ++round) {
      if (round > 0) status.Update(CallModule(sharing.begin_round, stream, &call, round));
      const ops::FusedMoeCall experts = RoundOf(whole, call, round == 0);
      status.Update(CallModule(kernel.launch, stream, &experts.args, scratch));
    }
    status.Update(CallModule(sharing.end_rounds, stream, &call));
  }
  return status;
}

}  // namespace expertd::layer
