// Fp8MqaLogits in float64.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_FP8_MQA_LOGITS_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_FP8_MQA_LOGITS_H_

#include "kernels/abi/ops/fp8_mqa_logits.h"

namespace expertd::ops {

void Reference(const ExpertdFp8MqaLogitsArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_FP8_MQA_LOGITS_H_
