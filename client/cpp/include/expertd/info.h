// What a daemon says of itself.

#ifndef EXPERTD_INFO_H_
#define EXPERTD_INFO_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "expertd/tensor.h"

namespace expertd {
inline namespace api {

struct DeviceInfo {
  std::string name;  // "cpu" or "cuda:0", in the daemon's numbering.
  std::string description;
  std::string isa;   // Such as "avx2" or "sm_90".
  std::string uuid;  // Raw bytes, the same in every process.
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
  bool mappable_regions = false;
  bool time_sliced = false;  // The daemon is known to run on it without MPS.
};

struct DeviceList {
  std::vector<DeviceInfo> devices;  // The default device comes first.
  std::string version;              // The daemon's.
};

struct ExpertsInfo {
  std::string device;
  DType dtype = DType::kAbsent;  // Of the activations that they take, and of plain weights.
  int64_t experts = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  // These are experts first_expert, first_expert + 1, ... of global_experts.
  int64_t first_expert = 0;
  int64_t global_experts = 0;
  uint64_t bytes = 0;
  WeightFormat format = WeightFormat::kPlain;
};

// How a layer's experts are picked.
enum class LayerRouting {
  kScores,    // By its router.
  kTokenIds,  // By a table of token ids, so MoeLayer needs input_ids.
  kFrontend,  // By the caller of FusedMoe. The daemon has neither router nor shared experts.
};

// The part of a layer's routed experts that lies on one of several GPUs.
struct LayerShare {
  std::string device;
  int64_t first_expert = 0;
  int64_t experts = 0;
  uint64_t bytes = 0;  // With its copy of the router and the shared experts.
  bool cached = false;
};

struct LayerInfo {
  int64_t layer = 0;
  ExpertsInfo experts;
  int64_t hidden = 0;  // The width of x and out, which latent experts do not share.
  int64_t top_k = 0;
  int64_t shared_intermediate = 0;  // 0 without shared experts.
  uint64_t bytes = 0;               // With the router and the shared experts.
  // If set, the routed experts lie in host memory, and this GPU caches them. Calls of stream_tokens
  // or more fetch all their misses, and others none; with 0, misses are split with the CPU.
  std::string stream_device;
  int64_t stream_tokens = 0;
  LayerRouting routing = LayerRouting::kScores;
  float routed_scale = 1;  // What MoeLayer multiplies the routed experts' weights by.
  // Empty unless the layer is spread. `experts` is then of all the shares, on the first's device.
  std::vector<LayerShare> shares;
};

// A daemon's share of each layer's experts.
struct Shard {
  int64_t index = 0;
  int64_t count = 1;

  // Of a layer that has so many.
  int64_t Begin(int64_t experts) const { return experts * index / count; }
  int64_t End(int64_t experts) const { return experts * (index + 1) / count; }
};

struct ModelInfo {
  std::string name;
  std::string family;             // config.json's model_type.
  std::vector<LayerInfo> layers;  // Those that have experts.
  uint64_t bytes = 0;
  std::string fingerprint;  // Tells checkpoints apart, wherever they lie.
  Shard shard;
  std::string router_fingerprint;  // Like `fingerprint`, but of all except the routed experts.
};

// A histogram is two samples, NAME_sum and NAME_count.
struct MetricSample {
  std::string name;
  std::map<std::string, std::string> labels;
  double value = 0;
};

// A call's way into the daemon. Results do not depend on it.
enum class Door {
  kAuto,    // The fastest that the call can take.
  kUnary,   // The op's own RPC.
  kStream,  // An Execute stream.
  kRing,    // Shared memory: for a Unix socket, a lease, and messages of up to 64 KiB.
};

// "auto", "unary", "stream" or "ring".
std::string_view DoorName(Door door);
std::optional<Door> DoorNamed(std::string_view name);

// Empty unless CallOptions::report asked for it.
struct CallReport {
  std::string device;
  std::vector<std::string> kernels;  // In launch order.
  Door door = Door::kAuto;
  int64_t batch_calls = 0;   // That ran together, this one included.
  absl::Duration queued;     // Until the device began on the batch.
  absl::Duration on_device;  // From then until the daemon saw it done.
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_INFO_H_
