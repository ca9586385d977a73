// One of the daemon's layers, mapped read-only into this process.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_MAPPED_LAYER_H_
#define EXPERTD_CLIENT_CPP_MAPPED_MAPPED_LAYER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/mapped/mapped_gpu.h"
#include "kernels/layer/moe_layer.h"

namespace expertd {
inline namespace api {

// The running totals of a layer's calls, as the device keeps them. They are followed by
// ExpertdCallEnd::expert_tokens.
struct LayerTotals {
  ExpertdCallCounts fused_moe;
  ExpertdCallCounts moe_layer;
};

// Its destructor waits for the GPU.
class MappedLayer {
 public:
  struct Source {
    std::string fingerprint;  // Of its model.
    int64_t number;
    std::unique_ptr<UnsharedFd> memory;
    uint64_t bytes;
  };

  static absl::StatusOr<std::shared_ptr<const MappedLayer>> Map(std::shared_ptr<MappedGpu> gpu,
                                                                Source source,
                                                                const std::string& description);

  MappedLayer(std::shared_ptr<MappedGpu> gpu, Source source);
  MappedLayer(const MappedLayer&) = delete;
  MappedLayer& operator=(const MappedLayer&) = delete;
  ~MappedLayer();

  MappedGpu& gpu() const { return *gpu_; }
  const std::shared_ptr<MappedGpu>& shared_gpu() const { return gpu_; }
  const Source& source() const { return source_; }
  const ops::Layer& view() const { return view_; }
  int64_t experts() const { return view_.experts(); }

  // In device memory.
  LayerTotals* totals() const { return static_cast<LayerTotals*>(counters_.data); }
  uint64_t* expert_tokens() const { return reinterpret_cast<uint64_t*>(totals() + 1); }
  // Both of those, as they are now.
  absl::StatusOr<std::vector<uint64_t>> ReadCounters() const;

 private:
  uint64_t counter_bytes() const {
    return sizeof(LayerTotals) + (experts() + 1) * sizeof(uint64_t);
  }
  absl::Status Place();

  const std::shared_ptr<MappedGpu> gpu_;
  const Source source_;
  ops::Layer view_ = {};
  void* data_ = nullptr;
  ExpertdExperts* routed_ = nullptr;
  ExpertdExperts* shared_ = nullptr;
  ExpertdAllocation counters_ = {};
};

using MappedLayers = std::vector<std::shared_ptr<const MappedLayer>>;

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_MAPPED_LAYER_H_
