#include "conformance/inputs.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

namespace expertd::conformance {
namespace {

// Matrices past this size are windows of one pool, each a row after the last.
constexpr int64_t kLargestDenseStack = int64_t{1} << 28;

ExpertdTensor Stack(Arena& arena, ExpertdDType dtype, ops::Dims shape, double gain) {
  if (shape[0] * shape[1] * shape[2] <= kLargestDenseStack)
    return Matrix(arena, dtype, shape, gain);
  const ExpertdTensor pool = Matrix(arena, dtype, {shape[0] + shape[1], shape[2]}, gain);
  ExpertdTensor stack = ops::DenseView(pool.data, dtype, shape);
  stack.strides[0] = stack.strides[1] = pool.strides[0];
  return stack;
}

}  // namespace

ExpertdTensor Activations(Arena& arena, ExpertdDType dtype, ops::Dims shape) {
  return arena.Uniform(dtype, shape, -std::sqrt(3), std::sqrt(3));
}

void MakeUneven(Arena& arena, const ExpertdTensor& x) {
  double factor = 0;
  for (int64_t t = 0; t < x.shape[0]; ++t) {
    for (int64_t i = 0; i < x.shape[1]; ++i) {
      if (i % 128 == 0) factor = t == 3 ? 0 : std::exp2(1 - arena.RandomBelow(400) / 100.0);
      ops::StoreFloat(x, {t, i}, factor * ops::LoadFloat(x, {t, i}));
    }
  }
}

ExpertdTensor Matrix(Arena& arena, ExpertdDType dtype, ops::Dims shape, double gain) {
  const double bound = gain * std::sqrt(3.0 / shape.back());
  return arena.Uniform(dtype, shape, -bound, bound);
}

void Apply(const Edits& edits, const ExpertdTensor& tensor) {
  for (const auto& [position, value] : edits) {
    if (tensor.rank == 1) {
      ops::StoreInt(tensor, {position}, value);
    } else {
      ops::StoreInt(tensor, {position / tensor.shape[1], position % tensor.shape[1]}, value);
    }
  }
}

ExpertdTensor Ids(Arena& arena, const IdsRecipe& recipe) {
  const std::vector<int64_t> order = Shuffled(arena, recipe.experts);
  int64_t next = 0;
  return arena.Ints(recipe.dtype, {recipe.tokens, recipe.k}, [&](int64_t slot) -> int64_t {
    next = slot % recipe.k == 0 ? arena.RandomBelow(recipe.experts) : (next + 1) % recipe.experts;
    switch (recipe.spread) {
      case Spread::kOne:
        return recipe.experts - 1;
      case Spread::kSkewed:
        return order[arena.RandomBelow(1 + arena.RandomBelow(1 + next))];
      case Spread::kHoles:
        return slot / recipe.k == 1 || arena.RandomBelow(3) == 0 ? -1 : order[next];
      case Spread::kNothing:
        return -1;
      case Spread::kEven:
        break;
    }
    return order[next];
  });
}

ExpertdTensor ExpertMap(Arena& arena, int64_t global, int64_t local) {
  const std::vector<int64_t> order = Shuffled(arena, global);
  return arena.Ints(EXPERTD_I32, {global},
                    [&](int64_t i) { return order[i] < local ? order[i] : -1; });
}

std::vector<int64_t> Shuffled(Arena& arena, int64_t count) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  // Not std::shuffle, whose results differ between libraries.
  for (int64_t i = 1; i < count; ++i) std::swap(order[i], order[arena.RandomBelow(i + 1)]);
  return order;
}

Weights RandomWeights(Arena& arena, const WeightsRecipe& recipe) {
  const int64_t experts = recipe.experts;
  const int64_t rows = recipe.intermediate * (recipe.gate == ops::GateLayout::kNoGate ? 1 : 2);
  const auto bias = [&](ExpertdDType dtype, int64_t size) {
    return dtype == EXPERTD_ABSENT ? ExpertdTensor{} : arena.Uniform(dtype, {experts, size}, -1, 1);
  };
  const auto stack = [&](const Quantisation& how, ops::Dims shape, double gain) -> QuantisedStack {
    if (how.format == EXPERTD_WEIGHTS_PLAIN) return {Stack(arena, recipe.dtype, shape, gain)};
    return RandomStack(arena, how, shape, gain);
  };
  Quantisation how = recipe.quantisation;
  how.global_halves &= recipe.gate != ops::GateLayout::kNoGate;
  const QuantisedStack w13 = stack(how, {experts, rows, recipe.hidden}, recipe.gain);
  how.global_halves = false;
  if (how.group_rows == Quantisation::kProjection) how.group_rows = Quantisation::kTensor;
  const QuantisedStack w2 = stack(how, {experts, recipe.hidden, recipe.intermediate}, 1);
  Weights weights = {
      .stacked = {.w13 = w13.matrix,
                  .w2 = w2.matrix,
                  .b13 = bias(recipe.b13, rows),
                  .b2 = bias(recipe.b2, recipe.hidden),
                  .layout = recipe.gate,
                  .format = how.format,
                  .w13_scale = w13.scales,
                  .w2_scale = w2.scales,
                  .w13_zeros = w13.zeros,
                  .w2_zeros = w2.zeros,
                  .w13_global_scale = w13.global_scales,
                  .w2_global_scale = w2.global_scales,
                  .dtype = recipe.dtype,
                  .group_size =
                      FormatTraitsOf(how.format).groups.multiples ? how.group_columns : 0},
      .activation = recipe.activation};
  weights.spec =
      ops::MakeSpec(weights.stacked, ops::MakeActivation(recipe.activation).value()).value();
  for (int64_t e = 0; e < experts; ++e) weights.experts.emplace_back(weights.stacked, e);
  if (how.act_order) {
    std::vector<int64_t> orders;
    for (int64_t e = 0; e < experts; ++e)
      std::ranges::copy(Shuffled(arena, recipe.hidden), std::back_inserter(orders));
    weights.spec.act_order = true;
    weights.column_orders =
        arena.Ints(EXPERTD_I32, {experts, recipe.hidden}, [&](int64_t i) { return orders[i]; });
  }
  return weights;
}

}  // namespace expertd::conformance
