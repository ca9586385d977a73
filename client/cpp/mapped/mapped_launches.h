// A client's mapped launches: stream-ordered calls that it launches itself, on the daemon's
// weights.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_MAPPED_LAUNCHES_H_
#define EXPERTD_CLIENT_CPP_MAPPED_MAPPED_LAUNCHES_H_

#include <cstdint>
#include <mutex>

#include "absl/status/statusor.h"
#include "client/cpp/mapped/layer_mapper.h"
#include "client/cpp/mapped/mapped_call.h"
#include "client/cpp/transport/stream_channels.h"
#include "expertd/client.h"

namespace expertd {
inline namespace api {

// Thread-safe.
class MappedLaunches {
 public:
  explicit MappedLaunches(Connection& connection);

  // False if the call is to be served instead. `options` have a stream.
  absl::StatusOr<bool> Launch(const LayerRef& named, MappedOp& op, const CallOptions& options);
  absl::Status LaunchIndexer(IndexerCall call, const CallOptions& options);
  // See Client::MapLayer.
  absl::StatusOr<bool> Map(const LayerRef& layer, int ordinal, Timeout timeout);

  LayerMapper& mapper() { return mapper_; }

  void AddRegion(uint64_t id, GpuRegion region);
  void RemoveRegion(uint64_t id);

 private:
  // False, unless the client insists on mapped launches or its wait has ended.
  absl::StatusOr<bool> ServeInstead(const absl::Status& reason) const;

  const LaunchMode mode_;
  const absl::Duration timeout_;
  LayerMapper mapper_;
  std::mutex mutex_;
  GpuRegions regions_;  // Guarded by mutex_.
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_MAPPED_LAUNCHES_H_
