#include "kernels/reference/route.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/ops/tensor.h"

namespace expertd::ops {
namespace {

Row Softmax(Row z) {
  double largest = -std::numeric_limits<double>::infinity();
  for (const double value : z) largest = std::fmax(largest, value);
  double sum = 0;
  for (double& value : z) sum += value = std::exp(value - largest);
  for (double& value : z) value /= sum;
  return z;
}

Row Probabilities(ExpertdScoring scoring, const Row& z) {
  Row p = scoring == EXPERTD_SOFTMAX ? Softmax(z) : z;
  for (double& value : p) {
    if (scoring == EXPERTD_SIGMOID) value = 1 / (1 + std::exp(-value));
    if (scoring == EXPERTD_SQRT_SOFTPLUS) {
      value = std::sqrt(value > 20 ? value : std::log1p(std::exp(value)));
    }
  }
  return p;
}

Row GroupKeys(const ExpertdRouteArgs& args, const Row& keys) {
  Row group_keys;
  if (args.n_group <= 1) return group_keys;
  const auto size = std::ssize(keys) / args.n_group;
  for (auto first = keys.begin(); first != keys.end(); first += size) {
    const std::vector<int64_t> order = Rank(Row(first, first + size));
    const double second = args.group_top2 ? first[order[1]] : 0;
    group_keys.push_back(RoundTo(EXPERTD_F32, first[order[0]] + second));
  }
  return group_keys;
}

// A bad index gives expert 0.
std::vector<int64_t> LookUp(const ExpertdRouteArgs& args, int64_t t) {
  const int64_t count = args.tid2eid.shape[1];
  std::vector<int64_t> picks(count);
  const int64_t token = LoadInt(args.input_ids, {t});
  if (token < 0 || token >= args.tid2eid.shape[0]) {
    Report(args.status, {EXPERTD_INDEX_INPUT_IDS, t, token});
    return picks;
  }
  for (int64_t k = 0; k < count; ++k) {
    const int64_t id = LoadInt(args.tid2eid, {token, k});
    if (id >= 0 && id < args.logits.shape[1]) {
      picks[k] = id;
    } else {
      Report(args.status, {EXPERTD_INDEX_TID2EID, token * count + k, id});
    }
  }
  return picks;
}

}  // namespace

Scores Score(const ExpertdRouteArgs& args, const Row& logits) {
  const Row bias = LoadRow(args.bias);
  Row z = logits;
  if (args.softcap != 0) {
    for (double& value : z) value = args.softcap * std::tanh(value / args.softcap);
  }
  if (args.bias_on_logits) AddRow(z, bias);
  Scores scores = {.p = Probabilities(args.scoring, z)};
  for (double& p : scores.p) {
    scores.has_nan |= std::isnan(p);
    if (!std::isfinite(p)) p = 0;
  }
  scores.keys = args.rank_by_logits ? z : scores.p;
  if (!args.bias_on_logits) AddRow(scores.keys, bias);
  for (double& key : scores.keys) key = static_cast<float>(key);
  scores.group_keys = GroupKeys(args, scores.keys);
  return scores;
}

std::vector<int64_t> Rank(const Row& keys) {
  std::vector<int64_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
    return keys[a] > keys[b] || (std::isnan(keys[b]) && !std::isnan(keys[a]));
  });
  return order;
}

std::vector<int64_t> Pick(const ExpertdRouteArgs& args, const Scores& scores, int64_t count) {
  std::vector<int64_t> picks = Rank(scores.keys);
  if (args.n_group > 1) {
    std::vector<bool> kept(args.n_group);
    const std::vector<int64_t> groups = Rank(scores.group_keys);
    for (int i = 0; i < args.topk_group; ++i) kept[groups[i]] = true;
    const auto size = std::ssize(picks) / args.n_group;
    std::erase_if(picks, [&](int64_t expert) { return !kept[expert / size]; });
  }
  picks.resize(count);
  return picks;
}

Row Weigh(const ExpertdRouteArgs& args, const Scores& scores, const std::vector<int64_t>& picks) {
  Row weights;
  weights.reserve(picks.size() + args.shared_slots);
  // Rounded, so that scores which underflow in f32 are not renormalised into weights.
  for (const int64_t id : picks) weights.push_back(static_cast<float>(scores.p[id]));
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  weights.resize(picks.size() + args.shared_slots, sum / args.scale);
  const double epsilon = args.epsilon == 0 && args.n_group > 1 ? 1e-20 : args.epsilon;
  for (size_t k = 0; k < weights.size(); ++k) {
    if (args.renormalize && (epsilon > 0 || sum > 0)) weights[k] /= sum + epsilon;
    if (!args.defer_scale) weights[k] *= args.scale;
    if (k < picks.size() && Present(args.expert_scale)) {
      weights[k] *= LoadFloat(args.expert_scale, {picks[k]});
    }
    if (args.propagate_nan && scores.has_nan) weights[k] = std::numeric_limits<double>::quiet_NaN();
  }
  return weights;
}

void Reference(const ExpertdRouteArgs& args, TokenSubset tokens) {
  const int64_t slots = args.topk_ids.shape[1];
  for (const int64_t t : ListTokens(tokens, args.logits.shape[0])) {
    std::vector<int64_t> ids(slots, -1);
    Row weights(slots);
    if (!Present(args.is_padding) || LoadInt(args.is_padding, {t}) == 0) {
      const Scores scores = Score(args, LoadRow(Select(args.logits, t)));
      ids = Present(args.tid2eid) ? LookUp(args, t) : Pick(args, scores, slots - args.shared_slots);
      weights = Weigh(args, scores, ids);
      for (int i = 0; i < args.shared_slots; ++i) ids.push_back(args.logits.shape[1] + i);
    }
    StoreRow(Select(args.topk_weights, t), weights);
    for (int64_t k = 0; k < slots; ++k) {
      StoreInt(args.topk_ids, {t, k}, ids[k]);
      if (Present(args.token_expert_indices)) {
        StoreInt(args.token_expert_indices, {t, k}, k * args.logits.shape[0] + t);
      }
    }
  }
}

}  // namespace expertd::ops
