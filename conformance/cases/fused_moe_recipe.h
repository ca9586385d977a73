// What a case of FusedMoe is built from. The weight of every slot that it must skip is NaN.

#ifndef EXPERTD_CONFORMANCE_CASES_FUSED_MOE_RECIPE_H_
#define EXPERTD_CONFORMANCE_CASES_FUSED_MOE_RECIPE_H_

#include <string>
#include <vector>

#include "conformance/inputs.h"

namespace expertd::conformance {

struct FusedMoe {
  WeightsRecipe weights;
  std::vector<int64_t> tokens = {21};  // Of each segment.
  int64_t k = 2;
  ExpertdDType ids = EXPERTD_I32;
  Spread spread = Spread::kEven;
  Layout layout = Layout::kDense;
  int64_t first_expert = 0;
  int64_t global_experts = 0;  // By default as many as are stored.
  bool mapped = false;         // The ids go through a map of global_experts.
  bool weight_on_input = false;
  bool f32_out = false;
  bool addend = false;
  bool varied = false;    // Odd segments reverse the last two, and have i64 ids.
  bool uneven_x = false;  // See MakeUneven.
  Edits id_edits;         // Of the last segment.
  Edits map_edits;
  std::vector<int64_t> judged;
  int runs = 1;
  uint64_t scratch_limit = UINT64_MAX;
  std::string error;

  int64_t Global() const { return global_experts > 0 ? global_experts : weights.experts; }

  void SpoilSkippedWeights(const ExpertdMoeSegment& segment) const {
    for (int64_t slot = 0; slot < ops::ElementCount(segment.topk_ids); ++slot) {
      int64_t id = ops::LoadInt(segment.topk_ids, {slot / k, slot % k});
      if (id >= 0) id = mapped ? ops::LoadInt(segment.expert_map, {id}) : id - first_expert;
      if (id >= 0 && id < weights.experts) continue;
      ops::StoreFloat(segment.topk_weights, {slot / k, slot % k}, kNan);
    }
  }

  ExpertdMoeSegment Segment(Arena& arena, int64_t count, bool reversed) const {
    const int64_t hidden = weights.hidden;
    ExpertdMoeSegment segment = {
        .x = Activations(arena, weights.dtype, {count, hidden}),
        .topk_weights = arena.Uniform(EXPERTD_F32, {count, k}, 0.1, 1),
        .topk_ids = Ids(arena, {count, k, Global(), reversed ? EXPERTD_I64 : ids, spread}),
        .out = arena.Blank(f32_out != reversed ? EXPERTD_F32 : weights.dtype, {count, hidden})};
    if (uneven_x) MakeUneven(arena, segment.x);
    if (mapped) segment.expert_map = ExpertMap(arena, Global(), weights.experts);
    if (addend != reversed) segment.addend = Activations(arena, EXPERTD_F32, {count, hidden});
    SpoilSkippedWeights(segment);
    return segment;
  }

  void Build(Problem& problem) const {
    problem.memory.set_layout(layout);
    problem.host.set_layout(layout);
    problem.routed = RandomWeights(problem.host, weights);
    const ExpertdFusedMoeArgs options = {.first_expert = first_expert,
                                         .global_experts = mapped ? weights.experts : Global(),
                                         .weight_on_input = weight_on_input};
    for (size_t i = 0; i < tokens.size(); ++i) {
      const ExpertdMoeSegment segment = Segment(problem.memory, tokens[i], varied && i % 2 == 1);
      if (i + 1 == tokens.size()) {
        Apply(id_edits, segment.topk_ids);
        Apply(map_edits, segment.expert_map);
      }
      problem.steps.emplace_back(
          ops::FusedMoeCall({nullptr, problem.routed->spec}, options, segment));
    }
    problem.tokens = judged;
    problem.runs = runs;
    problem.scratch_limit = scratch_limit;
    problem.error = error;
  }
};

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_CASES_FUSED_MOE_RECIPE_H_
