#include "client/cpp/wire/wire.h"

#include "absl/strings/str_cat.h"
#include "client/cpp/wire/host_tensor.h"
#include "client/cpp/wire/protocol.h"

namespace expertd {
inline namespace api {

absl::Status Describe(TensorFields tensors) {
  int64_t inline_bytes = 0;
  for (const auto& [name, tensor, message] : tensors) {
    if (tensor.dtype == DType::kAbsent) continue;
    message->set_dtype(static_cast<v1::DType>(tensor.dtype));
    message->mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    if (tensor.region) {
      message->mutable_strides()->Add(tensor.strides.begin(), tensor.strides.end());
      Encode(*tensor.region, message->mutable_region());
      continue;
    }
    const absl::StatusOr<int64_t> bytes = DenseBytes(name, tensor);
    if (!bytes.ok()) return bytes.status();
    if (*bytes > kMaxMessageBytes - inline_bytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat(name, " has ", *bytes,
                       " bytes, which takes the inline tensors past a message's limit of ",
                       kMaxMessageBytes, "; put it in a region or split the call"));
    }
    inline_bytes += *bytes;
  }
  return absl::OkStatus();
}

int64_t InlineBytes(TensorFields tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor, message] : tensors)
    bytes += IsInline(tensor) ? *DenseBytes(name, tensor) : 0;
  return bytes;
}

void AddData(TensorFields inputs) {
  for (const auto& [name, tensor, message] : inputs) {
    if (!IsInline(tensor)) continue;
    std::string& data = *message->mutable_data();
    data.resize(*DenseBytes(name, tensor));
    Pack(tensor, data.data());
  }
}

absl::Status EncodeInputs(TensorFields inputs) {
  absl::Status status = Describe(inputs);
  if (status.ok()) AddData(inputs);
  return status;
}

absl::Status DecodeOutput(const v1::Tensor& message, const TensorField& output) {
  if (!IsInline(output.tensor)) return absl::OkStatus();
  const int64_t bytes = *DenseBytes(output.name, output.tensor);
  if (std::ssize(message.data()) != bytes) {
    return absl::InternalError(absl::StrCat("the daemon sent ", message.data().size(),
                                            " bytes for ", output.name, ", which has ", bytes));
  }
  Unpack(message.data().data(), output.tensor);
  return absl::OkStatus();
}

CallReport Decode(const v1::CallReport& report) {
  return {.device = report.device(),
          .kernels = {report.kernels().begin(), report.kernels().end()},
          .batch_calls = report.batch_calls(),
          .queued = absl::Nanoseconds(report.queued_ns()),
          .on_device = absl::Nanoseconds(report.device_ns())};
}

void Encode(RegionOffset place, v1::RegionOffset* message) {
  message->set_region(place.region);
  message->set_offset(place.offset);
}

void Encode(const LayerRef& layer, v1::LayerRef* message) {
  message->set_model(layer.model);
  message->set_layer(layer.layer);
  if (!layer.fingerprint.empty()) message->set_fingerprint(layer.fingerprint);
  if (!layer.shard) return;
  message->mutable_shard()->set_index(layer.shard->index);
  message->mutable_shard()->set_count(layer.shard->count);
}

ExpertsInfo Decode(const v1::ExpertsInfo& message) {
  return {.device = message.device(),
          .dtype = static_cast<DType>(message.dtype()),
          .experts = message.experts(),
          .hidden = message.hidden(),
          .intermediate = message.intermediate(),
          .first_expert = message.first_expert(),
          .global_experts = message.global_experts(),
          .bytes = message.bytes(),
          .format = static_cast<WeightFormat>(message.format())};
}

}  // namespace api
}  // namespace expertd
