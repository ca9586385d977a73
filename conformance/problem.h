// One case's tensors and calls, which any back end can run.

#ifndef EXPERTD_CONFORMANCE_PROBLEM_H_
#define EXPERTD_CONFORMANCE_PROBLEM_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "conformance/arena.h"
#include "conformance/random_checkpoint.h"
#include "kernels/layer/moe_layer.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/step.h"
#include "kernels/ops/tensor.h"

namespace expertd::conformance {

struct Weights {
  ExpertdExpertSource Source(int64_t expert) const {
    ExpertdExpertSource source = experts[expert].source();
    if (spec.act_order) source.column_order = ops::Select(column_orders, expert);
    return source;
  }

  ops::StackedExperts stacked;
  ops::ActivationOptions activation;
  ExpertdExpertsSpec spec;
  std::vector<ops::ExpertSlice> experts;
  ExpertdTensor column_orders = {};  // [E, H] i32, with activation order.
};

struct LayerCall {
  ops::Layer layer;  // Without handles.
  ops::MoeLayerArgs args;
  // For a daemon: a checkpoint whose layer `index` is the same.
  std::optional<test::RandomCheckpoint> checkpoint;
  int64_t index = 0;
};

// Two matrices whose rows must come out with the same bits.
struct Twins {
  ExpertdTensor first;
  ExpertdTensor second;
};

struct Problem {
  explicit Problem(std::string_view name) : memory(name), host(std::string(name) + " weights") {}

  // Whether it is several calls of FusedMoe in one launch.
  bool merged() const { return routed && steps.size() > 1; }

  Arena memory;  // What the calls read and write; a back end works on an image of it.
  Arena host;    // What stays behind: expert weights, and expected results.

  // Either of these. FusedMoe steps, which have no handle, are the segments of one launch.
  // Other steps run in turn, and one may read an earlier one's output.
  std::vector<ops::Step> steps;
  std::optional<LayerCall> layer;
  std::optional<Weights> routed;
  std::optional<Weights> shared;

  std::string error;            // The message of the one step that must fail, if any.
  bool exact_picks = false;     // No keys are near enough to excuse another order.
  std::vector<int64_t> tokens;  // Those to compare; empty for all.
  std::vector<Twins> twins;
  std::vector<std::string> kernels;     // Patterns for those that a direct run must reach.
  int runs = 1;                         // All must give the same bits.
  int rivals = 0;                       // Other streams, which run the same steps meanwhile.
  uint64_t scratch_limit = UINT64_MAX;  // Of the first step.
};

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_PROBLEM_H_
