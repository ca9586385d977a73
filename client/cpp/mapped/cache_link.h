// A frontend's access to one of the daemon's expert caches: its slots, mapped read-only, and a
// mailbox. Once that is closed the link is of no more use, and the next call opens another.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_CACHE_LINK_H_
#define EXPERTD_CLIENT_CPP_MAPPED_CACHE_LINK_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "client/cpp/mapped/mapped_gpu.h"
#include "client/cpp/transport/mapping.h"
#include "kernels/layer/cached_call.h"
#include "kernels/layer/moe_layer.h"

namespace expertd {

inline namespace api {

// Thread-safe. Its destructor waits for the GPU.
class CacheLink {
 public:
  struct Source {
    std::string fingerprint;  // Of its model.
    std::set<int64_t> layers;
    ops::Layer view;  // Of one of those.
    layer::CacheShape shape;
    std::unique_ptr<UnsharedFd> slots;
    uint64_t slots_bytes;
    Redeemed mailbox;
    uint64_t mailbox_bytes;
  };

  static absl::StatusOr<std::shared_ptr<CacheLink>> Open(std::shared_ptr<MappedGpu> gpu,
                                                         Source source);

  CacheLink(std::shared_ptr<MappedGpu> gpu, Source source);
  CacheLink(const CacheLink&) = delete;
  CacheLink& operator=(const CacheLink&) = delete;
  ~CacheLink();

  const MappedGpu& gpu() const { return *gpu_; }
  const Source& source() const { return source_; }
  const ExpertdExperts* experts() const { return experts_; }
  const ExpertdMailbox& mailbox() const { return mailbox_; }
  ExpertdMailboxTurn* turn() const { return static_cast<ExpertdMailboxTurn*>(turn_.data); }
  // Held while a call is enqueued. Streams can share a queue of the GPU's, in which a call that
  // waits for its turn must not come amid the launches of the one whose turn it is.
  std::mutex& enqueueing() { return enqueueing_; }

  bool closed() const;
  // Calls that are under way fail, as do those of graphs from now on.
  void Close();

 private:
  absl::Status Map();
  void Watch();
  void UnmapSlots();

  const std::shared_ptr<MappedGpu> gpu_;
  Source source_;
  std::unique_ptr<Mapping> memory_;
  ExpertdMailbox mailbox_ = {};
  bool pinned_ = false;
  void* slots_ = nullptr;  // The watcher's, until it has ended.
  ExpertdExperts* experts_ = nullptr;
  ExpertdAllocation turn_ = {};
  std::mutex enqueueing_;
  std::atomic<bool> ending_ = false;
  std::jthread watcher_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_CACHE_LINK_H_
