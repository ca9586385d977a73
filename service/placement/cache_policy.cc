#include "service/placement/cache_policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace expertd::service {
namespace {

constexpr int32_t kNoSlot = CacheSlots::kNone;
// A miss has just been counted, so without a margin it would displace an equally popular expert.
constexpr double kMargin = 0.25;
// The shadows are compared over about so many passes.
constexpr double kComparedPasses = 32;
// What a fetch costs, in misses. It shares the host's bandwidth, but no call needs to wait for it.
constexpr double kFetchCost = 0.25;
// A call is bulk if it has so many picks for each expert: even routing then reaches 98% of them.
constexpr size_t kBulkPicksPerExpert = 4;
// After so many bulk calls in a row, they are the workload and no longer an interruption of it.
constexpr int32_t kLongestPrefill = 64;

}  // namespace

CachePolicy::CachePolicy(Shape shape)
    : shape_(shape),
      slots_(shape.layers * shape.experts, shape.slots),
      filled_(shape.slots),
      layers_(shape.layers),
      histories_(shape.layers * shape.experts),
      tokens_(shape.experts) {
  const std::vector<double> unseen(histories_.size(), -std::numeric_limits<double>::infinity());
  shadows_.push_back({{unseen, /*margin=*/0}, slots_});
  const size_t pairs = kHalfLives.size() * (kHalfLives.size() + 1) / 2;
  shadows_.insert(shadows_.end(), pairs, {{unseen, kMargin}, slots_});
  decisions_.reserve(shape.experts);
  absent_.reserve(shape.experts);
}

std::span<const CachePolicy::Decision> CachePolicy::Acquire(int32_t layer,
                                                            std::span<const int32_t> picks,
                                                            int32_t max_fetches) {
  for (const Decision& last : decisions_) tokens_[last.expert] = 0;
  decisions_.clear();
  size_t valid_picks = 0;
  for (const int32_t expert : picks) {
    if (expert < 0 || expert >= shape_.experts) continue;
    ++valid_picks;
    if (tokens_[expert]++ == 0) decisions_.push_back({.expert = expert});
  }
  const bool prefill = IsPrefill(layers_[layer], valid_picks);
  if (!prefill) Learn(layer);

  // Hits are pinned first, so that no miss of this call evicts one.
  const int32_t first = layer * shape_.experts;
  absent_.clear();
  for (int32_t index = 0; index < std::ssize(decisions_); ++index) {
    Decision& decision = decisions_[index];
    const int32_t slot = slots_.SlotOf(first + decision.expert);
    if (slot == kNoSlot) {
      absent_.push_back(index);
    } else if (filled_[slot]) {
      slots_.Pin(slot);
      decision = {decision.expert, Outcome::kHit, slot};
    }
  }
  // LRU cannot rank the misses of one call, so their counts do.
  const ExpertScores& rank = leader_ == 0 ? shadows_.back().scores : scores();
  std::ranges::sort(absent_, std::greater(),
                    [&](int32_t index) { return rank.of[first + decisions_[index].expert]; });
  for (const int32_t index : absent_) {
    if (max_fetches <= 0) break;
    Decision& decision = decisions_[index];
    const int32_t slot = slots_.Admit(first + decision.expert, scores(), /*may_evict=*/!prefill);
    if (slot == kNoSlot) continue;
    --max_fetches;
    slots_.Pin(slot);
    filled_[slot] = false;
    decision = {decision.expert, Outcome::kFetch, slot};
  }
  return decisions_;
}

void CachePolicy::Release(int32_t slot) {
  if (filled_[slot]) {
    slots_.Unpin(slot, scores());
  } else {
    slots_.Abandon(slot, scores());
  }
}

bool CachePolicy::IsPrefill(Layer& layer, size_t picks) const {
  const bool bulk = picks >= kBulkPicksPerExpert * shape_.experts;
  layer.bulk_calls = bulk ? std::min(layer.bulk_calls, kLongestPrefill) + 1 : 0;
  return bulk && layer.bulk_calls <= kLongestPrefill;
}

// The first shadow is LRU. Each of the others has a pair of half-lives: an expert's score is the
// log2 of its count of picks, which fades by the longer, less the time since its last pick, in
// units of the shorter. So some shadows favour recent experts, some frequent ones, and some both.
void CachePolicy::Score(int32_t expert, int32_t tokens) {
  auto shadow = shadows_.begin();
  shadow++->scores.of[expert] = ++lru_time_;
  History& history = histories_[expert];
  const double age = pass_ - std::exchange(history.last_pass, pass_);
  for (size_t longer = 0; longer < kHalfLives.size(); ++longer) {
    double& picks = history.picks[longer];
    // The tokens of one call may be of one text, and so say less than as many calls would.
    picks = picks * std::exp2(-age / kHalfLives[longer]) + std::sqrt(tokens);
    const double frequency = std::log2(picks);
    for (size_t shorter = 0; shorter <= longer; ++shorter) {
      // Adding the time now gives the same order as taking each expert's age at every pass.
      shadow++->scores.of[expert] = frequency + pass_ / kHalfLives[shorter];
    }
  }
}

// Plays the current call in every shadow.
void CachePolicy::Learn(int32_t layer) {
  // Scores age by the pass and not by the call. Otherwise the layers that ran last would look
  // best, and would evict the very experts that are needed next, as they do in LRU.
  if (layers_[layer].last_pass == pass_) EndPass();
  layers_[layer].last_pass = pass_;

  const int32_t first = layer * shape_.experts;
  for (const Decision& decision : decisions_) {
    Score(first + decision.expert, tokens_[decision.expert]);
  }
  for (Shadow& shadow : shadows_) {
    absent_.clear();
    for (const Decision& decision : decisions_) {
      const int32_t expert = first + decision.expert;
      if (shadow.slots.SlotOf(expert) == kNoSlot) absent_.push_back(expert);
    }
    shadow.misses += absent_.size();
    for (const int32_t expert : absent_) {
      shadow.fetches += shadow.slots.Admit(expert, shadow.scores, /*may_evict=*/true) != kNoSlot;
    }
  }
}

void CachePolicy::EndPass() {
  ++pass_;
  for (Shadow& shadow : shadows_) {
    shadow.misses *= 1 - 1 / kComparedPasses;
    shadow.fetches *= 1 - 1 / kComparedPasses;
  }
  // Follow the cheapest of the shadows that miss no more than LRU. A change of leader has a cost in
  // misses, so a newcomer's lead over LRU must be more than chance.
  const Shadow& lru = shadows_.front();
  const auto cost = [&](const Shadow& shadow) {
    const bool newcomer = &shadow != &lru && &shadow != &shadows_[leader_];
    return shadow.misses + (newcomer ? std::sqrt(lru.misses) : 0) > lru.misses
               ? std::numeric_limits<double>::infinity()
               : shadow.misses + kFetchCost * shadow.fetches;
  };
  const auto best = std::ranges::min_element(shadows_, {}, cost);
  if (cost(*best) >= cost(shadows_[leader_])) return;
  leader_ = best - shadows_.begin();
  slots_.Rerank(scores());
}

}  // namespace expertd::service
