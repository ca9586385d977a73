#include "service/checkpoint/checkpoint.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/ops/tensor.h"
#include "kernels/ops/weight_format.h"
#include "service/base/status.h"
#include "service/checkpoint/files/folder.h"
#include "service/checkpoint/files/weight_files.h"
#include "service/checkpoint/fingerprint.h"
#include "service/checkpoint/formats/served_matrix.h"

namespace expertd::service {
namespace {

constexpr int32_t kZero = 0;
constexpr float kOne = 1;

uint64_t BytesAs(const ExpertdTensor& tensor, ExpertdDType dtype) {
  return Present(tensor) ? ops::ElementCount(tensor) * ElementBytes(dtype) : 0;
}

// router * (norm(x) * scale / sqrt(H)) is this matrix times norm(x).
ExpertdTensor FoldNorm(const StoredLayer& layer, Converter& converter) {
  const ExpertdTensor router = converter.Copy(layer.router, EXPERTD_F32);
  const auto* const scale = static_cast<float*>(converter.As(layer.router_norm, EXPERTD_F32).data);
  auto* const weights = static_cast<float*>(router.data);
  const int64_t hidden = router.shape[1];
  const double root = std::sqrt(hidden);
  for (int64_t e = 0; e < router.shape[0]; ++e) {
    for (int64_t h = 0; h < hidden; ++h) weights[e * hidden + h] *= scale[h] / root;
  }
  return router;
}

// The dtype that tells what the checkpoint's activations are.
ExpertdDType StoredDType(const StoredLayer& layer) {
  const StoredMatrix& up = layer.routed.front().up;
  const FormatTraits& format = up.encoding.traits();
  if (!format.quantised()) return up.values.dtype;
  if (format.scales == ScaleEncoding::kActivation) return up.scales.dtype;
  return format.takes_f16 ? layer.router.dtype : EXPERTD_BF16;
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& dir, ExpertdDType dtype, Shard shard,
                                            const std::filesystem::path& root) {
  EXPERTD_ASSIGN_OR_RETURN(const ModelFolder folder, FindModelFolder(dir));
  Checkpoint checkpoint;
  checkpoint.name_ = folder.name;
  checkpoint.shard_ = shard;
  checkpoint.files_.KeepInside(root);
  const absl::Status status = checkpoint.Validate(folder.path, dtype);
  EXPERTD_RETURN_IF_ERROR(checkpoint.CheckUnchanged());  // A change would explain any other fault.
  EXPERTD_RETURN_IF_ERROR(status);
  return checkpoint;
}

absl::Status Checkpoint::Validate(const std::filesystem::path& folder, ExpertdDType dtype) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string_view config, files_.Add(folder / "config.json"));
  EXPERTD_ASSIGN_OR_RETURN(settings_, ReadSettings(folder / "config.json"));
  if (shard_.count > settings_.experts) {
    return absl::InvalidArgumentError(absl::StrCat("--shard names ", shard_.count,
                                                   " shards, but a layer has only ",
                                                   settings_.experts, " experts"));
  }
  EXPERTD_ASSIGN_OR_RETURN(const StoredTensors tensors, OpenWeights(folder, config, files_));
  auto layers = FindLayers(settings_, tensors);
  if (!layers.ok()) {
    return absl::Status(layers.status().code(),
                        absl::StrCat(folder.string(), ": ", layers.status().message()));
  }
  layers_ = *std::move(layers);

  const StoredLayer& first = layers_.begin()->second;
  const bool stored_as_f16 = StoredDType(first) == EXPERTD_F16;
  dtype_ = dtype != EXPERTD_ABSENT ? dtype : stored_as_f16 ? EXPERTD_F16 : EXPERTD_BF16;
  Converter converter;
  EXPERTD_RETURN_IF_ERROR(ops::Check(ReadLayer(first, converter)));
  // The others differ from it only in their experts' formats.
  for (const auto& [number, layer] : layers_) {
    for (const auto* experts : {&layer.routed, &layer.shared}) {
      if (!experts->empty()) EXPERTD_RETURN_IF_ERROR(ops::Check(Spec(*experts)));
    }
  }
  return absl::OkStatus();
}

ExpertdExpertsSpec Checkpoint::Spec(absl::Span<const StoredExpert> experts) const {
  if (experts.empty()) return {};
  const StoredExpert& first = experts.front();
  const Encoding& encoding = first.up.encoding;
  return {.experts = std::ssize(experts),
          .hidden = first.up.columns(),
          .intermediate = first.up.rows(),
          .dtype = dtype_,
          .gated = Present(first.gate.values),
          .biased = Present(first.up_bias),
          .activation = settings_.activation,
          .format = encoding.format,
          .group_rows = encoding.group_rows,
          .group_columns = encoding.group_columns,
          .zero_points = encoding.zero_points};
}

// A router is never rounded: that would change which experts it picks.
ExpertdDType Checkpoint::ExactDType(const ExpertdTensor& router) const {
  return router.dtype == dtype_ ? dtype_ : EXPERTD_F32;
}

absl::Span<const StoredExpert> Checkpoint::Routed(const StoredLayer& layer) const {
  const int64_t begin = shard_.Begin(settings_.experts);
  return absl::MakeSpan(layer.routed).subspan(begin, shard_.End(settings_.experts) - begin);
}

uint64_t Checkpoint::Bytes() const {
  uint64_t bytes = 0;
  for (const auto& [number, layer] : layers_) bytes += LayerBytes(layer);
  return bytes;
}

uint64_t Checkpoint::LayerBytes(const StoredLayer& layer) const {
  uint64_t bytes = 0;
  const auto add = [&](ExpertdDType dtype, std::initializer_list<ExpertdTensor> tensors) {
    for (const ExpertdTensor& tensor : tensors) bytes += BytesAs(tensor, dtype);
  };
  add(Present(layer.router_norm) ? EXPERTD_F32 : ExactDType(layer.router), {layer.router});
  add(dtype_, {layer.latent_in, layer.latent_out});
  add(EXPERTD_F32, {layer.router_bias, layer.selection_bias, layer.expert_scale});
  add(ExactDType(layer.shared_gate), {layer.shared_gate});
  return bytes + ops::ExpertsBytes(Spec(Routed(layer))) + ops::ExpertsBytes(Spec(layer.shared));
}

ops::Layer Checkpoint::ReadLayer(const StoredLayer& layer, Converter& converter) const {
  ops::Layer view = {.router = Present(layer.router_norm)
                                   ? FoldNorm(layer, converter)
                                   : converter.As(layer.router, ExactDType(layer.router)),
                     .router_bias = converter.As(layer.router_bias, EXPERTD_F32),
                     .rms_epsilon = settings_.rms_epsilon,
                     .routing = settings_.routing,
                     .top_k = settings_.top_k,
                     .routed = {.spec = Spec(Routed(layer))},
                     .first_expert = shard_.Begin(settings_.experts),
                     .weight_on_input = settings_.family->router.weight_on_input,
                     .shared = {.spec = Spec(layer.shared)},
                     .shared_gate = converter.As(layer.shared_gate, ExactDType(layer.shared_gate)),
                     .zero = ops::DenseView(&kZero, EXPERTD_I32, {1}),
                     .one = ops::DenseView(&kOne, EXPERTD_F32, {1}),
                     .latent_in = converter.As(layer.latent_in, dtype_),
                     .latent_out = converter.As(layer.latent_out, dtype_)};
  view.routing.bias = converter.As(layer.selection_bias, EXPERTD_F32);
  view.routing.expert_scale = converter.As(layer.expert_scale, EXPERTD_F32);
  return view;
}

ExpertdExpertSource Checkpoint::ReadExpert(const StoredExpert& stored, Converter& converter) const {
  const ExpertdExpertsSpec spec = Spec({&stored, 1});
  const auto serve = [&](const StoredMatrix& matrix, const ExpertdTensor& bias) {
    ExpertdMatrixSource source = ServeMatrix(matrix, spec, converter);
    source.bias = converter.As(bias, EXPERTD_F32);
    return source;
  };
  return {serve(stored.gate, stored.gate_bias), serve(stored.up, stored.up_bias),
          serve(stored.down, stored.down_bias)};
}

void Checkpoint::Evict(const StoredLayer& layer) const {
  for (const std::string_view piece : layer.pieces) files_.Evict(piece);
}

void Checkpoint::Evict(const StoredExpert& stored) const {
  for (const StoredMatrix* matrix : {&stored.gate, &stored.up, &stored.down}) {
    for (const ExpertdTensor& view : {matrix->values, matrix->scales, matrix->zeros}) {
      if (!Present(view)) continue;
      files_.Evict({static_cast<char*>(view.data), ops::ByteSpan("", view).value_or(0)});
    }
  }
}

absl::StatusOr<std::string> Checkpoint::Fingerprint() const {
  std::string fingerprint = service::Fingerprint(settings_, layers_, files_);
  EXPERTD_RETURN_IF_ERROR(CheckUnchanged());
  return fingerprint;
}

}  // namespace expertd::service
