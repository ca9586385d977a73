#include "client/cpp/transport/in_place.h"

#include <utility>

#include "common/op_table.h"
#include "expertd/v1/execute.pb.h"

namespace expertd {
inline namespace api {
namespace {

thread_local bool outputs_are_staged = false;

template <typename Op>
bool OpWritesInPlace(const auto& request) {
  if constexpr (Op::kCache == op_table::Cache::kStoresKeys) {
    if (request.has_k()) return true;
  }
  bool in_region = false;
  ForEach(typename Op::Outputs(),
          [&](auto field) { in_region |= field.Get(request).has_region(); });
  return in_region && !outputs_are_staged;
}

}  // namespace

StagedOutputsScope::StagedOutputsScope(bool staged)
    : outer_(std::exchange(outputs_are_staged, staged)) {}

StagedOutputsScope::~StagedOutputsScope() { outputs_are_staged = outer_; }

bool OutputsAreStaged() { return outputs_are_staged; }

bool WritesInPlace(const v1::ExecuteRequest& request) {
  if (request.has_launch()) return true;  // All of a plan's tensors lie in regions.
  switch (request.op().op_case()) {
#define EXPERTD_CASE(Name, name, Response) \
  case v1::OpRequest::k##Name:             \
    return OpWritesInPlace<op_table::Name>(request.op().name());
    EXPERTD_OP_RPCS(EXPERTD_CASE)
#undef EXPERTD_CASE
    default:
      return false;
  }
}

}  // namespace api
}  // namespace expertd
