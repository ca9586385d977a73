#include "service/cache/slots.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace expertd::service {

CacheSlots::CacheSlots(int32_t experts, int32_t slots)
    : slot_of_(experts, kNoSlot), slots_(slots), empty_(slots) {
  std::iota(empty_.rbegin(), empty_.rend(), 0);
  queue_.reserve(slots);
}

int32_t CacheSlots::Victim(const ExpertScores& scores) {
  return empty_.empty() ? LowestUnpinned(scores) : empty_.back();
}

bool CacheSlots::Outranks(int32_t expert, int32_t victim, const ExpertScores& scores) const {
  return ExpertIn(victim) == kEmpty || scores.of[expert] > ScoreOf(victim, scores) + scores.margin;
}

void CacheSlots::Replace(int32_t victim, int32_t expert, bool transient,
                         const ExpertScores& scores) {
  if (ExpertIn(victim) == kEmpty) {
    empty_.pop_back();
  } else {
    slot_of_[ExpertIn(victim)] = kNoSlot;
    std::pop_heap(queue_.begin(), queue_.end());
    queue_.pop_back();
  }
  slots_[victim] = {.expert = expert, .transient = transient};
  slot_of_[expert] = victim;
  Enqueue(victim, scores);
}

void CacheSlots::Unpin(int32_t slot, const ExpertScores& scores) {
  if (--slots_[slot].pins == 0) Enqueue(slot, scores);
}

double CacheSlots::ScoreOf(int32_t slot, const ExpertScores& scores) const {
  if (IsTransient(slot)) return -std::numeric_limits<double>::infinity();
  // An expert that was never scored still ranks above those.
  return std::max(scores.of[ExpertIn(slot)], std::numeric_limits<double>::lowest());
}

void CacheSlots::Rerank(const ExpertScores& scores) {
  queue_.clear();
  for (int32_t index = 0; index < std::ssize(slots_); ++index) {
    Slot& slot = slots_[index];
    slot.queued = slot.expert != kEmpty;
    if (slot.queued) queue_.push_back({ScoreOf(index, scores), index});
  }
  std::make_heap(queue_.begin(), queue_.end());
}

int32_t CacheSlots::LowestUnpinned(const ExpertScores& scores) {
  while (!queue_.empty()) {
    const Entry first = queue_.front();
    Slot& slot = slots_[first.slot];
    // Scores only rise, so if the first entry is up to date then no other slot can be lower.
    if (slot.pins == 0 && first.score == ScoreOf(first.slot, scores)) return first.slot;
    std::pop_heap(queue_.begin(), queue_.end());
    queue_.pop_back();
    slot.queued = false;
    if (slot.pins == 0) Enqueue(first.slot, scores);
  }
  return kNoSlot;
}

void CacheSlots::Enqueue(int32_t slot, const ExpertScores& scores) {
  if (slots_[slot].queued) return;
  slots_[slot].queued = true;
  queue_.push_back({ScoreOf(slot, scores), slot});
  std::push_heap(queue_.begin(), queue_.end());
}

}  // namespace expertd::service
