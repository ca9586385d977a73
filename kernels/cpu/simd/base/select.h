// Exact selection, with one token in each lane.
//
// Floats are ranked as integers of the same order. Those leave room below -inf for
// NaN, and below that for marks that no float can be mistaken for.

#ifndef EXPERTD_KERNELS_CPU_SIMD_BASE_SELECT_H_
#define EXPERTD_KERNELS_CPU_SIMD_BASE_SELECT_H_

#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

inline constexpr int32_t kTakenKey = std::numeric_limits<int32_t>::min();
inline constexpr int32_t kDroppedKey = kTakenKey + 1;
inline constexpr int32_t kNanKey = kTakenKey + 2;

// Sign and magnitude become two's complement, so -0 and +0 are one key.
inline I32 ToKey(F32 value) {
  const I32 sign = I32(value) >> 31;
  return IsNan(value) ? SplatInt(kNanKey) : (I32(Abs(value)) ^ sign) - sign;
}

inline F32 FromKey(I32 key) {
  const U32 sign = U32(key >> 31);
  return F32(((U32(key) ^ sign) - sign) | sign << 31);
}

// The index of each lane's largest key, the lowest among equals, which is marked
// as taken. At least one must be left.
inline I32 TakeBest(I32* keys, int count) {
  I32 best = keys[0];
  I32 winner = {};
  I32 index = {};
#pragma GCC unroll 4
  for (int i = 1; i < count; ++i) {
    index += 1;
    winner = Max(winner, keys[i] > best ? index : I32{});  // Indices only grow.
    best = Max(best, keys[i]);
  }
  for (int lane = 0; lane < kLanes; ++lane) keys[winner[lane]][lane] = kTakenKey;
  return winner;
}

inline I32 GroupKey(const I32* keys, int count, bool top2) {
  I32 first = keys[0];
  I32 second = SplatInt(kNanKey);
  for (int i = 1; i < count; ++i) {
    second = Max(second, Min(first, keys[i]));
    first = Max(first, keys[i]);
  }
  return top2 ? ToKey(FromKey(first) + FromKey(second)) : first;
}

// Marks the experts outside the best groups. `group_keys` is room for n_group.
inline void DropGroups(const ExpertdRouteArgs& args, I32* keys, I32* group_keys) {
  const int size = args.logits.shape[1] / args.n_group;
  for (int group = 0; group < args.n_group; ++group) {
    group_keys[group] = GroupKey(keys + group * size, size, args.group_top2 != 0);
  }
  for (int i = 0; i < args.topk_group; ++i) TakeBest(group_keys, args.n_group);
  for (int group = 0; group < args.n_group; ++group) {
    const I32 kept = group_keys[group] == kTakenKey;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      keys[e] = kept ? keys[e] : SplatInt(kDroppedKey);
    }
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_BASE_SELECT_H_
