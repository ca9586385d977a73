// Checking a call on a mapped layer, and launching it on the caller's stream.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_MAPPED_CALL_H_
#define EXPERTD_CLIENT_CPP_MAPPED_MAPPED_CALL_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cpp/mapped/cache_link.h"
#include "client/cpp/mapped/mapped_layer.h"
#include "client/cpp/mapped/operands.h"

namespace expertd {
inline namespace api {

// One call's arguments, and what its op does with them. mapped_ops.h has the ops.
class MappedOp {
 public:
  // See Operands::Bind. It comes before the others.
  virtual absl::Status Bind(Operands& operands, const GpuRegions& regions) = 0;
  virtual absl::Status Check(const ops::Layer& layer) const = 0;
  virtual std::vector<ops::Step> Steps(const ops::Layer& layer,
                                       BumpAllocator& temporaries) const = 0;

  virtual int64_t tokens() const = 0;
  virtual const ExpertdTensor& out() const = 0;
  virtual bool has_callers_ids() const = 0;
  virtual ExpertdCallCounts* CountsIn(LayerTotals* totals) const = 0;

 protected:
  ~MappedOp() = default;
};

struct MappedCall {
  const MappedLayer& layer;
  int64_t layer_index;     // Which of the client's mapped layers it is.
  CacheLink* cache;        // Null unless its routed experts are cached.
  absl::Duration timeout;  // Of the wait for that cache.
  const Operands& operands;
  const CallOptions& options;  // They have a stream.
};

// Call it with the context current, once the op is bound.
absl::Status LaunchMapped(const MappedCall& call, const MappedOp& op);

// The error that the daemon would have given the call that has failed.
absl::Status DescribeFailure(const ExpertdFailureSlot& failure, const MappedLayers& layers);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_MAPPED_CALL_H_
