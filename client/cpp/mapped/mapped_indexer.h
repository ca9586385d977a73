// The indexer's ops on a cache in the frontend's own GPU memory, which the daemon cannot reach.
// They use no weights, so the frontend needs only the kernel module to launch them.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_MAPPED_INDEXER_H_
#define EXPERTD_CLIENT_CPP_MAPPED_MAPPED_INDEXER_H_

#include "absl/status/statusor.h"
#include "client/cpp/mapped/mapped_gpu.h"
#include "client/cpp/mapped/operands.h"
#include "expertd/indexer.h"
#include "kernels/ops/step.h"

namespace expertd {
inline namespace api {

// The checked step of a call. See Operands::Bind.
absl::StatusOr<ops::Step> BindIndexer(const IndexerKQuantAndCacheArgs& args,
                                      const GpuRegions& regions, Operands& operands);
absl::StatusOr<ops::Step> BindIndexer(const IndexerSelectArgs& args, const GpuRegions& regions,
                                      Operands& operands);

// Call it with the context current. `options` have a stream.
absl::Status LaunchIndexerStep(const MappedGpu& gpu, ops::Step step, const CallOptions& options);

bool IsIndexerFailure(const ExpertdFailureSlot& failure);
// The error that the daemon would have given the call.
absl::Status DescribeIndexerFailure(const ExpertdFailureSlot& failure);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_MAPPED_INDEXER_H_
