// Route at a cost that does not grow with K. 16 or 32 lanes own a token.
//
//  1. Each lane offers its two largest keys, and the lanes sort those. The K-th is a
//     threshold that at least K keys reach, and seldom more than K + 2.
//  2. The keys that reach it are gathered in local memory, one for each lane.
//  3. Each lane counts the candidates that beat its own, which gives its slot.
//
// The threshold only decides the speed: any K or more keys that reach one include the K
// best. A wave with too many candidates (ties) or too few (NaNs) picks in rounds instead.
// The shape of the work depends on E alone, so a token's bits do not depend on the batch.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_THRESHOLD_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_THRESHOLD_H_

#include <algorithm>
#include <bit>
#include <cinttypes>
#include <cmath>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/route.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/pack.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/routing/route_registers.h"
#include "kernels/gpu/portable/routing/route_steps.h"

namespace expertd::portable {

// The k-th largest, from 1, of the keys that each aligned run of kLanes lanes offers: a
// bitonic sort, after which lane i holds places 2i and 2i + 1. NaNs may upset the order.
template <int kLanes, typename Wave>
EXPERTD_DEVICE float KthAcross(const Wave& wave, TopTwo top, int k) {
  const auto exchange = [&](int bit, float a, float b) {
    const bool later = (wave.lane() & bit) != 0;
    top.first = (a > top.first) != later ? a : top.first;
    top.second = (b > top.second) != later ? b : top.second;
  };
#pragma unroll
  for (int half = 1; half < kLanes; half *= 2) {
    const int mirror = 2 * half - 1;
    exchange(half, wave.ShuffleXor(top.second, mirror), wave.ShuffleXor(top.first, mirror));
#pragma unroll
    for (int bit = kLanes / 4; bit > 0; bit /= 2) {
      if (bit >= half) continue;
      exchange(bit, wave.ShuffleXor(top.first, bit), wave.ShuffleXor(top.second, bit));
    }
    top = TopTwo::Of<Wave>(top.first, top.second);
  }
  return wave.Shuffle(k % 2 != 0 ? top.first : top.second, (wave.lane() & -kLanes) + (k - 1) / 2);
}

// An integer that ranks by key descending, then by id ascending. It is above 0 and below 2^63.
EXPERTD_DEVICE uint64_t Standing(uint32_t ordered_key, uint32_t id) {
  return uint64_t{ordered_key} << 16 | (id ^ 0xffff);
}

// How many of `count` standings, padded with zeros to whole packs, are above `own`.
EXPERTD_DEVICE int CountAbove(const Pack<uint64_t, 4>* standings, int count, uint64_t own) {
  uint32_t above = 0;
#pragma unroll 1
  for (; count > 0; count -= 4) {
    const Pack<uint64_t, 4> pack = *standings++;
#pragma unroll
    for (const uint64_t other : pack.values) above += static_cast<uint32_t>((own - other) >> 63);
  }
  return above;
}

template <int kLanes, int kItems>
struct RouteThresholdBody {
  static constexpr int kThreads = 128;
  static constexpr int kTokens = kThreads / kLanes;

  struct Token {
    EXPERTD_DEVICE float Value(uint32_t id) const {
      return values[id % kItems / 4][id / kItems].values[id % 4];
    }

    Pack<float, 4> values[kItems / 4]
                         [kLanes];  // LaneScores' values, laid out to avoid bank conflicts.
    Pack<uint64_t, 4> standings[kLanes / 4];  // Of the groups, and then of the candidates.
    Pick picks[kLanes];
    uint32_t candidates[kLanes];
    int32_t count;  // How many candidates there are, which may be more than fit.
  };
  struct Local {
    Token tokens[kTokens];
  };

  RouteParams p;
  int32_t group_shift;  // A group has 2^group_shift lanes.

  template <typename Wave>
  EXPERTD_DEVICE static uint32_t Lane(const Wave& wave) {
    return static_cast<uint32_t>(wave.thread()) % kLanes;
  }

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int lane = Lane(wave);
    const uint32_t place = static_cast<uint32_t>(wave.thread()) / kLanes;
    const uint32_t own_token = wave.block() * kTokens + place;
    // Lanes past the batch repeat its last token, and store nothing.
    const uint32_t token = own_token < p.tokens ? own_token : p.tokens - 1;
    Token& shared = local.tokens[place];
    shared.count = 0;
    wave.SyncWave();

    LaneScores<kLanes, kItems> scores(wave, p, token, lane * kItems);
    const bool padding = p.IsPadding(token);
    const float(&v)[kItems] = scores.values;
#pragma unroll
    for (int i = 0; i < kItems; i += 4) {
      shared.values[i / 4][lane] = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    }
    if (p.bias_on_keys) scores.AddBias();
    Select(wave, scores.values, shared);

    Pick pick = {};
    if (lane < p.picks) {
      pick = shared.picks[lane];
      if (p.rank_by_logits) pick.score = Score<Wave>(p.scoring, pick.score, scores.row);
    }
    const float sum = SumAcross<kLanes>(wave, scores.propagates_nan ? NAN : pick.score);
    if (lane < p.slots && own_token == token) StoreSlot(p, token, lane, pick, sum, padding);
  }

  // Steps 4 and 5, which leave the picks.
  template <typename Wave>
  EXPERTD_DEVICE void Select(const Wave& wave, const float (&keys)[kItems], Token& shared) const {
    TopTwo top =
        Fold<kItems / 2>([&](int i) { return TopTwo::Of<Wave>(keys[2 * i], keys[2 * i + 1]); },
                         [](const TopTwo& a, const TopTwo& b) { return a.With<Wave>(b); });
    int eligible =
        p.experts - Lane(wave) * kItems;  // How many of the lane's keys are real experts'.
    if (p.n_group > 1 && !InKeptGroup(wave, top, shared)) eligible = 0;
    if (eligible <= 0) top = {-INFINITY, -INFINITY};

    Gather(wave, keys, eligible, KthAcross<kLanes>(wave, top, p.picks), shared);
    const int count = shared.count;
    if (wave.Ballot(count < p.picks || count > kLanes) == 0) {
      RankCandidates(wave, count, shared);
    } else {
      PickInRounds(wave, keys, eligible, shared);
    }
    wave.SyncWave();
  }

  template <typename Wave>
  EXPERTD_DEVICE bool InKeptGroup(const Wave& wave, TopTwo top, Token& shared) const {
#pragma unroll 1
    for (int mask = 1; mask >> group_shift == 0; mask *= 2) {
      top = top.With<Wave>({wave.ShuffleXor(top.first, mask), wave.ShuffleXor(top.second, mask)});
    }
    const int lane = Lane(wave), group = lane >> group_shift;
    const uint64_t own = Standing(top.GroupKey(p), group);
    // Each group's lanes write the same standing.
    if (group < p.n_group) shared.standings[group >> 2].values[group & 3] = own;
    if (lane >= p.n_group) shared.standings[lane >> 2].values[lane & 3] = 0;
    wave.SyncWave();
    return CountAbove(shared.standings, p.n_group, own) < p.topk_group;
  }

  // The candidates' order is arbitrary, and their ranks do not depend on it.
  template <typename Wave>
  EXPERTD_DEVICE static void Gather(const Wave& wave, const float (&keys)[kItems], int eligible,
                                    float threshold, Token& shared) {
    uint32_t reached = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) reached |= keys[i] >= threshold ? 1u << i : 0;
    if (eligible < kItems) reached &= eligible > 0 ? (1u << eligible) - 1 : 0;
    if (reached != 0) {
      int at = wave.AtomicAdd(&shared.count, Wave::PopCount(reached));
#pragma unroll 1
      for (; reached != 0 && at < kLanes; ++at) {
        const int i = Wave::HighestBit(reached);
        reached ^= 1u << i;
        shared.candidates[at] = Lane(wave) * kItems + i;
      }
    }
    wave.SyncWave();
  }

  template <typename Wave>
  EXPERTD_DEVICE void RankCandidates(const Wave& wave, int count, Token& shared) const {
    const int lane = Lane(wave);
    const int32_t id = lane < count ? shared.candidates[lane] : 0;
    const float value = shared.Value(id);
    const uint64_t own = Standing(Ordered(p.bias_on_keys ? value + p.bias[id] : value), id);
    shared.standings[lane >> 2].values[lane & 3] = lane < count ? own : 0;
    wave.SyncWave();
    const int rank = CountAbove(shared.standings, count, own);
    if (lane < count) shared.picks[rank] = {id, value};
  }

  template <typename Wave>
  EXPERTD_DEVICE void PickInRounds(const Wave& wave, const float (&keys)[kItems], int eligible,
                                   Token& shared) const {
    const int lane = Lane(wave), first = lane * kItems;
    uint32_t left[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) left[i] = i < eligible ? Ordered(keys[i]) : kIneligible;
#pragma unroll 1
    for (int k = 0; k < p.picks; ++k) {
      Contender best;
#pragma unroll
      for (int i = 0; i < kItems; ++i) best.Admit(left[i], i);
      const int32_t id = WinnerAcross<kLanes>(wave, {best.key, first + best.id});
#pragma unroll
      for (int i = 0; i < kItems; ++i) left[i] = id - first == i ? kIneligible : left[i];
      if (lane == 0) shared.picks[k] = {id, shared.Value(id)};
    }
  }
};

// Takes up to kLanes * kMaxItems experts, with the fewest items a lane that hold them.
template <int kLanes, int kMinItems, int kMaxItems>
struct RouteThresholdKernel {
  using Args = ExpertdRouteArgs;
  static constexpr int kMinWidth = kLanes;
  // Past this, the candidates would often outnumber the lanes.
  static constexpr int kMaxSlots = kLanes * 3 / 4;

  static int Items(const Args& args) {
    return std::max<int>(kMinItems, std::bit_ceil<uint32_t>(CeilDiv(args.logits.shape[1], kLanes)));
  }

  static int GroupSize(const Args& args) {
    return args.logits.shape[1] / std::max(args.n_group, 1);
  }

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    if (args.topk_ids.shape[1] > kMaxSlots) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "k is %" PRId64 ", more than %d",
                  args.topk_ids.shape[1], kMaxSlots);
    }
    const int size = GroupSize(args);
    if (args.n_group > 1 && (size < Items(args) || !std::has_single_bit<uint32_t>(size))) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED,
                  "a group has %d experts, not a power of two from %d up", size, Items(args));
    }
    return SupportsInRegisters(args, kLanes * kMaxItems, reason);
  }

  template <typename Launcher, int kItems = kMinItems>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    if constexpr (kItems < kMaxItems) {
      if (kItems < Items(args)) return Launch<Launcher, 2 * kItems>(launcher, args, scratch);
    }
    using Body = RouteThresholdBody<kLanes, kItems>;
    const RouteParams p(args);
    launcher.Run(CeilDiv(p.tokens, Body::kTokens),
                 Body{p, std::countr_zero<uint32_t>(GroupSize(args) / kItems)});
  }
};

struct RouteThreshold16Kernel : RouteThresholdKernel<16, 4, 16> {
  static constexpr char kName[] = "portable.route_threshold16";
};

struct RouteThreshold32Kernel : RouteThresholdKernel<32, 16, 32> {
  static constexpr char kName[] = "portable.route_threshold32";
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_THRESHOLD_H_
