// Which expert each slot of a cache holds, and which slot is the next to be given away.

#ifndef EXPERTD_SERVICE_PLACEMENT_CACHE_SLOTS_H_
#define EXPERTD_SERVICE_PLACEMENT_CACHE_SLOTS_H_

#include <cstdint>
#include <vector>

namespace expertd::service {

// How much each expert is worth keeping. Experts are numbered through all layers here.
struct ExpertScores {
  std::vector<double> of;  // An expert's score never falls.
  double margin = 0;       // By which an expert must lead another to take its slot.
};

class CacheSlots {
 public:
  static constexpr int32_t kNone = -1;

  CacheSlots(int32_t experts, int32_t slots);

  int32_t SlotOf(int32_t expert) const { return slot_of_[expert]; }
  int32_t ExpertIn(int32_t slot) const { return slots_[slot].expert; }

  // Gives an absent expert an empty slot. With `may_evict`, it may instead take the slot of the
  // lowest score that is not pinned, if it leads that by the margin. Returns the slot, or kNone.
  int32_t Admit(int32_t expert, const ExpertScores& scores, bool may_evict);
  // Pins are counted.
  void Pin(int32_t slot) { ++slots_[slot].pins; }
  void Unpin(int32_t slot, const ExpertScores& scores);
  // Empties a slot that has one pin, and drops that pin.
  void Abandon(int32_t slot, const ExpertScores& scores);
  // Must be called before other scores are passed to the methods.
  void Rerank(const ExpertScores& scores);

 private:
  struct Slot {
    int32_t expert = kNone;
    int32_t pins = 0;
    bool queued = false;  // It is in `queue_`, as is every slot that has an expert and no pin.
  };
  struct Entry {
    double score;  // When it was queued. Hits raise the true score and leave the heap alone.
    int32_t slot;
    bool operator<(const Entry& other) const { return score > other.score; }
  };

  int32_t LowestUnpinned(const ExpertScores& scores);
  void Enqueue(int32_t slot, const ExpertScores& scores);

  std::vector<int32_t> slot_of_;
  std::vector<Slot> slots_;
  std::vector<int32_t> empty_;
  std::vector<Entry> queue_;  // A heap, with the lowest score first.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_PLACEMENT_CACHE_SLOTS_H_
