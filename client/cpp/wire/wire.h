// The client's types, to and from their messages.

#ifndef EXPERTD_CLIENT_CPP_WIRE_WIRE_H_
#define EXPERTD_CLIENT_CPP_WIRE_WIRE_H_

#include <array>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "common/op_fields.h"
#include "expertd/info.h"
#include "expertd/ops.h"
#include "expertd/v1/weights.pb.h"

namespace expertd {
inline namespace api {

// A tensor, with the name of its field in the request and in the response.
struct TensorField {
  const char* name;
  const Tensor& tensor;
  v1::Tensor* message = nullptr;  // In the request. Null if the tensor is absent.
};
using TensorFields = absl::Span<const TensorField>;

// The tensors in `args` that a list of common/op_table.h names. Adds to `request` an empty message
// for each that is present.
template <typename... Fields>
std::array<TensorField, sizeof...(Fields)> AddTensors(op_table::List<Fields...>, const auto& args,
                                                      auto& request) {
  [[maybe_unused]] const auto add = [&](auto field) -> TensorField {
    const Tensor& tensor = field.InClient(args);
    return {field.kName, tensor, tensor.dtype == DType::kAbsent ? nullptr : field.Mutable(request)};
  };
  return {add(Fields())...};
}

// These fill in the messages, and pass over absent tensors.
absl::Status EncodeInputs(TensorFields inputs);
// All but the data.
absl::Status Describe(TensorFields tensors);
// These are for tensors that have been described, and concern those in host memory.
int64_t InlineBytes(TensorFields tensors);
void AddData(TensorFields inputs);
absl::Status DecodeOutput(const v1::Tensor& message, const TensorField& output);

CallReport Decode(const v1::CallReport& report);
void Encode(RegionOffset place, v1::RegionOffset* message);
void Encode(const LayerRef& layer, v1::LayerRef* message);
ExpertsInfo Decode(const v1::ExpertsInfo& message);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_WIRE_WIRE_H_
