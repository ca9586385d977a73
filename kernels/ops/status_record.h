// The host's side of a status record.

#ifndef EXPERTD_KERNELS_OPS_STATUS_RECORD_H_
#define EXPERTD_KERNELS_OPS_STATUS_RECORD_H_

#include <optional>

#include "absl/status/status.h"
#include "kernels/abi/base/support.h"
#include "kernels/abi/base/types.h"
#include "kernels/ops/step.h"

namespace expertd::ops {

void ResetStatus(ExpertdStatusRecord& record);

// As a kernel does it, but for one thread at a time. `record` may be null.
void Report(ExpertdStatusRecord* record, const BadIndex& bad);

// What the record holds, once the work that could write it is done.
std::optional<BadIndex> ReadStatus(const ExpertdStatusRecord& record);

// OK, or INVALID_ARGUMENT such as "topk_ids[17,3] is 300, but these weights have
// 256 experts". Reads none of the step's data pointers.
absl::Status ToStatus(const ExpertdStatusRecord& record, const Step& step);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_STATUS_RECORD_H_
