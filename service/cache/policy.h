// Which experts a cache over all layers admits and evicts. It has no thread, clock or device, and
// is not thread-safe. docs/placement.md gives the method and compares it with others.

#ifndef EXPERTD_SERVICE_CACHE_POLICY_H_
#define EXPERTD_SERVICE_CACHE_POLICY_H_

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "service/cache/slots.h"

namespace expertd::service {

class CachePolicy {
 public:
  struct Shape {
    int32_t layers = 0;
    int32_t experts = 0;  // In each layer.
    int32_t slots = 0;    // Each holds any one expert.
  };

  // An expert that a call has picked.
  struct Need {
    int32_t expert = 0;
    int32_t tokens = 0;
    int32_t slot = kNoSlot;  // If it has one, though its fetch may have yet to land.
  };

  explicit CachePolicy(Shape shape);

  // Learns from the ids [tokens, K] of one call, and lists its experts: first those with slots, and
  // then the others from the most deserving down. Ids that name no expert are skipped. The result
  // is valid until the next Acquire.
  //
  // Every slot that this or another method returns is pinned, until one Release for each time.
  std::span<const Need> Acquire(int32_t layer, std::span<const int32_t> picks);
  // A slot for an expert of the latest Acquire that has none, if it deserves one. Copy the expert
  // there, and then call Filled. A prefill's experts get only empty slots.
  int32_t Admit(int32_t layer, int32_t expert);
  // The same whether or not it deserves one, for an expert that must pass through the GPU. kNoSlot
  // only if every slot is pinned.
  int32_t Displace(int32_t layer, int32_t expert);
  // The slot that the expert has, or kNoSlot.
  int32_t Find(int32_t layer, int32_t expert);
  void Pin(int32_t slot) { slots_.Pin(slot); }
  void Release(int32_t slot) { slots_.Unpin(slot, scores()); }

  void Filled(int32_t slot) { filled_[slot] = true; }
  bool IsFilled(int32_t slot) const { return filled_[slot]; }
  bool Holds(int32_t layer, int32_t expert) const {
    return slots_.SlotOf(layer * shape_.experts + expert) != kNoSlot;
  }
  // The layer's experts that have no slot, from the most deserving down.
  std::vector<int32_t> Absent(int32_t layer) const;

 private:
  // In passes through the layers.
  static constexpr std::array<double, 3> kHalfLives = {4, 32, 256};

  // A cache without weights, which shows how one way of scoring would have done.
  struct Shadow {
    ExpertScores scores;
    CacheSlots slots;
    double misses = 0;  // Recent ones: these counts fade.
    double fetches = 0;
  };

  struct History {
    // Counts in which old picks fade, one for each half-life, as they stood at the last pick.
    std::array<double, kHalfLives.size()> picks = {};
    int64_t last_pass = 0;
  };

  struct Layer {
    int64_t last_pass = -1;
    int32_t bulk_calls = 0;  // In a row.
  };

  const ExpertScores& scores() const { return shadows_[leader_].scores; }
  // The scores by which misses are ranked. LRU cannot rank those of one call, so their counts do.
  const ExpertScores& ranks() const { return leader_ == 0 ? shadows_.back().scores : scores(); }
  bool LeaderHolds(int32_t expert) const {
    return shadows_[leader_].slots.SlotOf(expert) != kNoSlot;
  }
  int32_t Replace(int32_t victim, int32_t expert, bool transient);
  bool IsPrefill(Layer& layer, size_t picks) const;
  void Score(int32_t expert, int32_t tokens);
  void Learn(int32_t layer);
  void EndPass();

  Shape shape_;
  std::vector<Shadow> shadows_;  // In the order of Score.
  size_t leader_ = 0;            // The shadow whose scores `slots_` follows.
  CacheSlots slots_;
  std::vector<bool> filled_;  // By slot.
  std::vector<Layer> layers_;
  std::vector<History> histories_;  // By expert, through all layers.
  int64_t pass_ = 0;
  int64_t lru_time_ = 0;

  // Of the current call.
  bool prefill_ = false;
  std::vector<Need> needs_;
  std::vector<int32_t> tokens_;  // That picked each of the layer's experts.
  std::vector<int32_t> absent_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_POLICY_H_
