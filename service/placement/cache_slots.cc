#include "service/placement/cache_slots.h"

#include <algorithm>
#include <numeric>

namespace expertd::service {

CacheSlots::CacheSlots(int32_t experts, int32_t slots)
    : slot_of_(experts, kNone), slots_(slots), empty_(slots) {
  std::iota(empty_.rbegin(), empty_.rend(), 0);
  queue_.reserve(slots);
}

int32_t CacheSlots::Admit(int32_t expert, const ExpertScores& scores, bool may_evict) {
  int32_t slot = kNone;
  if (!empty_.empty()) {
    slot = empty_.back();
    empty_.pop_back();
  } else {
    if (may_evict) slot = LowestUnpinned(scores);
    if (slot == kNone || scores.of[expert] <= scores.of[ExpertIn(slot)] + scores.margin)
      return kNone;
    slot_of_[slots_[slot].expert] = kNone;
  }
  slots_[slot].expert = expert;
  slot_of_[expert] = slot;
  Enqueue(slot, scores);
  return slot;
}

void CacheSlots::Unpin(int32_t slot, const ExpertScores& scores) {
  if (--slots_[slot].pins == 0) Enqueue(slot, scores);
}

void CacheSlots::Abandon(int32_t slot, const ExpertScores& scores) {
  slot_of_[slots_[slot].expert] = kNone;
  slots_[slot] = {};
  empty_.push_back(slot);
  Rerank(scores);
}

void CacheSlots::Rerank(const ExpertScores& scores) {
  queue_.clear();
  for (int32_t index = 0; index < std::ssize(slots_); ++index) {
    Slot& slot = slots_[index];
    slot.queued = slot.expert != kNone;
    if (slot.queued) queue_.push_back({scores.of[slot.expert], index});
  }
  std::make_heap(queue_.begin(), queue_.end());
}

int32_t CacheSlots::LowestUnpinned(const ExpertScores& scores) {
  while (!queue_.empty()) {
    const Entry first = queue_.front();
    Slot& slot = slots_[first.slot];
    // Scores only rise, so if the first entry is up to date then no other slot can be lower.
    if (slot.pins == 0 && first.score == scores.of[slot.expert]) return first.slot;
    std::pop_heap(queue_.begin(), queue_.end());
    queue_.pop_back();
    slot.queued = false;
    if (slot.pins == 0) Enqueue(first.slot, scores);
  }
  return kNone;
}

void CacheSlots::Enqueue(int32_t slot, const ExpertScores& scores) {
  if (slots_[slot].queued) return;
  slots_[slot].queued = true;
  queue_.push_back({scores.of[slots_[slot].expert], slot});
  std::push_heap(queue_.begin(), queue_.end());
}

}  // namespace expertd::service
