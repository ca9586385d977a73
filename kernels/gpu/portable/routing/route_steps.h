// The steps of kernels/abi/ops/route.h that every Route kernel shares.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_STEPS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_STEPS_H_

#include <cmath>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/route.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

// The arguments in a fifth of the space: a short kernel waits for each cache line
// of parameters that it touches. An optional tensor that is absent is null.
struct RouteParams {
  explicit RouteParams(const ExpertdRouteArgs& args)
      : logits(static_cast<const char*>(args.logits.data)),
        logits_pitch(args.logits.strides[0] * ElementBytes(args.logits.dtype)),
        bias(DataOrNull<const float>(args.bias)),
        is_padding(DataOrNull<const uint8_t>(args.is_padding)),
        tokens(args.logits.shape[0]),
        experts(args.logits.shape[1]),
        slots(args.topk_ids.shape[1]),
        picks(slots - args.shared_slots),
        dtype(args.logits.dtype),
        scoring(args.scoring),
        n_group(args.n_group),
        topk_group(args.topk_group),
        weights(static_cast<float*>(args.topk_weights.data)),
        weights_stride(args.topk_weights.strides[0]),
        ids(args.topk_ids.data),
        ids_stride(args.topk_ids.strides[0]),
        indices(DataOrNull<int32_t>(args.token_expert_indices)),
        indices_stride(args.token_expert_indices.strides[0]),
        expert_scale(DataOrNull<const float>(args.expert_scale)),
        scale(args.scale),
        output_scale(args.defer_scale ? 1.0f : args.scale),
        epsilon(args.epsilon == 0 && args.n_group > 1 ? 1e-20f : args.epsilon),
        logits_packed(experts % 4 == 0 && RowsAligned(args.logits, 4 * ElementBytes(dtype))),
        bias_packed(experts % 4 == 0 && reinterpret_cast<uintptr_t>(bias) % 16 == 0),
        bias_on_logits(bias != nullptr && args.bias_on_logits),
        bias_on_keys(bias != nullptr && !args.bias_on_logits),
        rank_by_logits(args.rank_by_logits),
        group_top2(args.group_top2),
        renormalize(args.renormalize),
        propagate_nan(args.propagate_nan),
        wide_ids(args.topk_ids.dtype == EXPERTD_I64) {}

  template <typename T>
  static T* DataOrNull(const ExpertdTensor& tensor) {
    return Present(tensor) ? static_cast<T*>(tensor.data) : nullptr;
  }

  EXPERTD_DEVICE const void* Row(uint32_t token) const { return logits + token * logits_pitch; }

  EXPERTD_DEVICE bool IsPadding(uint32_t token) const {
    return is_padding != nullptr && is_padding[token] != 0;
  }

  const char* logits;
  int64_t logits_pitch;  // In bytes.
  const float* bias;
  const uint8_t* is_padding;
  uint32_t tokens;
  int32_t experts;
  int32_t slots;
  int32_t picks;  // The slots that are not shared.
  ExpertdDType dtype;
  ExpertdScoring scoring;
  int32_t n_group;
  int32_t topk_group;
  float* weights;
  int64_t weights_stride;
  void* ids;
  int64_t ids_stride;
  int32_t* indices;
  int64_t indices_stride;
  const float* expert_scale;
  float scale;
  float output_scale;
  float epsilon;
  bool logits_packed;  // Can be read four elements at a time.
  bool bias_packed;
  bool bias_on_logits;
  bool bias_on_keys;
  bool rank_by_logits;
  bool group_top2;
  bool renormalize;
  bool propagate_nan;
  bool wide_ids;
};

// What a softmax needs to know of its row.
struct SoftmaxRow {
  float max = 0;
  float inverse_sum = 0;  // NaN if the row holds a NaN or +inf, or only -inf.
};

template <typename Wave>
EXPERTD_DEVICE float Exp(float x) {
  return Wave::Exp2(x * 1.4426950408889634f);
}

EXPERTD_DEVICE float FiniteOrZero(float p) { return fabsf(p) < INFINITY ? p : 0.0f; }

template <typename Wave>
EXPERTD_DEVICE float SigmoidScore(float z) {
  return Wave::Saturate(Wave::Reciprocal(1.0f + Exp<Wave>(-z)));
}

// softplus(z) = max(z, 0) + 2 atanh(s), with s = u / (2 + u) and u = exp(-|z|). As s is
// at most 1/3, seven terms of atanh's series are exact to f32.
template <typename Wave>
EXPERTD_DEVICE float SqrtSoftplusScore(float z) {
  const float u = Exp<Wave>(-fabsf(z));
  const float s = u * Wave::Reciprocal(2.0f + u);
  float series = 2.0f / 13;
#pragma unroll
  for (int n = 11; n > 0; n -= 2) series = fmaf(series, s * s, 2.0f / n);
  return FiniteOrZero(Wave::Sqrt(fmaf(series, s, fmaxf(z, 0.0f))));
}

// Step 2, for one logit.
template <typename Wave>
EXPERTD_DEVICE float Score(ExpertdScoring scoring, float z, const SoftmaxRow& row) {
  if (scoring == EXPERTD_SOFTMAX) return Wave::Saturate(Exp<Wave>(z - row.max) * row.inverse_sum);
  if (scoring == EXPERTD_SIGMOID) return SigmoidScore<Wave>(z);
  return scoring == EXPERTD_SQRT_SOFTPLUS ? SqrtSoftplusScore<Wave>(z) : FiniteOrZero(z);
}

// Below every Ordered key: an expert that is picked already, or is no candidate.
inline constexpr uint32_t kIneligible = 0;

// An integer that ranks as the key does: -0 with +0, and a NaN below -inf.
EXPERTD_DEVICE uint32_t Ordered(float key) {
  const auto bits = BitCast<uint32_t>(key + 0.0f);
  const uint32_t flip = static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000u;
  return key >= -INFINITY ? bits ^ flip : kIneligible + 1;
}

// The two largest of some keys, a NaN being the smallest.
struct TopTwo {
  template <typename Wave>
  EXPERTD_DEVICE static TopTwo Of(float a, float b) {
    return {fmaxf(a, b), Wave::MinOrNan(a, b)};
  }

  template <typename Wave>
  EXPERTD_DEVICE TopTwo With(const TopTwo& other) const {
    const TopTwo firsts = Of<Wave>(first, other.first);
    return {firsts.first, fmaxf(firsts.second, fmaxf(second, other.second))};
  }

  EXPERTD_DEVICE uint32_t GroupKey(const RouteParams& p) const {
    return Ordered(p.group_top2 ? first + second : first);
  }

  float first = NAN;
  float second = NAN;
};

// The largest over each aligned run of kLanes lanes; a NaN is ignored.
template <int kLanes, typename Wave>
EXPERTD_DEVICE float MaxAcross(const Wave& wave, float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    value = fmaxf(value, wave.ShuffleXor(value, mask));
  }
  return value;
}

// The best expert so far of those met in ascending order, and its Ordered key.
struct Contender {
  EXPERTD_DEVICE void Admit(uint32_t later_key, int32_t later_id) {
    if (later_key > key) key = later_key, id = later_id;
  }

  uint32_t key = kIneligible;
  int32_t id = 0;
};

// The id that wins in each aligned run of kLanes lanes.
template <int kLanes, typename Wave>
EXPERTD_DEVICE int32_t WinnerAcross(const Wave& wave, Contender best) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    const Contender other = {wave.ShuffleXor(best.key, mask), wave.ShuffleXor(best.id, mask)};
    if (other.key > best.key || (other.key == best.key && other.id < best.id)) best = other;
  }
  return best.id;
}

struct alignas(8) Pick {
  int32_t id;
  float score;
};

// Steps 6 to 9 for one slot; a shared slot ignores `pick`. `sum` is the sum of the picks' scores.
// For step 9, a lane that has met a NaN score adds NaN to it, which saves a vote among the lanes.
EXPERTD_DEVICE void StoreSlot(const RouteParams& p, uint32_t token, int k, Pick pick, float sum,
                              bool padding) {
  if (k >= p.picks) pick = {p.experts + k - p.picks, sum / p.scale};
  sum += p.epsilon;
  if (p.renormalize && (p.epsilon > 0 || sum > 0)) pick.score /= sum;
  pick.score *= p.output_scale;
  if (p.expert_scale != nullptr && k < p.picks) pick.score *= p.expert_scale[pick.id];
  if (p.propagate_nan && __builtin_isnan(sum)) pick.score = NAN;
  if (padding) pick = {-1, 0.0f};

  p.weights[token * p.weights_stride + k] = pick.score;
  const int64_t at = token * p.ids_stride + k;
  if (p.wide_ids) {
    static_cast<int64_t*>(p.ids)[at] = pick.id;
  } else {
    static_cast<int32_t*>(p.ids)[at] = pick.id;
  }
  if (p.indices != nullptr) p.indices[token * p.indices_stride + k] = k * p.tokens + token;
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_STEPS_H_
