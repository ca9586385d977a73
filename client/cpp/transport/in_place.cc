#include "client/cpp/transport/in_place.h"

#include <utility>

#include "client/cpp/transport/doors.h"

namespace expertd {
inline namespace api {
namespace {

thread_local bool outputs_are_staged = false;

bool WritesCache(const v1::OpRequest& op) {
  return op.has_indexer_k_quant_and_cache() || op.indexer_select().has_k();
}

// An op's outputs are the tensors that its request and its response both name.
bool HasOutputInRegion(const v1::OpRequest& op) {
  const google::protobuf::Message& request = RequestOf(op);
  const google::protobuf::Descriptor& response =
      *v1::OpResponse::GetDescriptor()->FindFieldByNumber(op.op_case())->message_type();
  for (int i = 0; i < response.field_count(); ++i) {
    const auto* const field = request.GetDescriptor()->FindFieldByName(response.field(i)->name());
    if (field == nullptr || field->message_type() != v1::Tensor::descriptor()) continue;
    const auto& output = request.GetReflection()->GetMessage(request, field);
    if (static_cast<const v1::Tensor&>(output).has_region()) return true;
  }
  return false;
}

}  // namespace

StagedOutputsScope::StagedOutputsScope(bool staged)
    : outer_(std::exchange(outputs_are_staged, staged)) {}

StagedOutputsScope::~StagedOutputsScope() { outputs_are_staged = outer_; }

bool WritesInPlace(const v1::ExecuteRequest& request) {
  if (request.has_launch()) return true;  // All of a plan's tensors lie in regions.
  return WritesCache(request.op()) || (!outputs_are_staged && HasOutputInRegion(request.op()));
}

}  // namespace api
}  // namespace expertd
