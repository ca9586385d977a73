// Route with every option and size. A wave owns a token, keeps its keys in local
// memory and picks one expert a round.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_GENERAL_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_GENERAL_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/route.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/routing/route_steps.h"

namespace expertd::portable {

struct RouteGeneralBody {
  static constexpr int kThreads = 256;
  static constexpr int kMaxPicks = 64;
  // A key for each expert and each group of the widest row. Narrower rows share it.
  static constexpr int kPoolKeys = 2 * 4096;
  struct Local {
    uint32_t pool[kPoolKeys];
    int32_t ids[kThreads / 16][kMaxPicks];
  };

  RouteParams p;
  float softcap;
  int32_t tokens_per_block;
  ExpertdTensor input_ids;
  ExpertdTensor tid2eid;
  ExpertdStatusRecord* status;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const uint32_t token = wave.block() * tokens_per_block + WaveInBlock(wave);
    if (WaveInBlock(wave) >= tokens_per_block || token >= p.tokens) return;
    // The client may be rewriting the flag, and the lanes must agree on it.
    if (wave.Ballot(p.IsPadding(token)) != 0) {
      for (int k = wave.lane(); k < p.slots; k += Wave::kWidth) {
        StoreSlot(p, token, k, {}, 0, /*padding=*/true);
      }
      return;
    }

    uint32_t* const keys = local.pool + WaveInBlock(wave) * (p.experts + p.n_group);
    int32_t* const ids = local.ids[WaveInBlock(wave)];
    const SoftmaxRow row = p.scoring == EXPERTD_SOFTMAX ? ReduceRow(wave, token) : SoftmaxRow{};
    if (Present(tid2eid)) {
      LookUp(wave, token, ids);
    } else {
      ComputeKeys(wave, token, row, keys);
      PickInRounds(wave, keys, ids);
    }
    Weigh(wave, token, row, ids);
  }

  // Step 1 of kernels/abi/ops/route.h.
  template <typename Wave>
  EXPERTD_DEVICE float Logit(uint32_t token, int expert) const {
    float z = LoadFloat<Wave>(p.Row(token), p.dtype, expert);
    if (softcap != 0) z = softcap * tanhf(z / softcap);
    return p.bias_on_logits ? z + p.bias[expert] : z;
  }

  template <typename Wave>
  EXPERTD_DEVICE SoftmaxRow ReduceRow(const Wave& wave, uint32_t token) const {
    float max = -INFINITY, sum = 0;
#pragma unroll 1
    for (int e = wave.lane(); e < p.experts; e += Wave::kWidth) {
      max = fmaxf(max, Logit<Wave>(token, e));
    }
    max = MaxAcross<Wave::kWidth>(wave, max);
#pragma unroll 1
    for (int e = wave.lane(); e < p.experts; e += Wave::kWidth) {
      sum += Exp<Wave>(Logit<Wave>(token, e) - max);
    }
    return {max, Wave::Reciprocal(SumAcross<Wave::kWidth>(wave, sum))};
  }

  // Steps 3 and 4. The keys are floats until the groups have been scored.
  template <typename Wave>
  EXPERTD_DEVICE void ComputeKeys(const Wave& wave, uint32_t token, const SoftmaxRow& row,
                                  uint32_t* keys) const {
#pragma unroll 1
    for (int e = wave.lane(); e < p.experts; e += Wave::kWidth) {
      const float z = Logit<Wave>(token, e);
      const float key = p.rank_by_logits ? z : Score<Wave>(p.scoring, z, row);
      keys[e] = BitCast<uint32_t>(p.bias_on_keys ? key + p.bias[e] : key);
    }
    wave.SyncWave();
    if (p.n_group > 1) ScoreGroups(wave, keys);
    for (int e = wave.lane(); e < p.experts; e += Wave::kWidth) {
      keys[e] = Ordered(BitCast<float>(keys[e]));
    }
    wave.SyncWave();
    if (p.n_group > 1) DropGroups(wave, keys);
  }

  // The groups' keys follow the experts'.
  template <typename Wave>
  EXPERTD_DEVICE void ScoreGroups(const Wave& wave, uint32_t* keys) const {
    const int size = p.experts / p.n_group;
    for (int group = wave.lane(); group < p.n_group; group += Wave::kWidth) {
      TopTwo top;
      for (int i = 0; i < size; ++i) top = top.With<Wave>({BitCast<float>(keys[group * size + i])});
      keys[p.experts + group] = top.GroupKey(p);
    }
    wave.SyncWave();
  }

  template <typename Wave>
  EXPERTD_DEVICE void DropGroups(const Wave& wave, uint32_t* keys) const {
    const int size = p.experts / p.n_group;
    const uint32_t* const group_keys = keys + p.experts;
    for (int group = wave.lane(); group < p.n_group; group += Wave::kWidth) {
      int better = 0;
      for (int other = 0; other < p.n_group; ++other) {
        better += group_keys[other] + (other < group) > group_keys[group];
      }
      if (better < p.topk_group) continue;
      for (int i = 0; i < size; ++i) keys[group * size + i] = kIneligible;
    }
    wave.SyncWave();
  }

  // Step 5. A key is only ever read by the lane that clears it.
  template <typename Wave>
  EXPERTD_DEVICE void PickInRounds(const Wave& wave, uint32_t* keys, int32_t* ids) const {
    for (int k = 0; k < p.picks; ++k) {
      Contender best;
#pragma unroll 4
      for (int e = wave.lane(); e < p.experts; e += Wave::kWidth) best.Admit(keys[e], e);
      const int32_t id = WinnerAcross<Wave::kWidth>(wave, best);
      if (id % Wave::kWidth == wave.lane()) keys[id] = kIneligible, ids[k] = id;
    }
    wave.SyncWave();
  }

  // A bad index is reported, and stands for expert 0.
  template <typename Wave>
  EXPERTD_DEVICE void LookUp(const Wave& wave, uint32_t token, int32_t* ids) const {
    const int64_t entry = LoadIndex(input_ids.data, input_ids.dtype, token);
    const bool known = entry >= 0 && entry < tid2eid.shape[0];
    if (!known && wave.lane() == 0) Report(wave, status, {EXPERTD_INDEX_INPUT_IDS, token, entry});
    for (int k = wave.lane(); k < p.picks; k += Wave::kWidth) {
      const int64_t id =
          known ? LoadIndex(tid2eid.data, tid2eid.dtype, entry * tid2eid.strides[0] + k) : 0;
      const bool valid = id >= 0 && id < p.experts;
      if (!valid) Report(wave, status, {EXPERTD_INDEX_TID2EID, entry * p.picks + k, id});
      ids[k] = valid ? id : 0;
    }
  }

  // Whether any of this lane's experts scores NaN.
  template <typename Wave>
  EXPERTD_DEVICE bool HasNanScore(const Wave& wave, uint32_t token, const SoftmaxRow& row) const {
    if (p.scoring == EXPERTD_SOFTMAX) return __builtin_isnan(row.inverse_sum);
    bool found = false;
#pragma unroll 1
    for (int e = wave.lane(); e < p.experts; e += Wave::kWidth) {
      found |= __builtin_isnan(Logit<Wave>(token, e));
    }
    return found;
  }

  template <typename Wave>
  EXPERTD_DEVICE void Weigh(const Wave& wave, uint32_t token, const SoftmaxRow& row,
                            const int32_t* ids) const {
    constexpr int kPerLane = kMaxPicks / Wave::kWidth;
    Pick picks[kPerLane] = {};
    float sum = p.propagate_nan && HasNanScore(wave, token, row) ? NAN : 0.0f;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int k = i * Wave::kWidth + wave.lane();
      if (k < p.picks) picks[i] = {ids[k], Score<Wave>(p.scoring, Logit<Wave>(token, ids[k]), row)};
      sum += picks[i].score;
    }
    sum = SumAcross<Wave::kWidth>(wave, sum);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int k = i * Wave::kWidth + wave.lane();
      if (k < p.slots) StoreSlot(p, token, k, picks[i], sum, /*padding=*/false);
    }
  }
};

struct RouteGeneralKernel {
  using Args = ExpertdRouteArgs;
  static constexpr char kName[] = "portable.route_general";

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* /*scratch*/) {
    using Body = RouteGeneralBody;
    const RouteParams p(args);
    const int32_t tokens_per_block =
        std::min(Body::kThreads / Launcher::kWidth, Body::kPoolKeys / (p.experts + p.n_group));
    launcher.Run(
        CeilDiv(p.tokens, tokens_per_block),
        Body{p, args.softcap, tokens_per_block, args.input_ids, args.tid2eid, args.status});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_GENERAL_H_
