#include "service/checkpoint/stored_layer.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/checkpoint/formats/matrix_finder.h"

namespace expertd::service {
namespace {

// What precedes the layer's number: in a causal model, in the two kinds of multimodal wrapper, in
// Nemotron, and in each of these saved without its head.
constexpr const char* kRoots[] = {"model.layers.",
                                  "model.language_model.layers.",
                                  "language_model.model.layers.",
                                  "backbone.layers.",
                                  "layers.",
                                  "language_model.layers."};

// The prefix of the layer's MoE block, if it has a router.
std::optional<std::string> FindBlock(const TensorNames& names, const StoredTensors& tensors,
                                     int64_t layer) {
  for (const char* root : kRoots) {
    for (const std::string& block : names.block) {
      std::string prefix = absl::StrCat(root, layer, ".", block);
      for (const std::string& router : names.router) {
        if (tensors.contains(prefix + router)) return prefix;
      }
    }
  }
  return std::nullopt;
}

class LayerFinder {
 public:
  LayerFinder(const MoeSettings& settings, const StoredTensors& tensors, std::string prefix)
      : settings_(settings),
        names_(settings.family->names),
        block_(tensors, std::move(prefix)),
        width_(settings.latent != 0 ? settings.latent : settings.hidden) {}

  absl::StatusOr<StoredLayer> Find() && {
    TakeRouter();
    if (IsStacked()) {
      TakeStacked();
    } else {
      Names experts;
      for (int64_t e = 0; e < settings_.experts; ++e) {
        experts.push_back(absl::StrCat("experts.", e, "."));
      }
      layer_.routed = TakeMlps(experts, width_, settings_.intermediate);
    }
    if (settings_.shared_intermediate != 0) {
      layer_.shared = TakeMlps({names_.shared}, settings_.hidden, settings_.shared_intermediate);
      layer_.shared_gate = Take(names_.shared_gate, {1, settings_.hidden});
    } else if (names_.shared_gate != nullptr) {
      block_.Skip(names_.shared_gate);  // It would weight nothing.
    }
    if (settings_.latent != 0) {
      layer_.latent_in = TakeMatrix("fc1_latent_proj.weight", {width_, settings_.hidden});
      layer_.latent_out = TakeMatrix("fc2_latent_proj.weight", {settings_.hidden, width_});
    }
    // Without a block of their own, router and experts lie beside the layer's other parts.
    const Names owned = names_.block.front().empty() ? Names{"experts.", "router."} : Names{""};
    for (const std::string& part : owned) block_.RefuseLeftovers(part);
    EXPERTD_RETURN_IF_ERROR(block_.status());
    layer_.pieces = block_.Pieces();
    return std::move(layer_);
  }

 private:
  // The spelling that this checkpoint uses, or else the first.
  const char* Spelling(const Names& names) const {
    for (const std::string& name : names) {
      if (HasMatrices(block_, name)) return name.c_str();
    }
    return names.front().c_str();
  }

  // A tensor that is never quantised. Absent for a null name.
  ExpertdTensor Take(const char* name, ops::Dims shape) {
    if (name == nullptr) return {};
    const ExpertdTensor view = block_.Take(name, kFloatDTypes, shape);
    block_.Sample(view, 1);
    return view;
  }

  StoredMatrix TakeMatrix(const std::string& name, const MatrixLayout& layout) {
    return TakeMatrices(block_, settings_.schemes, name, layout).front();
  }

  void TakeRouter() {
    const int64_t experts = settings_.experts;
    layer_.router = Take(Spelling(names_.router), {experts, settings_.hidden});
    layer_.router_bias = Take(names_.router_bias, {experts});
    if (settings_.selection_bias) {
      layer_.selection_bias = Take("gate.e_score_correction_bias", {experts});
    }
    layer_.router_norm = Take(names_.router_norm, {settings_.hidden});
    layer_.expert_scale = Take(names_.expert_scale, {experts});
  }

  std::vector<StoredExpert> TakeMlps(const Names& mlps, int64_t width, int64_t inner) {
    const auto take = [&](size_t i, const char* name, const MatrixLayout& layout) {
      if (name == nullptr) return StoredMatrix{};
      return TakeMatrices(block_, settings_.schemes, mlps[i] + name, layout).front();
    };
    std::vector<StoredExpert> experts(mlps.size());
    for (size_t i = 0; i < mlps.size(); ++i) {
      experts[i].gate = take(i, names_.mlp.gate, {inner, width});
      experts[i].up = take(i, names_.mlp.up, {inner, width});
    }
    for (size_t i = 0; i < mlps.size(); ++i) {
      experts[i].down = take(i, names_.mlp.down, {width, inner});
    }
    return experts;
  }

  bool IsStacked() const {
    // ':' follows '9', so between these lie the names that go on with an expert's number.
    return names_.b13 != nullptr || !block_.HasNameBetween("experts.0", "experts.:");
  }

  void TakeStacked() {
    const ExpertTraits& traits = settings_.family->expert;
    const int64_t experts = settings_.experts;
    const int64_t inner = settings_.intermediate;
    const int64_t parts = traits.layout == ops::GateLayout::kNoGate ? 1 : 2;
    const bool interleaved = traits.layout == ops::GateLayout::kInterleaved;
    const auto w13 = TakeMatrices(block_, settings_.schemes, Spelling(names_.w13),
                                  {.rows = inner,
                                   .columns = width_,
                                   .experts = experts,
                                   .parts = parts,
                                   .interleaved = interleaved,
                                   .transposed = traits.transposed});
    const auto w2 = TakeMatrices(
        block_, settings_.schemes, Spelling(names_.w2),
        {.rows = width_, .columns = inner, .experts = experts, .transposed = traits.transposed});
    const ExpertdTensor b13 = Take(names_.b13, {experts, parts * inner});
    const ExpertdTensor b2 = Take(names_.b2, {experts, width_});
    if (!block_.status().ok()) return;
    for (int64_t e = 0; e < experts; ++e) {
      const auto bias = [&](int64_t part) {
        return interleaved ? ops::Slice(ops::Select(b13, e), part, inner, parts)
                           : ops::Slice(ops::Select(b13, e), part * inner, inner);
      };
      layer_.routed.push_back({.gate = parts == 2 ? w13[e * parts] : StoredMatrix{},
                               .up = w13[e * parts + parts - 1],
                               .down = w2[e],
                               .gate_bias = parts == 2 ? bias(0) : ExpertdTensor{},
                               .up_bias = bias(parts - 1),
                               .down_bias = ops::Select(b2, e)});
    }
  }

  const MoeSettings& settings_;
  const TensorNames& names_;
  BlockReader block_;
  const int64_t width_;  // Of the routed experts' input and output.
  StoredLayer layer_ = {};
};

}  // namespace

absl::StatusOr<std::map<int64_t, StoredLayer>> FindLayers(const MoeSettings& settings,
                                                          const StoredTensors& tensors) {
  const TensorNames& names = settings.family->names;
  std::map<int64_t, StoredLayer> layers;
  // Layers past the config's last, which serve multi-token prediction, are left alone.
  for (int64_t i = 0; i < std::ssize(settings.has_experts); ++i) {
    const std::optional<std::string> block = FindBlock(names, tensors, i);
    if (block && settings.has_experts[i]) {
      EXPERTD_ASSIGN_OR_RETURN(layers[i], LayerFinder(settings, tensors, *block).Find());
    } else if (block) {
      return absl::InvalidArgumentError(
          absl::StrCat(*block, "* has a router, but config.json says layer ", i, " is dense"));
    } else if (settings.has_experts[i]) {
      return absl::InvalidArgumentError(
          absl::StrCat("config.json says layer ", i, " has experts, but tensor *layers.", i, ".",
                       names.block.front(), names.router.front(), " is missing"));
    }
  }
  return layers;
}

}  // namespace expertd::service
