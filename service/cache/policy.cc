#include "service/cache/policy.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "kernels/layer/cached_call.h"

namespace expertd::service {
namespace {

// A miss has just been counted, so without a margin it would displace an equally popular expert.
constexpr double kMargin = 0.25;
// The shadows are compared over about so many passes.
constexpr double kComparedPasses = 32;
// What a fetch costs, in misses. It shares the host's bandwidth, but no call needs to wait for it.
constexpr double kFetchCost = 0.25;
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
  needs_.reserve(shape.experts);
  absent_.reserve(shape.experts);
}

std::span<const CachePolicy::Need> CachePolicy::Acquire(int32_t layer,
                                                        std::span<const int32_t> picks) {
  needs_.clear();
  size_t valid_picks = 0;
  for (const int32_t expert : picks) {
    if (expert < 0 || expert >= shape_.experts) continue;
    ++valid_picks;
    if (tokens_[expert]++ == 0) needs_.push_back({.expert = expert});
  }
  for (Need& need : needs_) need.tokens = std::exchange(tokens_[need.expert], 0);
  prefill_ = IsPrefill(layers_[layer], valid_picks);
  if (!prefill_) Learn(layer);

  const int32_t first = layer * shape_.experts;
  for (Need& need : needs_) {
    need.slot = Find(layer, need.expert);
    if (need.slot != kNoSlot && LeaderHolds(first + need.expert)) slots_.Keep(need.slot);
  }
  std::ranges::sort(needs_, std::greater(), [&](const Need& need) {
    return std::tuple(need.slot != kNoSlot, ranks().of[first + need.expert], -need.expert);
  });
  return needs_;
}

int32_t CachePolicy::Find(int32_t layer, int32_t expert) {
  const int32_t slot = slots_.SlotOf(layer * shape_.experts + expert);
  if (slot != kNoSlot) slots_.Pin(slot);
  return slot;
}

int32_t CachePolicy::Admit(int32_t layer, int32_t expert) {
  expert += layer * shape_.experts;
  const int32_t victim = slots_.Victim(scores());
  if (victim == kNoSlot) return kNoSlot;
  if (slots_.ExpertIn(victim) == CacheSlots::kEmpty)
    return Replace(victim, expert, /*transient=*/false);
  // Any expert outranks a transient one, which says nothing of whether it is worth a fetch.
  const bool deserves =
      slots_.IsTransient(victim) ? LeaderHolds(expert) : slots_.Outranks(expert, victim, scores());
  return deserves && !prefill_ ? Replace(victim, expert, /*transient=*/false) : kNoSlot;
}

int32_t CachePolicy::Displace(int32_t layer, int32_t expert) {
  expert += layer * shape_.experts;
  const int32_t victim = slots_.Victim(scores());
  if (victim == kNoSlot) return kNoSlot;
  return Replace(victim, expert,
                 slots_.ExpertIn(victim) != CacheSlots::kEmpty && !LeaderHolds(expert));
}

int32_t CachePolicy::Replace(int32_t victim, int32_t expert, bool transient) {
  slots_.Replace(victim, expert, transient, scores());
  slots_.Pin(victim);
  filled_[victim] = false;
  return victim;
}

std::vector<int32_t> CachePolicy::Absent(int32_t layer) const {
  std::vector<int32_t> absent;
  for (int32_t expert = 0; expert < shape_.experts; ++expert) {
    if (!Holds(layer, expert)) absent.push_back(expert);
  }
  std::ranges::stable_sort(absent, std::greater(), [&](int32_t expert) {
    return ranks().of[layer * shape_.experts + expert];
  });
  return absent;
}

bool CachePolicy::IsPrefill(Layer& layer, size_t picks) const {
  const bool bulk = layer::IsBulk(picks, shape_.experts);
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
  for (const Need& need : needs_) Score(first + need.expert, need.tokens);
  for (Shadow& shadow : shadows_) {
    absent_.clear();
    for (const Need& need : needs_) {
      const int32_t expert = first + need.expert;
      if (shadow.slots.SlotOf(expert) == kNoSlot) absent_.push_back(expert);
    }
    shadow.misses += absent_.size();
    for (const int32_t expert : absent_) {
      const int32_t victim = shadow.slots.Victim(shadow.scores);
      if (victim == kNoSlot || !shadow.slots.Outranks(expert, victim, shadow.scores)) continue;
      shadow.slots.Replace(victim, expert, /*transient=*/false, shadow.scores);
      ++shadow.fetches;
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
