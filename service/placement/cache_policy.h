// Which experts a cache over all layers admits and evicts. It has no thread, clock or device, and
// is not thread-safe. docs/placement.md gives the method and compares it with others.

#ifndef EXPERTD_SERVICE_PLACEMENT_CACHE_POLICY_H_
#define EXPERTD_SERVICE_PLACEMENT_CACHE_POLICY_H_

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "service/placement/cache_slots.h"

namespace expertd::service {

class CachePolicy {
 public:
  struct Shape {
    int32_t layers = 0;
    int32_t experts = 0;  // In each layer.
    int32_t slots = 0;    // Each holds any one expert.
  };

  enum class Outcome {
    kHit,     // The expert is in `slot`.
    kFetch,   // A miss that deserves `slot`: copy the expert there, then call Filled.
    kBypass,  // A miss that gets no slot, or whose fetch has yet to land.
  };

  struct Decision {
    int32_t expert = 0;
    Outcome outcome = Outcome::kBypass;
    int32_t slot = CacheSlots::kNone;
  };

  explicit CachePolicy(Shape shape);

  // Decides once for each expert among `picks`, the ids [tokens, K] of one call. Ids that name no
  // expert are skipped. The best misses get slots first, up to `max_fetches`. No slot that it
  // returns is given away until Release. The result is valid until the next Acquire.
  std::span<const Decision> Acquire(int32_t layer, std::span<const int32_t> picks,
                                    int32_t max_fetches = std::numeric_limits<int32_t>::max());
  // The copy into a kFetch's slot has landed, so that later calls hit it.
  void Filled(int32_t slot) { filled_[slot] = true; }
  // Once for each kHit and kFetch. A slot that was never Filled becomes empty.
  void Release(int32_t slot);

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
  std::vector<Decision> decisions_;
  std::vector<int32_t> tokens_;  // That picked each of the layer's experts.
  std::vector<int32_t> absent_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_PLACEMENT_CACHE_POLICY_H_
