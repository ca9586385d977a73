// Checking a call on a mapped layer, and launching it on the caller's stream.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_MAPPED_CALL_H_
#define EXPERTD_CLIENT_CPP_MAPPED_MAPPED_CALL_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cpp/mapped/cache_link.h"
#include "client/cpp/mapped/mapped_layer.h"
#include "client/cpp/mapped/operands.h"

namespace expertd {
inline namespace api {

struct MappedCall {
  const MappedLayer& layer;
  int64_t layer_index;     // Which of the client's mapped layers it is.
  CacheLink* cache;        // Null unless its routed experts are cached.
  absl::Duration timeout;  // Of the wait for that cache.
  const Operands& operands;
  const CallOptions& options;  // They have a stream.
};

// Call these with the context current. `bound` is what the operands point into.
absl::Status LaunchMapped(const MappedCall& call, const MoeLayerArgs& args,
                          ops::MoeLayerArgs& bound);
absl::Status LaunchMapped(const MappedCall& call, const FusedMoeArgs& args,
                          ExpertdMoeSegment& bound);

// The error that the daemon would have given the call that has failed.
absl::Status DescribeFailure(const ExpertdFailureSlot& failure, const MappedLayers& layers);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_MAPPED_CALL_H_
