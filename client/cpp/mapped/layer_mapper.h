// Decides which layers a client maps, and gets them from the daemon.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_LAYER_MAPPER_H_
#define EXPERTD_CLIENT_CPP_MAPPED_LAYER_MAPPER_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/mapped/cache_link.h"
#include "client/cpp/mapped/mapped_layer.h"
#include "client/cpp/mapped/reporter.h"
#include "expertd/ops.h"

namespace expertd {
inline namespace api {

// Thread-safe.
class LayerMapper {
 public:
  struct Found {
    std::shared_ptr<const MappedLayer> layer;
    int64_t index;                     // In layers().
    std::shared_ptr<CacheLink> cache;  // If its routed experts are cached.
  };

  explicit LayerMapper(Connection& connection) : connection_(connection) {}

  // Maps the layer on that GPU, unless it has done so. An error says why it cannot. Once a layer is
  // mapped, this needs a daemon only if the layer's cache has been closed.
  absl::StatusOr<Found> Find(const LayerRef& named, int ordinal, Timeout timeout);

  // The GPU alone, for calls that use no weights. Only the first time needs the daemon.
  absl::StatusOr<std::shared_ptr<MappedGpu>> OpenGpu(int ordinal, Timeout timeout);

  // In the order of mapping. Until Close, the list only grows.
  MappedLayers layers() const;
  bool has_failure() const;
  // The first failure that a GPU has left. One thread at a time.
  absl::Status TakeFailure();

  // Links to caches that have been closed. Letting go of one waits for the whole GPU.
  std::vector<std::shared_ptr<CacheLink>> TakeClosedLinks();

  // Waits for the GPUs, and lets go of every layer.
  void Close();

 private:
  // The fields of a LayerRef, and a GPU.
  using Key = std::tuple<std::string, std::string, int64_t, int64_t, int64_t, int>;
  struct Refusal {
    absl::Status reason;
    absl::Time until;
  };

  // What an earlier Find has settled.
  std::optional<absl::StatusOr<Found>> Recall(const Key& key);
  absl::StatusOr<Found> Map(const LayerRef& named, int ordinal, Timeout timeout);
  absl::StatusOr<std::shared_ptr<CacheLink>> OpenCache(const LayerRef& named,
                                                       const MappedLayer& layer, Timeout timeout);
  // With mutex_ held. Null if the layer has no open link.
  std::shared_ptr<CacheLink> LinkOf(const MappedLayer& layer) const;
  // Also tells whether served calls could be merged with others.
  absl::StatusOr<MappedGpu::Identity> FindGpu(const CudaContext& context, Timeout timeout,
                                              bool& could_merge) const;
  absl::Status StartReporter(int ticket_socket);
  // Tells the user, once for each client, of a refusal that was not asked for.
  void ExplainOnce(const absl::Status& refusal);

  Connection& connection_;

  // Held while a layer is mapped, and taken before `mutex_`. A signal handler may call meanwhile.
  std::recursive_timed_mutex mapping_;
  bool explained_ = false;  // Guarded by mapping_.

  mutable std::mutex mutex_;          // Guards the rest.
  std::atomic<bool> closed_ = false;  // It may be read without the lock.
  std::unique_ptr<Reporter> reporter_;
  std::map<int, std::shared_ptr<MappedGpu>> gpus_;
  MappedLayers layers_;
  std::vector<std::shared_ptr<CacheLink>> links_;
  std::map<Key, int64_t> indices_;
  std::map<Key, Refusal> refusals_;
  std::string refused_lease_;  // Another lease may be another daemon's, which is asked again.
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_LAYER_MAPPER_H_
