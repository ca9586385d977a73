// The client's types, to and from their messages.

#ifndef EXPERTD_CLIENT_CPP_OPS_WIRE_H_
#define EXPERTD_CLIENT_CPP_OPS_WIRE_H_

#include <initializer_list>

#include "absl/status/status.h"
#include "expertd/info.h"
#include "expertd/ops.h"
#include "expertd/v1/weights.pb.h"

namespace expertd {
inline namespace api {

// A tensor, and the name of its field in the request and in the response.
struct TensorField {
  const char* name;
  const Tensor& tensor;
};
using TensorFields = std::initializer_list<TensorField>;

v1::Tensor* TensorIn(google::protobuf::Message* request, const char* name);

// Each passes over absent tensors.
absl::Status EncodeInputs(TensorFields inputs, google::protobuf::Message* request);
// All but the data.
absl::Status Describe(TensorFields tensors, google::protobuf::Message* request);
// Of those in host memory, which have been described.
int64_t InlineBytes(TensorFields tensors);
void AddData(TensorFields inputs, google::protobuf::Message* request);
absl::Status DecodeOutputs(const google::protobuf::Message& response, TensorFields outputs);
CallReport DecodeReport(const google::protobuf::Message& response);

void Encode(RegionOffset place, v1::RegionOffset* message);
void Encode(const LayerRef& layer, v1::LayerRef* message);
ExpertsInfo Decode(const v1::ExpertsInfo& message);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_OPS_WIRE_H_
