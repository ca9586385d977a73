// Fp8MqaLogits: the indexer's scores of dense keys,
// logits[m,j] = key_scales[j] * sum over h of weights[m,h] * max(0, q[m,h] . keys[j]).

#ifndef EXPERTD_KERNELS_ABI_OPS_FP8_MQA_LOGITS_H_
#define EXPERTD_KERNELS_ABI_OPS_FP8_MQA_LOGITS_H_

#include "kernels/abi/types.h"

// Row m is scored for j in [row_starts[m], row_ends[m]); an end before the start
// makes it empty. On one device, a score's bits depend on its query and key alone,
// and are those of Fp8PagedMqaLogits. Reported: a start outside [0, N], an end past
// N, and a relative window that is wider than the logits.
typedef struct ExpertdFp8MqaLogitsArgs {
  ExpertdTensor q;           // [M, H, D] FP8
  ExpertdTensor keys;        // [N, D] q's dtype
  ExpertdTensor key_scales;  // [N] f32
  ExpertdTensor weights;     // [M, H] f32
  ExpertdTensor row_starts;  // [M] i32
  ExpertdTensor row_ends;    // [M] i32
  ExpertdTensor logits;      // out [M, N] f32, or [M, any] if `relative`
  ExpertdStatusRecord* status;
  uint8_t relative;  // Key j goes to column j - row_starts[m].
  uint8_t clean;     // Other columns become -inf; otherwise they are not written.
} ExpertdFp8MqaLogitsArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_FP8_MQA_LOGITS_H_
