// Each op's arguments. They mirror the requests in proto/expertd/v1, field for field;
// docs/ops.md gives their meaning. The caller provides every output that it wants.

#ifndef EXPERTD_OPS_H_
#define EXPERTD_OPS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "expertd/cuda.h"
#include "expertd/info.h"
#include "expertd/tensor.h"

namespace expertd {
inline namespace api {

// By default ClientOptions::timeout. After DEADLINE_EXCEEDED the daemon may still be
// using the call's regions.
using Timeout = std::optional<absl::Duration>;

class Recording;

struct CallOptions {
  // Where to run, such as "cuda:0". By default: where the weights are, else where the
  // first tensor in a device region is, else the daemon's first device.
  std::string device;
  bool report = false;
  Timeout timeout;
  // Lets a call on experts run in one batch with other clients'. Its result has the same bits.
  bool merge = true;
  Door door = Door::kAuto;
  // Appends the op to a plan's recording, and does not run it.
  Recording* record = nullptr;
  // Makes the call stream-ordered: it is only enqueued, runs after the stream's earlier work and
  // before its later work, and can be captured in a graph. Client::Check returns its failure. Its
  // tensors lie in regions or are Tensor::Cuda, and it has no report.
  std::optional<CudaStream> stream;
  // For a mapped launch: gives memory of the stream's GPU, aligned to 256 bytes. It is asked at
  // most once, and only work that the call enqueues uses the result. By default it is
  // cuMemAllocAsync.
  std::function<absl::StatusOr<void*>(uint64_t bytes)> allocate;
};

struct TopkSoftmaxArgs {
  Tensor logits;  // [T, E] f32, f16 or bf16
  int64_t k = 0;
  bool renormalize = false;
  Tensor topk_weights;          // out [T, K] f32
  Tensor topk_ids;              // out [T, K] i32, u32 or i64
  Tensor token_expert_indices;  // out [T, K] i32, optional: k * T + t
};

// These enumerations have the values of their namesakes in expertd.v1.
enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus, kNone };
enum class BiasMode { kSelection, kLogits };
enum class GroupScoring { kAuto, kMax, kTop2Sum };

struct RouteArgs {
  Tensor logits;  // [T, E] f32, f16 or bf16
  int64_t k = 0;  // Counts the shared slots.
  bool renormalize = false;
  Tensor topk_weights;          // out [T, K] f32
  Tensor topk_ids;              // out [T, K] i32, u32 or i64
  Tensor token_expert_indices;  // out [T, K] i32, optional: k * T + t
  Scoring scoring = Scoring::kSoftmax;
  Tensor bias;  // [E] f32, optional
  BiasMode bias_mode = BiasMode::kSelection;
  float softcap = 0;
  bool rank_by_logits = false;
  int64_t n_group = 0;
  int64_t topk_group = 0;
  GroupScoring group_scoring = GroupScoring::kAuto;
  float scale = 1;
  bool defer_scale = false;
  Tensor expert_scale;  // [E] f32, optional
  Tensor is_padding;    // [T] bool, optional
  int64_t shared_slots = 0;
  Tensor input_ids;  // [T] i32 or i64, with tid2eid
  Tensor tid2eid;    // [vocabulary, routed slots] i32 or i64, optional
};

// In the sort ops N is T * K. An id of -1 drops its slot. Any other id outside [0, num_experts)
// fails the call, or with `drop_invalid_ids` counts as -1.
struct MoeAlignBlockSizeArgs {
  Tensor topk_ids;  // [T, K] i32, u32 or i64
  int64_t num_experts = 0;
  int64_t block_size = 0;      // B
  Tensor expert_map;           // [num_experts] i32, optional
  Tensor sorted_token_ids;     // out [L] i32, L >= min(N + num_experts * (B - 1), N * B)
  Tensor expert_ids;           // out [ceil(L / B)] i32
  Tensor num_tokens_post_pad;  // out [1] i32
  bool drop_invalid_ids = false;
};

struct MoePermuteArgs {
  Tensor x;         // [T, H]
  Tensor topk_ids;  // [T, K] i32, u32 or i64
  int64_t num_experts = 0;
  int64_t num_local_experts = 0;     // By default num_experts.
  Tensor expert_map;                 // [num_experts] i32, optional
  Tensor permuted;                   // out [N, H]
  Tensor expert_first_token_offset;  // out [num_local_experts + 1] i64
  Tensor inv_permuted_idx;           // out [T, K] i32: slot -> row
  Tensor permuted_idx;               // out [N] i32: row -> slot
  bool drop_invalid_ids = false;
};

struct MoeUnpermuteArgs {
  Tensor permuted;                   // [R, H] f32, f16 or bf16
  Tensor topk_weights;               // [T, K] f32
  Tensor inv_permuted_idx;           // [T, K] i32
  Tensor expert_first_token_offset;  // [local experts + 1] i64, optional
  Tensor out;                        // out [T, H]
};

struct MoeSumArgs {
  Tensor x;           // [T, K, H] f32, f16 or bf16
  Tensor topk_ids;    // [T, K] i32, u32 or i64, optional
  Tensor expert_map;  // [E] i32, optional, with topk_ids
  float scale = 1;
  Tensor out;  // out [T, H]
};

enum class ActivationKind { kSilu, kGelu, kGeluTanh, kRelu2, kSwigluOai, kSwigluStep, kSitu };
enum class GateLayout { kGateFirst, kUpFirst, kInterleaved, kNoGate };

// A parameter that the kind does not use is refused.
struct Activation {
  ActivationKind kind = ActivationKind::kSilu;
  std::optional<float> limit;
  std::optional<float> alpha;
  std::optional<float> beta;
  std::optional<float> linear_beta;
};

// The tensors are copied. Those in host memory may be of any size.
struct LoadExpertsArgs {
  Tensor w13;  // [E, 2I, H] bf16 or f16; [E, I, H] with kNoGate
  Tensor w2;   // [E, H, I]
  Tensor b13;  // [E, 2I], optional
  Tensor b2;   // [E, H], optional
  Activation activation;
  GateLayout layout = GateLayout::kGateFirst;
  std::string device;  // By default the daemon's first.
  int64_t first_expert = 0;
  int64_t global_experts = 0;  // By default first_expert + E.
  WeightFormat format = WeightFormat::kPlain;
  Tensor w13_scale;  // Quantised weights need both.
  Tensor w2_scale;
  Tensor w13_zeros;  // INT4's zero points, optional
  Tensor w2_zeros;
  DType dtype = DType::kAbsent;  // Of activations; by default as the tensors imply.
  int64_t group_size = 0;        // Integers' columns to a scale, if a row's last group is partial.
  Tensor w13_global_scale;       // NVFP4 needs both.
  Tensor w2_global_scale;
};

struct LayerRef {
  // A name or a fingerprint. May be empty if the daemon has one model. For this client, a name
  // keeps standing for the first weights that had it.
  std::string model;
  int64_t layer = 0;  // As the checkpoint numbers it, dense layers counted.
  // Each is optional, and has the call refused by a daemon that holds another. With `shard`, a
  // client of that one daemon gets its partial sum.
  std::optional<Shard> shard;
  std::string fingerprint;
};

struct FusedMoeArgs {
  std::variant<uint64_t, LayerRef> experts;  // Experts::handle(), or a layer's routed experts.
  Tensor x;                                  // [T, H] in the weights' dtype
  Tensor topk_weights;                       // [T, K] f32
  Tensor topk_ids;                           // [T, K] i32, u32 or i64; -1 skips a slot
  Tensor out;                                // out [T, H] in x's dtype or f32
  Tensor expert_map;                         // [global experts] i32, optional
  bool apply_router_weight_on_input = false;
};

struct MoeLayerArgs {
  LayerRef layer;
  Tensor x;             // [T, H] in the weights' dtype
  Tensor out;           // out [T, H] in x's dtype or f32; none with route_only
  Tensor topk_weights;  // out [T, K] f32, optional
  Tensor topk_ids;      // out [T, K] i32, u32 or i64, optional
  bool route_only = false;
  bool skip_shared_experts = false;
  Tensor router_input;  // [T, H], optional: what the router reads in place of x
  // [T, K] f32 and [T, K] i32, u32 or i64, both or neither: they stand in for the router.
  Tensor given_weights;
  Tensor given_ids;
  bool skip_routed_experts = false;
  Tensor input_ids;   // [T] i32 or i64: the tokens' ids, which only LayerRouting::kTokenIds reads
  Tensor is_padding;  // [T] bool, optional: the router picks no expert for these rows
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_OPS_H_
