#include "service/checkpoint/layer_kinds.h"

#include <optional>
#include <string>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "service/checkpoint/setting_reader.h"

namespace expertd::service {
namespace {

constexpr int64_t kMaxLayers = 4096;

using Kinds = std::vector<LayerKind>;

template <typename Predicate>
Kinds LayersWhere(int64_t count, Predicate has_experts) {
  Kinds kinds(count);
  for (int64_t i = 0; i < count; ++i) {
    kinds[i] = has_experts(i) ? LayerKind::kScored : LayerKind::kDense;
  }
  return kinds;
}

Kinds LayersIn(int64_t count, const std::vector<int64_t>& listed) {
  return LayersWhere(count, [&](int64_t i) { return absl::c_linear_search(listed, i); });
}

// A list with an entry for each layer. It may go on with those of multi-token prediction.
template <typename T>
bool CoversAll(Config& config, const char* key, const std::optional<std::vector<T>>& list,
               int64_t count) {
  if (!list || std::ssize(*list) >= count) return list.has_value();
  config.Refuse(key, absl::StrCat("must cover all ", count, " layers"));
  return false;
}

Kinds PatternLayers(Config& config) {
  for (const char* key : {"layers_block_type", "layer_types"}) {
    if (const auto types = config.Texts(key)) {
      return LayersWhere(types->size(), [&](int64_t i) { return (*types)[i] == "moe"; });
    }
  }
  const std::string pattern = config.Text("hybrid_override_pattern", "ME*-");
  return LayersWhere(pattern.size(), [&](int64_t i) { return pattern[i] == 'E'; });
}

// A list of numbers, or the same as text: "3,4,5".
std::vector<int64_t> Enumeration(Config& config, const char* key) {
  if (config.IsList(key)) return config.Integers(key).value_or(std::vector<int64_t>());
  std::vector<int64_t> numbers;
  const std::string text = config.Text(key, "");
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(item, &numbers.emplace_back()))
      config.Refuse(key, "must be layer numbers with commas between them");
  }
  return numbers;
}

Kinds ListedLayers(Config& config, const Family& family, int64_t count) {
  const bool has_flags = config.IsList("moe_layer_freq");
  if (!has_flags) config.Integer("moe_layer_freq", 1, 1, 1);
  if (const auto types = config.Texts("mlp_layer_types");
      CoversAll(config, "mlp_layer_types", types, count)) {
    return LayersWhere(count, [&](int64_t i) { return (*types)[i] == "sparse"; });
  }
  if (config.Has("moe_layers_enum")) return LayersIn(count, Enumeration(config, "moe_layers_enum"));
  if (const auto flags = has_flags ? config.Integers("moe_layer_freq") : std::nullopt;
      CoversAll(config, "moe_layer_freq", flags, count)) {
    return LayersWhere(count, [&](int64_t i) { return (*flags)[i] != 0; });
  }
  const int64_t dense = ReadSize(config, family.leading, 0, kMaxLayers);
  return LayersWhere(count, [&](int64_t i) { return i >= dense; });
}

Kinds HashedFirstLayers(Config& config, const Family& family, int64_t count) {
  const auto types = config.Texts("mlp_layer_types");
  const bool listed = CoversAll(config, "mlp_layer_types", types, count);
  const int64_t hashed = ReadSize(config, family.leading, 0, kMaxLayers);
  Kinds kinds(count, LayerKind::kScored);
  for (int64_t i = 0; i < count; ++i) {
    if (listed ? (*types)[i] == "hash_moe" : i < hashed) kinds[i] = LayerKind::kHashed;
  }
  return kinds;
}

// Every step-th layer, counting from 1, but for those in `dense`.
Kinds SteppedLayers(Config& config, const char* step_key, int64_t count,
                    const std::vector<int64_t>& dense) {
  const int64_t step = config.Integer(step_key, 1, 1, kMaxLayers);
  return LayersWhere(
      count, [&](int64_t i) { return (i + 1) % step == 0 && !absl::c_linear_search(dense, i); });
}

Kinds RangeOfLayers(Config& config, int64_t count) {
  const int64_t first = config.Integer("moe_layer_start_index", 1, 0, kMaxLayers);
  const int64_t last = config.Integer("moe_layer_end_index", -1, -1, kMaxLayers);
  const int64_t step = config.Integer("moe_layer_interval", 1, 1, kMaxLayers);
  return LayersWhere(count, [&](int64_t i) {
    return (i + 1) % step == 0 && i >= first && (last == -1 || i <= last);
  });
}

Kinds PeriodicLayers(Config& config, int64_t count) {
  const int64_t period = config.Integer("expert_layer_period", 2, 1, kMaxLayers);
  const int64_t offset = config.Integer("expert_layer_offset", 1, 0, period - 1);
  const bool dense = config.Number("num_experts", 2) == 1;
  return LayersWhere(count, [&](int64_t i) { return !dense && i % period == offset; });
}

}  // namespace

std::vector<LayerKind> ReadLayerKinds(Config& config, const Family& family) {
  const int64_t count = ReadSize(config, family.layers, 1, kMaxLayers);
  switch (family.layer_rule) {
    case LayerRule::kAll:
      // Granite's hybrid family has dense models too.
      return LayersWhere(
          count, [dense = config.Number("num_local_experts", 1) == 0](int64_t) { return !dense; });
    case LayerRule::kIfEnabled:
      return LayersWhere(
          count, [enabled = config.Flag("enable_moe_block", false)](int64_t) { return enabled; });
    case LayerRule::kSparseStep:
      return SteppedLayers(config, "decoder_sparse_step", count,
                           config.Integers("mlp_only_layers").value_or(std::vector<int64_t>()));
    case LayerRule::kListed:
      return ListedLayers(config, family, count);
    case LayerRule::kHashedFirst:
      return HashedFirstLayers(config, family, count);
    case LayerRule::kInterleaved:
      if (const auto listed = config.Integers("moe_layers")) return LayersIn(count, *listed);
      return SteppedLayers(config, "interleave_moe_layer_step", count, {});
    case LayerRule::kPattern:
      return PatternLayers(config);
    case LayerRule::kRange:
      return RangeOfLayers(config, count);
    case LayerRule::kPeriodic:
      return PeriodicLayers(config, count);
  }
  return {};
}

}  // namespace expertd::service
