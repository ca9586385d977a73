// A connection's stream-ordered calls. The connection only owns and closes them, so it needs no
// knowledge of the GPU's driver.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_STREAM_CHANNELS_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_STREAM_CHANNELS_H_

#include <memory>
#include <variant>

#include "absl/status/statusor.h"
#include "expertd/indexer.h"
#include "expertd/ops.h"

namespace expertd {
inline namespace api {

class Region;
class MappedOp;
struct OrderedCall;

// The ops that a frontend can launch on a cache in its own GPU memory.
using IndexerCall = std::variant<const IndexerKQuantAndCacheArgs*, const IndexerSelectArgs*>;

// Thread-safe.
class StreamChannels {
 public:
  virtual ~StreamChannels() = default;

  virtual absl::Status Enqueue(const OrderedCall& call) = 0;
  // Launches the op from this process, or is false if the daemon is to serve it.
  virtual absl::StatusOr<bool> LaunchMapped(const LayerRef& layer, MappedOp& op,
                                            const CallOptions& options) = 0;
  virtual absl::Status LaunchIndexer(IndexerCall call, const CallOptions& options) = 0;
  // See Client::MapLayer.
  virtual absl::StatusOr<bool> MapLayer(const LayerRef& layer, int ordinal, Timeout timeout) = 0;
  // See Client::Check.
  virtual absl::Status Check() = 0;
  // Before each op: what Check would give, if a stream has poisoned a call's outputs. Cheap
  // otherwise.
  virtual absl::Status CheckEarlierCalls() = 0;
  // A region may hold outputs from when it is mapped until just before it is released. A graph
  // with a mapped call on it keeps `mapping`.
  virtual void AddRegion(const Region& region, std::shared_ptr<const void> mapping) = 0;
  virtual void RemoveRegion(const Region& region) = 0;
  // Before a release: waits for the calls that may still name the object. Not for graphs' calls.
  virtual void Drain() = 0;
  // Waits for the GPU, then ends every channel. The memory of a graph's channel outlasts this.
  virtual void Close() = 0;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_STREAM_CHANNELS_H_
