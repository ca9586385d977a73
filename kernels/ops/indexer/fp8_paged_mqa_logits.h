// The check of Fp8PagedMqaLogits' arguments.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_FP8_PAGED_MQA_LOGITS_H_
#define EXPERTD_KERNELS_OPS_INDEXER_FP8_PAGED_MQA_LOGITS_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/fp8_paged_mqa_logits.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdFp8PagedMqaLogitsArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_FP8_PAGED_MQA_LOGITS_H_
