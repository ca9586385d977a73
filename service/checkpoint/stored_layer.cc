#include "service/checkpoint/stored_layer.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/checkpoint/formats/matrix_finder.h"

namespace expertd::service {
namespace {

// What precedes the layer's number: in a causal model, in the kinds of multimodal wrapper, in
// Nemotron and DBRX, and in these saved without their head.
constexpr const char* kRoots[] = {"model.layers.",
                                  "model.language_model.layers.",
                                  "language_model.model.layers.",
                                  "model.llm.layers.",
                                  "thinker.model.layers.",
                                  "backbone.layers.",
                                  "transformer.blocks.",
                                  "layers.",
                                  "language_model.layers.",
                                  "blocks."};

// The same for the layers of multi-token prediction, where they are numbered from 0. Other
// checkpoints have them after the last layer.
constexpr const char* kMtpRoots[] = {"mtp.layers.", "model.mtp.layers.",
                                     "language_model.model.mtp.layers.", "model.mtp_layers.",
                                     "mtp."};
// What may follow the number of such a layer.
constexpr const char* kMtpWrappers[] = {"", "transformer_layer.", "mtp_block."};
constexpr int64_t kMaxMtpLayers = 64;

struct MlpNames {
  const char* gate;
  const char* up;
  const char* down;
};

// The spellings of one expert's matrices. Without `gate`, `up` holds both.
constexpr MlpNames kProjections = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"};
constexpr MlpNames kNumbered = {"w1.weight", "w3.weight", "w2.weight"};
// transformers saves some shared experts so, by a renaming that is meant for attention.
constexpr MlpNames kLinearGate = {"linear_gate.weight", "up_proj.weight", "down_proj.weight"};
constexpr MlpNames kFused = {nullptr, "gate_up_proj.weight", "down_proj.weight"};

struct BlockPlace {
  std::string layer;  // Such as "model.layers.3."
  std::string block;  // Such as "mlp."
};

// Where the layer's MoE block is, if it has a router under one of `prefixes`.
std::optional<BlockPlace> FindBlock(const TensorNames& names, const StoredTensors& tensors,
                                    const Names& prefixes) {
  for (const std::string& layer : prefixes) {
    for (const std::string& block : names.block) {
      for (const std::string& router : names.router) {
        if (HasMatrices(BlockReader(tensors, layer), block + router))
          return BlockPlace{layer, block};
      }
    }
  }
  return std::nullopt;
}

Names LayerPrefixes(int64_t number) {
  Names prefixes;
  for (const char* root : kRoots) prefixes.push_back(absl::StrCat(root, number, "."));
  return prefixes;
}

class LayerFinder {
 public:
  LayerFinder(const MoeSettings& settings, const StoredTensors& tensors, const BlockPlace& place,
              int64_t number, LayerKind kind)
      : settings_(settings),
        family_(*settings.family),
        names_(family_.names),
        reader_(tensors, place.layer),
        block_(place.block),
        number_(number),
        kind_(kind),
        width_(settings.latent != 0 ? settings.latent : settings.hidden) {}

  absl::StatusOr<StoredLayer> Find(RoutedExperts routed) && {
    if (family_.router.in_frontend) {
      SampleRouter();
    } else {
      TakeRouter();
    }
    if (routed == RoutedExperts::kRequired) {
      TakeRouted();
    } else {
      SkipRouted();
    }
    TakeShared();
    if (settings_.latent != 0) {
      layer_.latent_in = Matrix(names_.latent_in, {width_, settings_.hidden});
      layer_.latent_out = Matrix(names_.latent_out, {settings_.hidden, width_});
      if (settings_.latent_epsilon > 0) layer_.latent_norm = Take(names_.latent_norm, {width_});
    }
    if (names_.frontends != nullptr) reader_.Skip(In(names_.frontends));
    for (const std::string& part : OwnedParts()) reader_.RefuseLeftovers(part);
    EXPERTD_RETURN_IF_ERROR(reader_.status());
    layer_.pieces = reader_.Pieces();
    return std::move(layer_);
  }

 private:
  // A name of TensorNames, from the layer's prefix on.
  std::string In(absl::string_view name) const {
    return absl::ConsumePrefix(&name, "../") ? std::string(name) : absl::StrCat(block_, name);
  }

  // `module` ends in a dot, which '/' follows.
  bool HasModule(const std::string& module) const {
    return reader_.HasNameBetween(module, module.substr(0, module.size() - 1) + "/");
  }

  // Where a tensor without a use would change the result.
  Names OwnedParts() const {
    if (family_.router.in_frontend) return {In("experts.")};
    // Without a block of their own, router and experts lie beside the layer's other parts.
    Names parts = block_.empty() ? Names{"experts.", "router."} : Names{block_};
    if (settings_.shared_intermediate != 0) parts.push_back(In(names_.shared.front()));
    return parts;
  }

  // The spelling that this checkpoint uses, or else the first.
  const char* Spelling(const Names& names) const {
    const auto used = absl::c_find_if(
        names, [&](const std::string& name) { return HasMatrices(reader_, In(name)); });
    return (used != names.end() ? *used : names.front()).c_str();
  }

  // A tensor that is never quantised. Absent for a null name.
  ExpertdTensor Take(const char* name, ops::Dims shape) {
    if (name == nullptr) return {};
    const ExpertdTensor view = reader_.Take(In(name), kFloatDTypes, shape);
    reader_.Sample(view, 1);
    return view;
  }

  std::vector<StoredMatrix> Matrices(const std::string& name, const MatrixLayout& layout) {
    return TakeMatrices(reader_, settings_.schemes, name, layout);
  }

  // Absent for a null name.
  StoredMatrix Matrix(const char* name, const MatrixLayout& layout) {
    return name == nullptr ? StoredMatrix{} : Matrices(In(name), layout).front();
  }

  // The frontend's router only goes into the fingerprint, so it may have any number of rows.
  void SampleRouter() {
    const char* const name = Spelling(names_.router);
    const StoredTensor* const plain = reader_.Find(In(name));
    const bool sized = plain != nullptr && !plain->shape.empty();
    layer_.router =
        Matrix(name, {sized ? plain->shape.front() : settings_.experts, settings_.hidden});
  }

  void TakeRouter() {
    const int64_t experts = settings_.experts;
    layer_.router = Matrix(Spelling(names_.router), {experts, settings_.hidden});
    layer_.router_bias = Take(names_.router_bias, {experts});
    if (kind_ == LayerKind::kHashed) {
      layer_.token_table =
          reader_.Take(In("gate.tid2eid"), {"I64", "I32"}, {settings_.vocabulary, settings_.top_k});
      reader_.Sample(layer_.token_table, 1);
    } else if (settings_.selection_bias) {
      const char* const name = Spelling(names_.selection_bias);
      const StoredTensor* const bias = reader_.Find(In(name));
      layer_.selection_bias = bias != nullptr && bias->shape.size() == 2
                                  ? ops::Select(Take(name, {1, experts}), 0)
                                  : Take(name, {experts});
    }
    layer_.router_norm = Take(names_.router_norm, {settings_.hidden});
    layer_.expert_scale = Take(names_.expert_scale, {experts});
  }

  void SkipRouted() {
    reader_.SkipModule(In("experts."));
    for (const Stack& stack : names_.stacks) {
      for (const char* name : {stack.gate, stack.up, stack.down}) {
        if (name != nullptr) reader_.SkipModule(In(absl::StripSuffix(name, "weight")));
      }
    }
    Take(names_.output_bias, {width_});
  }

  void TakeRouted() {
    // ':' follows '9', so between these lie the names that go on with an expert's number.
    if (names_.b13 != nullptr || !reader_.HasNameBetween(In("experts.0"), In("experts.:"))) {
      TakeStacked();
    } else {
      Names experts;
      for (int64_t e = 0; e < settings_.experts + settings_.identity_experts; ++e) {
        experts.push_back(In(absl::StrCat("experts.", e, ".")));
      }
      // transformers saves a gate and an up, which nothing reads, for each identity expert.
      for (; std::ssize(experts) > settings_.experts; experts.pop_back()) {
        reader_.Skip(experts.back() + kProjections.gate);
        reader_.Skip(experts.back() + kProjections.up);
      }
      layer_.routed = TakeMlps(experts, width_, settings_.intermediate);
    }
    const ExpertdTensor output_bias = Take(names_.output_bias, {width_});
    for (StoredExpert& expert : layer_.routed) {
      expert.activation = settings_.ActivationOf(number_, /*shared=*/false);
      if (Present(output_bias)) AddToEach(output_bias, expert);
    }
  }

  // A token's weights sum to 1, so a bias in each expert is one bias of the layer.
  void AddToEach(const ExpertdTensor& output_bias, StoredExpert& expert) const {
    static constexpr float kZero = 0;
    ExpertdTensor zeros = ops::DenseView(&kZero, EXPERTD_F32, {settings_.intermediate});
    zeros.strides[0] = 0;
    expert.gate_bias = expert.up_bias = zeros;
    expert.down_bias = output_bias;
  }

  void TakeShared() {
    if (settings_.shared_intermediate == 0) {
      // It would weight nothing.
      if (names_.shared_gate != nullptr) reader_.Skip(In(names_.shared_gate));
      return;
    }
    const auto used = absl::c_find_if(names_.shared,
                                      [&](const std::string& name) { return HasModule(In(name)); });
    layer_.shared = TakeMlps({In(used != names_.shared.end() ? *used : names_.shared.front())},
                             settings_.hidden, settings_.shared_intermediate);
    layer_.shared.front().activation = settings_.ActivationOf(number_, /*shared=*/true);
    layer_.shared_gate = Matrix(names_.shared_gate, {1, settings_.hidden});
  }

  const MlpNames& SpellingOf(const Names& mlps) const {
    const auto any_has = [&](const char* part) {
      return absl::c_any_of(mlps, [&](const std::string& mlp) { return HasModule(mlp + part); });
    };
    if (any_has("w2.")) return kNumbered;
    if (any_has("linear_gate.")) return kLinearGate;
    return any_has("gate_up_proj.") && family_.expert.gated ? kFused : kProjections;
  }

  std::vector<StoredExpert> TakeMlps(const Names& mlps, int64_t width, int64_t inner) {
    const MlpNames& names = SpellingOf(mlps);
    std::vector<StoredExpert> experts(mlps.size());
    for (size_t i = 0; i < mlps.size(); ++i) {
      const int64_t parts = names.gate == nullptr ? 2 : 1;
      if (parts == 1 && family_.expert.gated) {
        experts[i].gate = Matrices(mlps[i] + names.gate, {inner, width}).front();
      }
      const auto up =
          Matrices(mlps[i] + names.up, {.rows = inner, .columns = width, .parts = parts});
      if (parts == 2) experts[i].gate = up.front();
      experts[i].up = up.back();
    }
    for (size_t i = 0; i < mlps.size(); ++i) {
      experts[i].down = Matrices(mlps[i] + names.down, {width, inner}).front();
    }
    return experts;
  }

  // Gate and up may be square together, or down may be, but never both.
  bool IsTransposed(const Stack& stack) const {
    if (stack.order != Stack::Order::kEither) return stack.order == Stack::Order::kTransposed;
    const int64_t inner = settings_.intermediate;
    const bool by_down = inner != width_;
    const StoredTensor* const tensor = reader_.Find(In(by_down ? stack.down : stack.up));
    if (tensor == nullptr || tensor->shape.size() != 3) return false;
    const int64_t inputs = by_down ? inner : width_;
    const bool nibbles = 2 * tensor->shape[1] == inputs && (!by_down || tensor->shape[2] == width_);
    return tensor->shape[1] == inputs || nibbles;
  }

  // With the unread matrices of identity experts, if the tensor has those.
  int64_t StackHeight(const char* name) const {
    const int64_t all = settings_.experts + settings_.identity_experts;
    const StoredTensor* const tensor = reader_.Find(In(name));
    return tensor != nullptr && !tensor->shape.empty() && tensor->shape[0] == all
               ? all
               : settings_.experts;
  }

  // Each expert's I rows of a plain [E * I, H] tensor.
  std::vector<StoredMatrix> TakeFlat(const char* name, bool transposed) {
    const int64_t inner = settings_.intermediate;
    const ExpertdTensor all =
        reader_.Take(In(name), kFloatDTypes, {settings_.experts * inner, width_});
    reader_.Sample(all, settings_.experts);
    std::vector<StoredMatrix> matrices(settings_.experts);
    for (int64_t e = 0; e < settings_.experts && Present(all); ++e) {
      ExpertdTensor values = ops::Slice(all, e * inner, inner);
      if (transposed) {
        std::swap(values.shape[0], values.shape[1]);
        std::swap(values.strides[0], values.strides[1]);
      }
      matrices[e] = {.name = reader_.FullName(In(name)),
                     .rows = values.shape[0],
                     .columns = values.shape[1],
                     .values = values};
    }
    return matrices;
  }

  void TakeStacked() {
    const auto used = absl::c_find_if(
        names_.stacks, [&](const Stack& stack) { return HasMatrices(reader_, In(stack.up)); });
    const Stack& stack = used != names_.stacks.end() ? *used : names_.stacks.front();
    const int64_t experts = settings_.experts;
    const int64_t inner = settings_.intermediate;
    const int64_t parts = family_.expert.gated && stack.gate == nullptr ? 2 : 1;
    const auto take = [&](const char* name, bool down) {
      if (name == nullptr) return std::vector<StoredMatrix>(experts);
      if (stack.order == Stack::Order::kFlat) return TakeFlat(name, down);
      return Matrices(In(name), {.rows = down ? width_ : inner,
                                 .columns = down ? inner : width_,
                                 .experts = StackHeight(name),
                                 .parts = down ? 1 : parts,
                                 .interleaved = !down && stack.interleaved,
                                 .transposed = IsTransposed(stack)});
    };
    const auto gates = take(stack.gate, false);
    const auto ups = take(stack.up, false);
    const auto downs = take(stack.down, true);
    const ExpertdTensor b13 = Take(names_.b13, {experts, parts * inner});
    const ExpertdTensor b2 = Take(names_.b2, {experts, width_});
    if (!reader_.status().ok()) return;
    for (int64_t e = 0; e < experts; ++e) {
      const auto bias = [&](int64_t part) {
        return stack.interleaved ? ops::Slice(ops::Select(b13, e), part, inner, parts)
                                 : ops::Slice(ops::Select(b13, e), part * inner, inner);
      };
      layer_.routed.push_back({.gate = parts == 2 ? ups[e * parts] : gates[e],
                               .up = ups[e * parts + parts - 1],
                               .down = downs[e],
                               .gate_bias = parts == 2 ? bias(0) : ExpertdTensor{},
                               .up_bias = bias(parts - 1),
                               .down_bias = ops::Select(b2, e)});
    }
  }

  const MoeSettings& settings_;
  const Family& family_;
  const TensorNames& names_;
  BlockReader reader_;  // Its names follow the layer's prefix.
  const std::string block_;
  const int64_t number_;
  const LayerKind kind_;
  const int64_t width_;  // Of the routed experts' input and output.
  StoredLayer layer_ = {};
};

}  // namespace

absl::StatusOr<std::map<int64_t, StoredLayer>> FindLayers(const MoeSettings& settings,
                                                          const StoredTensors& tensors,
                                                          RoutedExperts routed) {
  const TensorNames& names = settings.family->names;
  std::map<int64_t, StoredLayer> layers;
  for (int64_t i = 0; i < std::ssize(settings.layers); ++i) {
    const std::optional<BlockPlace> place = FindBlock(names, tensors, LayerPrefixes(i));
    const LayerKind kind = settings.layers[i];
    if (place && kind != LayerKind::kDense) {
      EXPERTD_ASSIGN_OR_RETURN(layers[i],
                               LayerFinder(settings, tensors, *place, i, kind).Find(routed));
    } else if (place) {
      return absl::InvalidArgumentError(absl::StrCat(place->layer, place->block,
                                                     "* has a router, but config.json says layer ",
                                                     i, " is dense"));
    } else if (kind != LayerKind::kDense) {
      return absl::InvalidArgumentError(
          absl::StrCat("config.json says layer ", i, " has experts, but tensor *layers.", i, ".",
                       names.block.front(), names.router.front(), " is missing"));
    }
  }
  return layers;
}

absl::StatusOr<std::map<int64_t, StoredLayer>> FindMtpLayers(const MoeSettings& settings,
                                                             const StoredTensors& tensors,
                                                             RoutedExperts routed) {
  std::map<int64_t, StoredLayer> layers;
  // Configs give their count under many keys, and often keep it when the tensors are dropped.
  for (int64_t i = 0; i < kMaxMtpLayers; ++i) {
    const int64_t number = std::ssize(settings.layers) + i;
    Names prefixes = LayerPrefixes(number);
    for (const char* root : kMtpRoots) {
      for (const char* wrapper : kMtpWrappers) {
        prefixes.push_back(absl::StrCat(root, i, ".", wrapper));
      }
    }
    if (const auto place = FindBlock(settings.family->names, tensors, prefixes)) {
      EXPERTD_ASSIGN_OR_RETURN(
          layers[number],
          LayerFinder(settings, tensors, *place, number, LayerKind::kScored).Find(routed));
    }
  }
  if (!layers.empty()) return layers;
  return absl::InvalidArgumentError(
      "it has no multi-token prediction layer with experts, so leave it out of --mtp_model");
}

}  // namespace expertd::service
