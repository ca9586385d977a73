// IndexerSelect with scores in float64.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_SELECT_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_SELECT_H_

#include "kernels/reference/indexer/indexer.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

// Selects only for `tokens`.
void Reference(const ExpertdIndexerSelectArgs& args, TokenSubset tokens);

// Token t of a q that is not FP8, as the logits ops take it: q is [H, 128] of the cache's
// ScoringDType, and weights [H] f32.
void QuantizeQuery(const ExpertdIndexerSelectArgs& args, int64_t t, const ExpertdTensor& q,
                   const ExpertdTensor& weights);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_SELECT_H_
