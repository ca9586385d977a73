// Which expert each slot of a cache holds, and which slot is the next to be given away.

#ifndef EXPERTD_SERVICE_CACHE_SLOTS_H_
#define EXPERTD_SERVICE_CACHE_SLOTS_H_

#include <cstdint>
#include <vector>

namespace expertd::service {

// How much each expert is worth keeping. Experts are numbered through all layers here.
struct ExpertScores {
  std::vector<double> of;  // An expert's score never falls.
  double margin = 0;       // By which an expert must lead another to take its slot.
};

inline constexpr int32_t kNoSlot = -1;

class CacheSlots {
 public:
  static constexpr int32_t kEmpty = -1;  // In place of an expert.

  CacheSlots(int32_t experts, int32_t slots);

  int32_t SlotOf(int32_t expert) const { return slot_of_[expert]; }
  int32_t ExpertIn(int32_t slot) const { return slots_[slot].expert; }

  // The next slot to give away: an empty one, or else one that is not pinned and has a transient
  // expert or the lowest score. kNoSlot if all are pinned.
  int32_t Victim(const ExpertScores& scores);
  // Whether the victim is empty, or `expert` leads its expert's score by the margin.
  bool Outranks(int32_t expert, int32_t victim, const ExpertScores& scores) const;
  // Puts an absent expert in the slot that Victim has just returned. A *transient* one has not
  // earned its slot, and is the first to go whatever its score.
  void Replace(int32_t victim, int32_t expert, bool transient, const ExpertScores& scores);
  bool IsTransient(int32_t slot) const { return slots_[slot].transient; }
  void Keep(int32_t slot) { slots_[slot].transient = false; }
  // Pins are counted.
  void Pin(int32_t slot) { ++slots_[slot].pins; }
  void Unpin(int32_t slot, const ExpertScores& scores);
  // Must be called before other scores are passed to the methods.
  void Rerank(const ExpertScores& scores);

 private:
  struct Slot {
    int32_t expert = kEmpty;
    int32_t pins = 0;
    bool transient = false;
    bool queued = false;  // It is in `queue_`, as is every slot that has an expert and no pin.
  };
  struct Entry {
    double score;  // When it was queued. Hits raise the true score and leave the heap alone.
    int32_t slot;
    bool operator<(const Entry& other) const { return score > other.score; }
  };

  double ScoreOf(int32_t slot, const ExpertScores& scores) const;
  int32_t LowestUnpinned(const ExpertScores& scores);
  void Enqueue(int32_t slot, const ExpertScores& scores);

  std::vector<int32_t> slot_of_;
  std::vector<Slot> slots_;
  std::vector<int32_t> empty_;
  std::vector<Entry> queue_;  // A heap, with the lowest score first.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_SLOTS_H_
