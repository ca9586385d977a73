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
#include "service/checkpoint/formats/dequantise.h"

namespace expertd::service {
namespace {

constexpr int32_t kZero = 0;

uint64_t BytesAs(const ExpertdTensor& tensor, ExpertdDType dtype) {
  return Present(tensor) ? ops::ElementCount(tensor) * ElementBytes(dtype) : 0;
}

// router * (norm(x) * scale / sqrt(H)) is this matrix times norm(x).
ExpertdTensor FoldNorm(const StoredLayer& layer, Converter& converter) {
  const ExpertdTensor router =
      converter.Copy(Dequantise(layer.router, EXPERTD_F32, converter), EXPERTD_F32);
  const auto* const scale = static_cast<float*>(converter.As(layer.router_norm, EXPERTD_F32).data);
  auto* const weights = static_cast<float*>(router.data);
  const int64_t hidden = router.shape[1];
  const double root = std::sqrt(hidden);
  for (int64_t e = 0; e < router.shape[0]; ++e) {
    for (int64_t h = 0; h < hidden; ++h) weights[e * hidden + h] *= scale[h] / root;
  }
  return router;
}

// With a norm, latent_out * (norm(y) * scale) is this matrix times norm(y). Rounding it takes the
// place of rounding the normalised y.
ExpertdTensor ReadLatentOut(const StoredLayer& layer, ExpertdDType dtype, Converter& converter) {
  if (!Present(layer.latent_norm)) return Dequantise(layer.latent_out, dtype, converter);
  const ExpertdTensor matrix =
      converter.Copy(Dequantise(layer.latent_out, EXPERTD_F32, converter), EXPERTD_F32);
  const auto* const scale = static_cast<float*>(converter.As(layer.latent_norm, EXPERTD_F32).data);
  auto* const weights = static_cast<float*>(matrix.data);
  const int64_t latent = matrix.shape[1];
  for (int64_t h = 0; h < matrix.shape[0]; ++h) {
    for (int64_t l = 0; l < latent; ++l) weights[h * latent + l] *= scale[l];
  }
  return converter.As(matrix, dtype);
}

// As i32. Its ids are checked here, so that a call can fail only on its own.
ExpertdTensor ReadTokenTable(const ExpertdTensor& stored, int64_t experts, Converter& converter) {
  if (!Present(stored)) return stored;
  const ExpertdTensor table = converter.Allocate(EXPERTD_I32, ops::Shape(stored));
  for (int64_t i = 0; i < stored.shape[0] * stored.shape[1]; ++i) {
    const int64_t id = IntegerAt(stored, i);
    if (id < 0 || id >= experts) {
      converter.Add(
          absl::InvalidArgumentError(absl::StrCat("tid2eid", ops::PositionText(stored, i), " is ",
                                                  id, ", but there are ", experts, " experts")));
      break;
    }
    static_cast<int32_t*>(table.data)[i] = static_cast<int32_t>(id);
  }
  return table;
}

// The dtype that tells what the checkpoint's activations are.
ExpertdDType StoredDType(const StoredLayer& layer) {
  const StoredMatrix& up = layer.routed.front().up;
  const FormatTraits& format = up.encoding.traits();
  if (!format.quantised()) return up.values.dtype;
  // GPTQ's and AWQ's scales are f16 whatever the model is.
  if (format.scales == ScaleEncoding::kActivation && up.packing == Packing::kOther)
    return up.scales.dtype;
  return format.takes_f16 ? layer.router.values.dtype : EXPERTD_BF16;
}

// A quantisation setting that is not supported is the likely cause of a tensor's fault. The message
// starts with that setting's file only if no quantised tensor at all could be read. The Python
// package relies on this to refuse a model before it downloads the weights.
absl::Status Explain(const std::filesystem::path& folder, const absl::Status& fault,
                     const Schemes& schemes) {
  constexpr char kAdvice[] =
      ". Use a checkpoint in a supported format, or an unquantised one with --quantize";
  const std::string text = absl::StrCat(folder.string(), ": ", fault.message());
  const absl::string_view setting = schemes.unsupported.message();
  absl::Status explained(fault.code(), text);
  if (!schemes.unsupported.ok()) {
    explained = absl::InvalidArgumentError(
        schemes.supported.empty() ? absl::StrCat(setting, kAdvice, ". Without that setting: ", text)
                                  : absl::StrCat(text, ". The cause may be ", setting, kAdvice));
  }
  fault.ForEachPayload(
      [&](auto key, const absl::Cord& value) { explained.SetPayload(key, value); });
  return explained;
}

uint64_t DenseBytes(const StoredTensors& tensors, const std::map<int64_t, StoredLayer>& layers) {
  uint64_t all = 0, routed = 0;
  for (const auto& [name, tensor] : tensors) all += tensor.bytes.size();
  const auto bytes = [](const ExpertdTensor& view) -> uint64_t {
    return Present(view) ? ops::ElementCount(view) * ElementBytes(view.dtype) : 0;
  };
  for (const auto& [number, layer] : layers) {
    for (const StoredExpert& expert : layer.routed) {
      for (const StoredMatrix* matrix : {&expert.gate, &expert.up, &expert.down})
        routed += bytes(matrix->values) + bytes(matrix->scales);
    }
  }
  return all - std::min(all, routed);
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& dir, ExpertdDType dtype, Shard shard,
                                            const std::filesystem::path& root,
                                            ExpertdWeightFormat quantize, bool mtp) {
  EXPERTD_ASSIGN_OR_RETURN(const ModelFolder folder, FindModelFolder(dir));
  Checkpoint checkpoint;
  checkpoint.name_ = mtp ? folder.name + ":mtp" : folder.name;
  checkpoint.mtp_ = mtp;
  checkpoint.shard_ = shard;
  checkpoint.files_.KeepInside(root);
  const absl::Status status = checkpoint.Validate(folder.path, dtype, quantize);
  EXPERTD_RETURN_IF_ERROR(checkpoint.CheckUnchanged());  // A change would explain any other fault.
  EXPERTD_RETURN_IF_ERROR(status);
  return checkpoint;
}

absl::StatusOr<std::string> Checkpoint::ReadRouterFingerprint(const std::string& dir, bool mtp) {
  EXPERTD_ASSIGN_OR_RETURN(const ModelFolder folder, FindModelFolder(dir));
  Checkpoint checkpoint;
  checkpoint.mtp_ = mtp;
  const absl::Status status = checkpoint.OpenRouters(folder.path).status();
  EXPERTD_RETURN_IF_ERROR(checkpoint.CheckUnchanged());
  EXPERTD_RETURN_IF_ERROR(status);
  return checkpoint.router_fingerprint_;
}

absl::StatusOr<StoredTensors> Checkpoint::OpenRouters(const std::filesystem::path& folder) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string_view config, files_.Add(folder / "config.json"));
  EXPERTD_ASSIGN_OR_RETURN(settings_, ReadSettings(folder / "config.json"));
  EXPERTD_ASSIGN_OR_RETURN(StoredTensors tensors, OpenWeights(folder, config, files_));
  EXPERTD_RETURN_IF_ERROR(ReadModelOptSettings(folder / "hf_quant_config.json"));
  const auto layers =
      (mtp_ ? FindMtpLayers : FindLayers)(settings_, tensors, RoutedExperts::kIgnored);
  if (!layers.ok()) return Explain(folder, layers.status(), settings_.schemes);
  router_fingerprint_ = RouterFingerprint(settings_, *layers, files_);
  return tensors;
}

absl::Status Checkpoint::Validate(const std::filesystem::path& folder, ExpertdDType dtype,
                                  ExpertdWeightFormat quantize) {
  EXPERTD_ASSIGN_OR_RETURN(const StoredTensors tensors, OpenRouters(folder));
  if (shard_.count > settings_.experts) {
    return absl::InvalidArgumentError(absl::StrCat("--shard names ", shard_.count,
                                                   " shards, but a layer has only ",
                                                   settings_.experts, " experts"));
  }
  auto layers = (mtp_ ? FindMtpLayers : FindLayers)(settings_, tensors, RoutedExperts::kRequired);
  if (!layers.ok()) return Explain(folder, layers.status(), settings_.schemes);
  layers_ = *std::move(layers);
  ChooseEncodings(quantize);
  if (!mtp_) dense_bytes_ = DenseBytes(tensors, layers_);

  const StoredLayer& first = layers_.begin()->second;
  const bool stored_as_f16 = StoredDType(first) == EXPERTD_F16;
  dtype_ = dtype != EXPERTD_ABSENT ? dtype : stored_as_f16 ? EXPERTD_F16 : EXPERTD_BF16;
  Converter converter;
  EXPERTD_RETURN_IF_ERROR(ops::Check(ReadLayer(first, converter)));
  // The others differ from it only in their experts, and in a table whose shape is checked.
  for (const auto& [number, layer] : layers_) {
    for (const auto* experts : {&layer.routed, &layer.shared}) {
      if (!experts->empty()) EXPERTD_RETURN_IF_ERROR(ops::Check(Spec(*experts)));
    }
  }
  return absl::OkStatus();
}

// As in vLLM, the file counts only if config.json has no quantization_config.
absl::Status Checkpoint::ReadModelOptSettings(const std::filesystem::path& path) {
  Schemes& schemes = settings_.schemes;
  if (std::error_code ignored; !schemes.supported.empty() || !schemes.unsupported.ok() ||
                               !exists(symlink_status(path, ignored))) {
    return absl::OkStatus();
  }
  EXPERTD_RETURN_IF_ERROR(files_.Add(path).status());
  EXPERTD_ASSIGN_OR_RETURN(const Config config, Config::Read(path));
  schemes = ReadSchemes(config);
  return config.status();
}

void Checkpoint::ChooseEncodings(ExpertdWeightFormat quantize) {
  const auto choose = [&](const char* kind, auto member, ExpertdWeightFormat format,
                          const char* advice) {
    std::vector<std::string> reasons;
    for (auto& [number, layer] : layers_) {
      std::string reason = ChooseEncoding(absl::MakeSpan(layer.*member), format);
      if (!reason.empty()) reasons.push_back(std::move(reason));
    }
    if (reasons.empty()) return;
    warnings_.push_back(absl::StrCat(
        "the ", kind, " experts of ", reasons.size(), " of ", layers_.size(),
        " layers are served dequantised, in 2 to 4 times the memory, as no quantised format holds "
        "them exactly: ",
        reasons.front(), advice));
  };
  choose("routed", &StoredLayer::routed, quantize,
         ". --quantize=fp8 or int4 would round them anew");
  // Every token passes through the shared experts, and they are a small part of the memory.
  choose("shared", &StoredLayer::shared, EXPERTD_WEIGHTS_PLAIN, "");
}

ExpertdExpertsSpec Checkpoint::Spec(absl::Span<const StoredExpert> experts) const {
  if (experts.empty()) return {};
  const StoredExpert& first = experts.front();
  return WithEncoding({.experts = std::ssize(experts),
                       .hidden = first.up.columns,
                       .intermediate = first.up.rows,
                       .dtype = dtype_,
                       .gated = Present(first.gate.values),
                       .biased = Present(first.up_bias),
                       .activation = first.activation},
                      first.served);
}

// A checkpoint may mix formats, and declare other activations for each.
ops::Rounding Checkpoint::RoundingOf(absl::Span<const StoredExpert> experts) const {
  const Schemes& schemes = settings_.schemes;
  const ExpertdWeightFormat stored =
      experts.empty() ? EXPERTD_WEIGHTS_PLAIN : experts.front().up.encoding.format;
  if (stored == EXPERTD_WEIGHTS_FP8
          ? !schemes.fp8_weights_only
          : FormatTraitsOf(stored).bits == 4 && schemes.four_bits_with_fp8)
    return rounding_(EXPERTD_QUANTISES_TO_FP8);
  const bool int8 = schemes.int8_activations && stored != EXPERTD_WEIGHTS_PLAIN;
  return rounding_(int8 ? EXPERTD_QUANTISES_TO_INT8 : EXPERTD_QUANTISES_NOTHING);
}

// A router is never rounded: that would change which experts it picks.
ExpertdDType Checkpoint::ExactDType(const StoredMatrix& router) const {
  return router.values.dtype == dtype_ ? dtype_ : EXPERTD_F32;
}

uint64_t Checkpoint::Bytes() const {
  uint64_t bytes = 0;
  for (const auto& [number, layer] : layers_) bytes += LayerBytes(layer, held());
  return bytes;
}

uint64_t Checkpoint::LayerBytes(const StoredLayer& layer, ExpertRange experts) const {
  uint64_t bytes = 0;
  const auto add = [&](ExpertdDType dtype, std::initializer_list<ExpertdTensor> tensors) {
    for (const ExpertdTensor& tensor : tensors) bytes += BytesAs(tensor, dtype);
  };
  const auto add_matrix = [&](ExpertdDType dtype, const StoredMatrix& matrix) {
    bytes += matrix.rows * matrix.columns * ElementBytes(dtype);
  };
  if (!settings_.family->router.in_frontend) {
    add_matrix(Present(layer.router_norm) ? EXPERTD_F32 : ExactDType(layer.router), layer.router);
  }
  add(EXPERTD_I32, {layer.token_table});
  add_matrix(dtype_, layer.latent_in);
  add_matrix(dtype_, layer.latent_out);
  add(EXPERTD_F32, {layer.router_bias, layer.selection_bias, layer.expert_scale});
  add_matrix(ExactDType(layer.shared_gate), layer.shared_gate);
  return bytes + ops::ExpertsBytes(Spec(Routed(layer, experts))) +
         ops::ExpertsBytes(Spec(layer.shared));
}

ExpertdTensor Checkpoint::ReadRouter(const StoredLayer& layer, Converter& converter) const {
  if (settings_.family->router.in_frontend) return {};
  return Present(layer.router_norm) ? FoldNorm(layer, converter)
                                    : Dequantise(layer.router, ExactDType(layer.router), converter);
}

ops::Layer Checkpoint::ReadLayer(const StoredLayer& layer, Converter& converter) const {
  const ExpertdTensor shared_weight = ops::DenseView(&settings_.shared_weight, EXPERTD_F32, {1});
  ops::Layer view = {
      .router = ReadRouter(layer, converter),
      .unrouted_experts = settings_.experts,
      .router_bias = converter.As(layer.router_bias, EXPERTD_F32),
      .rms_epsilon = settings_.rms_epsilon,
      .routing = settings_.routing,
      .top_k = settings_.top_k,
      .routed = {.spec = Spec(Routed(layer, held())), .rounding = RoundingOf(layer.routed)},
      .first_expert = held().first,
      .weight_on_input = settings_.family->router.weight_on_input,
      .shared = {.spec = Spec(layer.shared), .rounding = RoundingOf(layer.shared)},
      .shared_gate = Dequantise(layer.shared_gate, ExactDType(layer.shared_gate), converter),
      .zero = ops::DenseView(&kZero, EXPERTD_I32, {1}),
      .shared_weight = shared_weight,
      .latent_in = Dequantise(layer.latent_in, dtype_, converter),
      .latent_out = ReadLatentOut(layer, dtype_, converter),
      .latent_epsilon = settings_.latent_epsilon};
  view.routing.tid2eid = ReadTokenTable(layer.token_table, settings_.experts, converter);
  view.routing.bias = converter.As(layer.selection_bias, EXPERTD_F32);
  view.routing.expert_scale = converter.As(layer.expert_scale, EXPERTD_F32);
  return view;
}

ExpertdExpertSource Checkpoint::ReadExpert(const StoredExpert& stored, Converter& converter) const {
  return ServeExpert(stored, Spec({&stored, 1}), converter);
}

void Checkpoint::Evict(const StoredLayer& layer) const {
  for (const std::string_view piece : layer.pieces) files_.Evict(piece);
}

void Checkpoint::Evict(const StoredExpert& stored) const {
  for (const StoredMatrix* matrix : {&stored.gate, &stored.up, &stored.down}) {
    for (const ExpertdTensor& view :
         {matrix->values, matrix->scales, matrix->zeros, matrix->column_groups}) {
      if (!Present(view)) continue;
      files_.Evict({static_cast<char*>(view.data), ops::ByteSpan("", view).value_or(0)});
    }
  }
}

absl::StatusOr<std::string> Checkpoint::Fingerprint() const {
  std::string fingerprint = service::Fingerprint(router_fingerprint_, layers_, files_);
  EXPERTD_RETURN_IF_ERROR(CheckUnchanged());
  return fingerprint;
}

}  // namespace expertd::service
