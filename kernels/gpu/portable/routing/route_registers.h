// Steps 1 and 2 of Route for the tuned kernels, in which kLanes lanes own a token and
// each holds kItems consecutive experts in registers.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_REGISTERS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_REGISTERS_H_

#include <cinttypes>
#include <cmath>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/route.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/pack.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/routing/route_steps.h"

namespace expertd::portable {

inline ExpertdCode SupportsInRegisters(const ExpertdRouteArgs& args, int max_experts,
                                       ExpertdError* reason) {
  if (args.logits.shape[1] > max_experts) {
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "logits has %" PRId64 " experts, more than %d",
                args.logits.shape[1], max_experts);
  }
  if (args.softcap != 0) return Fail(reason, EXPERTD_UNIMPLEMENTED, "softcap is set");
  if (Present(args.tid2eid)) return Fail(reason, EXPERTD_UNIMPLEMENTED, "tid2eid is given");
  return EXPERTD_OK;
}

// Elements [first, first + kItems) of a row of `size`. Past its end they repeat its last ones.
template <typename Wave, int kItems>
EXPERTD_DEVICE void LoadItems(const void* row, ExpertdDType dtype, bool packed, uint32_t first,
                              uint32_t size, float (&items)[kItems]) {
  const auto clamped = [](uint32_t i, uint32_t end) { return i < end ? i : end - 1; };
  if (packed && dtype == EXPERTD_F32) {
#pragma unroll
    for (int i = 0; i < kItems / 4; ++i) {
      const auto pack = static_cast<const Pack<float, 4>*>(row)[clamped(first / 4 + i, size / 4)];
#pragma unroll
      for (int j = 0; j < 4; ++j) items[4 * i + j] = pack.values[j];
    }
  } else if (packed) {
    uint64_t packs[kItems / 4];
#pragma unroll
    for (int i = 0; i < kItems / 4; ++i) {
      packs[i] = static_cast<const uint64_t*>(row)[clamped(first / 4 + i, size / 4)];
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) items[i] = Widen<Wave>(packs[i / 4] >> i % 4 * 16, dtype);
  } else {
    // This path is rare, so its code is kept small. Registers cannot be indexed, and are shifted
    // along instead.
#pragma unroll
    for (float& item : items) item = 0;
#pragma unroll 1
    for (int i = 0; i < kItems; ++i) {
#pragma unroll
      for (int j = 1; j < kItems; ++j) items[j - 1] = items[j];
      items[kItems - 1] = LoadFloat<Wave>(row, dtype, clamped(first + i, size));
    }
  }
}

// Combines item(kFirst) to item(kFirst + kCount - 1) in a balanced tree, whose dependent
// chain is short.
template <int kCount, int kFirst = 0, typename Item, typename Combine>
EXPERTD_DEVICE auto Fold(const Item& item, const Combine& combine) {
  if constexpr (kCount == 1) {
    return item(kFirst);
  } else {
    return combine(Fold<kCount / 2, kFirst>(item, combine),
                   Fold<kCount / 2, kFirst + kCount / 2>(item, combine));
  }
}

// Past the last expert the logits and the bias are -inf.
template <int kLanes, int kItems>
struct LaneScores {
  // `first` is the lane's first expert.
  template <typename Wave>
  EXPERTD_DEVICE LaneScores(const Wave& wave, const RouteParams& p, uint32_t token, int first) {
    if (p.bias != nullptr) {
      LoadItems<Wave>(p.bias, EXPERTD_F32, p.bias_packed, first, p.experts, bias);
    }
    LoadItems<Wave>(p.Row(token), p.dtype, p.logits_packed, first, p.experts, values);
    if (p.experts < kLanes * kItems) Truncate(p, p.experts - first);
    if (p.bias_on_logits) AddBias();

    if (p.scoring == EXPERTD_SOFTMAX) {
      Softmax(wave, p);
      propagates_nan = p.propagate_nan && __builtin_isnan(row.inverse_sum);
      return;
    }
    const float least = Fold<kItems>([&](int i) { return values[i]; },
                                     [](float a, float b) { return Wave::MinOrNan(a, b); });
    propagates_nan = p.propagate_nan && __builtin_isnan(least);
    if (!p.rank_by_logits) {
      if (p.scoring == EXPERTD_SIGMOID) {
        ScoreEach<Wave>(EXPERTD_SIGMOID);
      } else if (p.scoring == EXPERTD_SQRT_SOFTPLUS) {
        ScoreEach<Wave>(EXPERTD_SQRT_SOFTPLUS);
      } else {
        ScoreEach<Wave>(EXPERTD_PRESCORED);
      }
    }
  }

  EXPERTD_DEVICE void Truncate(const RouteParams& p, int count) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = i < count ? values[i] : -INFINITY;
    if (p.bias == nullptr) return;
#pragma unroll
    for (int i = 0; i < kItems; ++i) bias[i] = i < count ? bias[i] : -INFINITY;
  }

  EXPERTD_DEVICE void AddBias() {
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] += bias[i];
  }

  template <typename Wave>
  EXPERTD_DEVICE void ScoreEach(ExpertdScoring scoring) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = Score<Wave>(scoring, values[i], row);
  }

  template <typename Wave>
  EXPERTD_DEVICE void Softmax(const Wave& wave, const RouteParams& p) {
    row.max = MaxAcross<kLanes>(wave, Fold<kItems>([&](int i) { return values[i]; },
                                                   [](float a, float b) { return fmaxf(a, b); }));
    float powers[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) powers[i] = Exp<Wave>(values[i] - row.max);
    const float sum =
        Fold<kItems>([&](int i) { return powers[i]; }, [](float a, float b) { return a + b; });
    row.inverse_sum = Wave::Reciprocal(SumAcross<kLanes>(wave, sum));
    if (p.rank_by_logits) return;
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = Wave::Saturate(powers[i] * row.inverse_sum);
  }

  SoftmaxRow row;
  // The scores, or the logits if those are ranked. A selection bias is yet to be added.
  float values[kItems];
  float bias[kItems];   // If there is one.
  bool propagates_nan;  // Step 9 applies, because of one of this lane's scores.
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_REGISTERS_H_
