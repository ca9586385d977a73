// The check of Fp8MqaLogits' arguments.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_FP8_MQA_LOGITS_H_
#define EXPERTD_KERNELS_OPS_INDEXER_FP8_MQA_LOGITS_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/fp8_mqa_logits.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdFp8MqaLogitsArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_FP8_MQA_LOGITS_H_
