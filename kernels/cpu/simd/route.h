// Route, with one token in each lane.
//
// Logits are transposed as they are loaded, so a vector holds one expert of several
// tokens. No step then reduces across lanes or branches on data, the lanes are full
// at any E, and all of a token's experts go through the very same instructions. The
// steps are numbered as in kernels/abi/ops/route.h.

#ifndef EXPERTD_KERNELS_CPU_SIMD_ROUTE_H_
#define EXPERTD_KERNELS_CPU_SIMD_ROUTE_H_

#include "kernels/cpu/simd/base/math.h"
#include "kernels/cpu/simd/base/select.h"
#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Up to kLanes tokens. Spare lanes repeat the last.
struct RouteTile {
  Range tokens;
  int experts;
  int routed;   // Slots, without the shared ones.
  F32* scores;  // [E, up to a whole vector] logits, then scores
  I32* keys;    // [E]
  I32* group_keys;
  I32* ids;      // [K]
  F32* weights;  // [K]
};

template <ExpertdDType kDType>
void LoadLogits(const ExpertdTensor& logits, const RouteTile& tile) {
  const char* rows[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    rows[lane] = Row(logits, std::min(tile.tokens.begin + lane, tile.tokens.end - 1));
  }
  const int experts = tile.experts;
  for (int next = 0; next < experts; next += kLanes) {
    // The last square overlaps the one before, rather than being cut short.
    const int first = std::max(0, std::min(next, experts - kLanes));
    F32 square[kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      square[lane] = LoadUpTo(experts, rows[lane], kDType, first);
    }
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) tile.scores[first + i] = square[i];
  }
}

// Step 1.
inline void PrepareLogits(const ExpertdRouteArgs& args, const RouteTile& tile) {
  if (args.logits.dtype == EXPERTD_F32) {
    LoadLogits<EXPERTD_F32>(args.logits, tile);
  } else if (args.logits.dtype == EXPERTD_BF16) {
    LoadLogits<EXPERTD_BF16>(args.logits, tile);
  } else {
    LoadLogits<EXPERTD_F16>(args.logits, tile);
  }
  F32* const z = tile.scores;
  if (args.softcap != 0) {
    for (int e = 0; e < tile.experts; ++e) z[e] = args.softcap * Tanh(z[e] / args.softcap);
  }
  if (args.bias_on_logits && Present(args.bias)) {
    for (int e = 0; e < tile.experts; ++e) z[e] += Data<float>(args.bias)[e];
  }
}

// Leaves the exponentials in `z`, and returns the reciprocal of their sum.
inline F32 Exponentiate(F32* z, int experts) {
  constexpr int kRun = 32;  // Summing in two levels bounds the error at large E.
  F32 largest = Splat(-kInfinity);
  for (int e = 0; e < experts; ++e) largest = Max(z[e], largest);
  F32 total = {};
  for (int first = 0; first < experts; first += kRun) {
    F32 sum = {};
    for (int e = first; e < std::min(experts, first + kRun); ++e) {
      z[e] = Exp(z[e] - largest);
      sum += z[e];
    }
    total += sum;
  }
  return 1 / total;
}

// Steps 2 and 3. Returns a mask of the tokens that had a NaN score.
inline I32 Score(const ExpertdRouteArgs& args, const RouteTile& tile) {
  const int experts = tile.experts;
  F32* const p = tile.scores;
  I32* const keys = tile.keys;
  const bool rank_by_logits = args.rank_by_logits != 0;
  if (rank_by_logits) {
    for (int e = 0; e < experts; ++e) keys[e] = ToKey(p[e]);
  }
  F32 factor = Splat(1);
  if (args.scoring == EXPERTD_SOFTMAX) {
    factor = Exponentiate(p, experts);
  } else if (args.scoring == EXPERTD_SIGMOID) {
    for (int e = 0; e < experts; ++e) p[e] = Sigmoid(p[e]);
  } else if (args.scoring == EXPERTD_SQRT_SOFTPLUS) {
    for (int e = 0; e < experts; ++e) p[e] = Sqrt(Softplus(p[e]));
  }
  const float* const bias = args.bias_on_logits ? nullptr : Data<float>(args.bias);
  I32 has_nan = {};
  for (int e = 0; e < experts; ++e) {
    const F32 raw = p[e] * factor;
    has_nan |= IsNan(raw);
    const F32 score = Abs(raw) < kInfinity ? raw : F32{};
    p[e] = score;
    if (!rank_by_logits) keys[e] = ToKey(bias == nullptr ? score : score + bias[e]);
  }
  return has_nan;
}

inline bool IsPadding(const ExpertdRouteArgs& args, int64_t token) {
  return Present(args.is_padding) && Data<uint8_t>(args.is_padding)[token] != 0;
}

// Step 5 with a table. A bad index is reported, and picks expert 0.
inline void LookUpPicks(const ExpertdRouteArgs& args, const RouteTile& tile) {
  for (int k = 0; k < tile.routed; ++k) tile.ids[k] = I32{};
  for (int lane = 0; lane < tile.tokens.size(); ++lane) {
    const int64_t token = tile.tokens.begin + lane;
    if (IsPadding(args, token)) continue;
    const int64_t word = IndexAt(args.input_ids, token);
    if (word < 0 || word >= args.tid2eid.shape[0]) {
      Report(args.status, {EXPERTD_INDEX_INPUT_IDS, token, word});
      continue;
    }
    for (int k = 0; k < tile.routed; ++k) {
      const int64_t id = IndexAt(args.tid2eid, word, k);
      if (id < 0 || id >= tile.experts) {
        Report(args.status, {EXPERTD_INDEX_TID2EID, word * tile.routed + k, id});
      } else {
        tile.ids[k][lane] = id;
      }
    }
  }
}

// Steps 4 and 5.
inline void Pick(const ExpertdRouteArgs& args, const RouteTile& tile) {
  if (Present(args.tid2eid)) return LookUpPicks(args, tile);
  if (args.n_group > 1) DropGroups(args, tile.keys, tile.group_keys);
  for (int k = 0; k < tile.routed; ++k) tile.ids[k] = TakeBest(tile.keys, tile.experts);
}

// Steps 6 to 9.
inline void Weigh(const ExpertdRouteArgs& args, const RouteTile& tile, I32 has_nan) {
  const int slots = tile.routed + args.shared_slots;
  F32 sum = {};
  for (int k = 0; k < tile.routed; ++k) {
    F32 weight = {};
    for (int lane = 0; lane < kLanes; ++lane) weight[lane] = tile.scores[tile.ids[k][lane]][lane];
    tile.weights[k] = weight;
    sum += weight;
  }
  for (int k = tile.routed; k < slots; ++k) {
    tile.ids[k] = SplatInt(tile.experts + k - tile.routed);
    tile.weights[k] = sum / args.scale;
  }
  if (args.renormalize) {
    const float epsilon = args.epsilon == 0 && args.n_group > 1 ? 1e-20f : args.epsilon;
    const F32 divisor = epsilon > 0 ? sum + epsilon : sum > 0 ? sum : Splat(1);
    for (int k = 0; k < slots; ++k) tile.weights[k] /= divisor;
  }
  if (!args.defer_scale) {
    for (int k = 0; k < slots; ++k) tile.weights[k] *= args.scale;
  }
  if (const float* const expert_scale = Data<float>(args.expert_scale)) {
    for (int k = 0; k < tile.routed; ++k) {
      for (int lane = 0; lane < kLanes; ++lane) {
        tile.weights[k][lane] *= expert_scale[tile.ids[k][lane]];
      }
    }
  }
  if (args.propagate_nan) {
    const F32 nan = Splat(std::numeric_limits<float>::quiet_NaN());
    for (int k = 0; k < slots; ++k) tile.weights[k] = has_nan ? nan : tile.weights[k];
  }
}

// Writes the first `tokens.size()` lanes of one vector per column.
template <typename Element, typename Vector>
void StoreLanes(const Vector* columns, Range tokens, const ExpertdTensor& out) {
  const int64_t width = out.shape[1];
  const int64_t stride = out.strides[0];
  Element* const first = static_cast<Element*>(out.data) + tokens.begin * stride;
  for (int64_t k = 0; k < width; ++k) {
    for (int lane = 0; lane < tokens.size(); ++lane) first[lane * stride + k] = columns[k][lane];
  }
}

inline void StorePicks(const ExpertdRouteArgs& args, const RouteTile& tile) {
  const int64_t slots = args.topk_ids.shape[1];
  for (int lane = 0; Present(args.is_padding) && lane < tile.tokens.size(); ++lane) {
    if (!IsPadding(args, tile.tokens.begin + lane)) continue;
    for (int k = 0; k < slots; ++k) {
      tile.ids[k][lane] = -1;
      tile.weights[k][lane] = 0;
    }
  }
  StoreLanes<float>(tile.weights, tile.tokens, args.topk_weights);
  if (args.topk_ids.dtype == EXPERTD_I64) {
    StoreLanes<int64_t>(tile.ids, tile.tokens, args.topk_ids);
  } else {
    StoreLanes<int32_t>(tile.ids, tile.tokens, args.topk_ids);
  }
  if (!Present(args.token_expert_indices)) return;
  for (int64_t token = tile.tokens.begin; token < tile.tokens.end; ++token) {
    int32_t* const indices = Row<int32_t>(args.token_expert_indices, token);
    for (int64_t k = 0; k < slots; ++k) indices[k] = k * args.logits.shape[0] + token;
  }
}

inline void Route(const ExpertdRouteArgs& args, Range tokens, float* workspace) {
  const int experts = args.logits.shape[1];
  const int64_t part = RouteWorkspaceVectors(experts) / 3 * kLanes;
  I32 ids[kMaxTopK];
  F32 weights[kMaxTopK];
  RouteTile tile = {.experts = experts,
                    .routed = static_cast<int>(args.topk_ids.shape[1] - args.shared_slots),
                    .scores = reinterpret_cast<F32*>(workspace),
                    .keys = reinterpret_cast<I32*>(workspace + part),
                    .group_keys = reinterpret_cast<I32*>(workspace + 2 * part),
                    .ids = ids,
                    .weights = weights};
  for (int64_t first = tokens.begin; first < tokens.end; first += kLanes) {
    tile.tokens = {first, std::min(tokens.end, first + kLanes)};
    PrepareLogits(args, tile);
    const I32 has_nan = Score(args, tile);
    Pick(args, tile);
    Weigh(args, tile, has_nan);
    StorePicks(args, tile);
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_ROUTE_H_
