// The client's op calls.

#include "client/cpp/macros.h"
#include "client/cpp/ops/op_call.h"
#include "client/cpp/ops/wire.h"
#include "client/cpp/shards/sharded_layer.h"
#include "expertd/client.h"

namespace expertd {
inline namespace api {
namespace {

absl::Status EncodeCache(const IndexerCache& cache, v1::IndexerCache* message) {
  if (!cache.blocks.region) {
    return absl::InvalidArgumentError(
        "cache is not in a region, but it is used in place and must be");
  }
  message->set_format(static_cast<v1::DType>(cache.format));
  message->set_preshuffled(cache.preshuffled);
  return EncodeInputs({{"blocks", cache.blocks}}, message);
}

// `ends` is the tensor that says where the windows end.
template <typename Request, typename Args>
Client::Result RunTopK(OpCall& call, Request& request, const Args& args, TensorField ends) {
  const IndexTranslation& translation = args.translation;
  request.set_top_k(args.top_k);
  request.set_block_size(translation.block_size);
  return call.Run(request,
                  {{"logits", args.logits},
                   {"row_starts", args.row_starts},
                   ends,
                   {"index_offsets", translation.index_offsets},
                   {"block_table", translation.block_table},
                   {"cu_seq_lens", translation.cu_seq_lens}},
                  {{"indices", args.indices}, {"raw_indices", args.raw_indices}});
}

}  // namespace

Client::Result Client::TopkSoftmax(const TopkSoftmaxArgs& args, const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_topk_softmax();
  request.set_k(args.k);
  request.set_renormalize(args.renormalize);
  return call.Run(request, {{"logits", args.logits}},
                  {{"topk_weights", args.topk_weights},
                   {"topk_ids", args.topk_ids},
                   {"token_expert_indices", args.token_expert_indices}});
}

Client::Result Client::Route(const RouteArgs& args, const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_route();
  request.set_k(args.k);
  request.set_renormalize(args.renormalize);
  request.set_scoring(static_cast<v1::Scoring>(args.scoring));
  request.set_bias_mode(static_cast<v1::BiasMode>(args.bias_mode));
  request.set_softcap(args.softcap);
  request.set_rank_by_logits(args.rank_by_logits);
  request.set_n_group(args.n_group);
  request.set_topk_group(args.topk_group);
  request.set_group_scoring(static_cast<v1::GroupScoring>(args.group_scoring));
  request.set_scale(args.scale);
  request.set_defer_scale(args.defer_scale);
  request.set_shared_slots(args.shared_slots);
  return call.Run(request,
                  {{"logits", args.logits},
                   {"bias", args.bias},
                   {"expert_scale", args.expert_scale},
                   {"is_padding", args.is_padding},
                   {"input_ids", args.input_ids},
                   {"tid2eid", args.tid2eid}},
                  {{"topk_weights", args.topk_weights},
                   {"topk_ids", args.topk_ids},
                   {"token_expert_indices", args.token_expert_indices}});
}

Client::Result Client::MoeAlignBlockSize(const MoeAlignBlockSizeArgs& args,
                                         const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_moe_align_block_size();
  request.set_num_experts(args.num_experts);
  request.set_block_size(args.block_size);
  request.set_drop_invalid_ids(args.drop_invalid_ids);
  return call.Run(request, {{"topk_ids", args.topk_ids}, {"expert_map", args.expert_map}},
                  {{"sorted_token_ids", args.sorted_token_ids},
                   {"expert_ids", args.expert_ids},
                   {"num_tokens_post_pad", args.num_tokens_post_pad}});
}

Client::Result Client::MoePermute(const MoePermuteArgs& args, const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_moe_permute();
  request.set_num_experts(args.num_experts);
  request.set_num_local_experts(args.num_local_experts);
  request.set_drop_invalid_ids(args.drop_invalid_ids);
  return call.Run(request,
                  {{"x", args.x}, {"topk_ids", args.topk_ids}, {"expert_map", args.expert_map}},
                  {{"permuted", args.permuted},
                   {"expert_first_token_offset", args.expert_first_token_offset},
                   {"inv_permuted_idx", args.inv_permuted_idx},
                   {"permuted_idx", args.permuted_idx}});
}

Client::Result Client::MoeUnpermute(const MoeUnpermuteArgs& args,
                                    const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_moe_unpermute();
  return call.Run(request,
                  {{"permuted", args.permuted},
                   {"topk_weights", args.topk_weights},
                   {"inv_permuted_idx", args.inv_permuted_idx},
                   {"expert_first_token_offset", args.expert_first_token_offset}},
                  {{"out", args.out}});
}

Client::Result Client::MoeSum(const MoeSumArgs& args, const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_moe_sum();
  request.set_scale(args.scale);
  return call.Run(request,
                  {{"x", args.x}, {"topk_ids", args.topk_ids}, {"expert_map", args.expert_map}},
                  {{"out", args.out}});
}

Client::Result Client::FusedMoe(const FusedMoeArgs& args, const CallOptions& options) const {
  if (shard_set_ && !options.stream) return RunSharded(*shard_set_, args, options);
  OpCall call(*this, options);
  auto& request = *call.op().mutable_fused_moe();
  if (const auto* layer = std::get_if<LayerRef>(&args.experts)) {
    Encode(*layer, request.mutable_layer());
  } else {
    request.set_handle(std::get<uint64_t>(args.experts));
  }
  request.set_apply_router_weight_on_input(args.apply_router_weight_on_input);
  return call.Run(request,
                  {{"x", args.x},
                   {"topk_weights", args.topk_weights},
                   {"topk_ids", args.topk_ids},
                   {"expert_map", args.expert_map}},
                  {{"out", args.out}});
}

Client::Result Client::MoeLayer(const MoeLayerArgs& args, const CallOptions& options) const {
  if (shard_set_ && !options.stream) return RunSharded(*shard_set_, args, options);
  OpCall call(*this, options);
  auto& request = *call.op().mutable_moe_layer();
  Encode(args.layer, request.mutable_layer());
  request.set_route_only(args.route_only);
  request.set_skip_shared_experts(args.skip_shared_experts);
  request.set_skip_routed_experts(args.skip_routed_experts);
  return call.Run(
      request,
      {{"x", args.x},
       {"router_input", args.router_input},
       {"given_weights", args.given_weights},
       {"given_ids", args.given_ids}},
      {{"out", args.out}, {"topk_weights", args.topk_weights}, {"topk_ids", args.topk_ids}});
}

Client::Result Client::PerTokenGroupQuant(const PerTokenGroupQuantArgs& args,
                                          const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_per_token_group_quant();
  request.set_group_size(args.group_size);
  request.set_epsilon(args.epsilon);
  request.set_ue8m0(args.ue8m0);
  request.set_transposed_scales(args.transposed_scales);
  return call.Run(request, {{"x", args.x}}, {{"values", args.values}, {"scales", args.scales}});
}

Client::Result Client::IndexerKQuantAndCache(const IndexerKQuantAndCacheArgs& args,
                                             const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_indexer_k_quant_and_cache();
  EXPERTD_CLIENT_TRY(EncodeCache(args.cache, request.mutable_cache()));
  request.set_ue8m0(args.ue8m0);
  request.set_skip_negative_slots(args.skip_negative_slots);
  return call.Run(request, {{"k", args.k}, {"slot_mapping", args.slot_mapping}}, {});
}

Client::Result Client::GatherIndexerKQuantCache(const GatherIndexerKQuantCacheArgs& args,
                                                const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_gather_indexer_k_quant_cache();
  EXPERTD_CLIENT_TRY(EncodeCache(args.cache, request.mutable_cache()));
  return call.Run(request, {{"block_table", args.block_table}, {"cu_seq_lens", args.cu_seq_lens}},
                  {{"keys", args.keys}, {"key_scales", args.key_scales}});
}

Client::Result Client::Fp8MqaLogits(const Fp8MqaLogitsArgs& args,
                                    const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_fp8_mqa_logits();
  request.set_relative(args.relative);
  request.set_clean(args.clean);
  return call.Run(request,
                  {{"q", args.q},
                   {"keys", args.keys},
                   {"key_scales", args.key_scales},
                   {"weights", args.weights},
                   {"row_starts", args.row_starts},
                   {"row_ends", args.row_ends}},
                  {{"logits", args.logits}});
}

Client::Result Client::Fp8PagedMqaLogits(const Fp8PagedMqaLogitsArgs& args,
                                         const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_fp8_paged_mqa_logits();
  EXPERTD_CLIENT_TRY(EncodeCache(args.cache, request.mutable_cache()));
  request.set_clean(args.clean);
  return call.Run(request,
                  {{"q", args.q},
                   {"weights", args.weights},
                   {"seq_lens", args.seq_lens},
                   {"block_table", args.block_table}},
                  {{"logits", args.logits}});
}

Client::Result Client::TopKPerRowPrefill(const TopKPerRowPrefillArgs& args,
                                         const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_top_k_per_row_prefill();
  return RunTopK(call, request, args, {"row_ends", args.row_ends});
}

Client::Result Client::TopKPerRowDecode(const TopKPerRowDecodeArgs& args,
                                        const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_top_k_per_row_decode();
  request.set_next_n(args.next_n);
  return RunTopK(call, request, args, {"seq_lens", args.seq_lens});
}

Client::Result Client::IndexerSelect(const IndexerSelectArgs& args,
                                     const CallOptions& options) const {
  OpCall call(*this, options);
  auto& request = *call.op().mutable_indexer_select();
  EXPERTD_CLIENT_TRY(EncodeCache(args.cache, request.mutable_cache()));
  request.set_top_k(args.top_k);
  request.set_ue8m0(args.ue8m0);
  request.set_translate(args.translate);
  request.set_tokens_per_key(args.tokens_per_key);
  request.set_max_keys(args.max_keys);
  return call.Run(request,
                  {{"k", args.k},
                   {"slot_mapping", args.slot_mapping},
                   {"q", args.q},
                   {"weights", args.weights},
                   {"block_table", args.block_table},
                   {"cu_seq_lens", args.cu_seq_lens},
                   {"seq_lens", args.seq_lens}},
                  {{"indices", args.indices}});
}

}  // namespace api
}  // namespace expertd
