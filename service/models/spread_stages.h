// A served call on a layer whose routed experts are spread over several GPUs.
//
// The first of them, the *lead*, runs the rest of the layer. It sends the tokens and their picks to
// its *peers*, every GPU runs its own experts at the same time, and the peers send their f32 sums
// back. The lead adds those in the order of the shares, and rounds once.

#ifndef EXPERTD_SERVICE_MODELS_SPREAD_STAGES_H_
#define EXPERTD_SERVICE_MODELS_SPREAD_STAGES_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "service/cache/served_call.h"
#include "service/engine/stage.h"

namespace expertd::service {

class SpreadStages final : public StagePolicy {
 public:
  struct Share {
    Device* gpu;
    ops::StoredExperts experts;
    int64_t first_expert;
    const CachedStages* cached;  // Null if the experts are resident.
  };

  // The lead's share comes first. `direct` says that it and each peer can write each other's
  // memory.
  SpreadStages(std::vector<Share> shares, bool direct)
      : shares_(std::move(shares)), direct_(direct) {}

  bool direct() const { return direct_; }

  // What a call takes of the lead's workspace, beyond what it would take with one share.
  static uint64_t LeadBytes(int64_t shares, int64_t tokens, int64_t hidden);

  // `step` is as for the lead's share alone, and has no expert_map.
  void Append(const ops::Step& step, BumpAllocator& temporaries, Stages& stages) const override;

 private:
  // `sums` is [T, shares, H] on the lead.
  absl::Status Launch(const KernelLaunch& launch, const ops::FusedMoeCall& own,
                      const CachedStages::Call& own_cached, const ExpertdTensor& sums) const;

  std::vector<Share> shares_;
  bool direct_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_SPREAD_STAGES_H_
