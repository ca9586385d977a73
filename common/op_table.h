// The operands of every op, for all the code that handles them alike: the daemon's decoder and its
// steps, the C++ client's encoder and the Python binding. op_fields.h explains the terms.
//
// A field has one name in the kernel's struct, the request, the response and the client's struct.
// Python passes inputs, outputs and scalars in the order of their lists.

#ifndef EXPERTD_COMMON_OP_TABLE_H_
#define EXPERTD_COMMON_OP_TABLE_H_

#include "common/op_fields.h"

// The ops that have an RPC, as X(Name, name, Response). Each has the entry op_table::Name, the
// messages v1::NameRequest and v1::Response, the field `name` in v1::OpRequest and v1::OpResponse,
// and the method Client::Name, which takes a NameArgs. EXPERTD_OPS lists the ops that are steps.
#define EXPERTD_OP_RPCS(X)                                                                    \
  X(TopkSoftmax, topk_softmax, RouteResponse)                                                 \
  X(Route, route, RouteResponse)                                                              \
  X(MoeAlignBlockSize, moe_align_block_size, MoeAlignBlockSizeResponse)                       \
  X(MoePermute, moe_permute, MoePermuteResponse)                                              \
  X(MoeUnpermute, moe_unpermute, MoeUnpermuteResponse)                                        \
  X(MoeSum, moe_sum, MoeSumResponse)                                                          \
  X(FusedMoe, fused_moe, FusedMoeResponse)                                                    \
  X(MoeLayer, moe_layer, MoeLayerResponse)                                                    \
  X(PerTokenGroupQuant, per_token_group_quant, PerTokenGroupQuantResponse)                    \
  X(IndexerKQuantAndCache, indexer_k_quant_and_cache, IndexerKQuantAndCacheResponse)          \
  X(GatherIndexerKQuantCache, gather_indexer_k_quant_cache, GatherIndexerKQuantCacheResponse) \
  X(Fp8MqaLogits, fp8_mqa_logits, Fp8MqaLogitsResponse)                                       \
  X(Fp8PagedMqaLogits, fp8_paged_mqa_logits, Fp8MqaLogitsResponse)                            \
  X(TopKPerRowPrefill, top_k_per_row_prefill, TopKPerRowResponse)                             \
  X(TopKPerRowDecode, top_k_per_row_decode, TopKPerRowResponse)                               \
  X(IndexerSelect, indexer_select, IndexerSelectResponse)

namespace expertd::op_table {

// Every name that an operand has.
#define F EXPERTD_FIELD
// clang-format off
F(addend); F(apply_router_weight_on_input); F(b13); F(b2); F(bias); F(bias_mode); F(block_size);
F(block_table); F(clean); F(cu_seq_lens); F(defer_scale); F(drop_invalid_ids); F(epsilon);
F(expert_first_token_offset); F(expert_ids); F(expert_map); F(expert_scale); F(given_ids);
F(given_weights); F(group_scoring); F(group_size); F(index_offsets); F(indices); F(init_blocks);
F(input_ids); F(inv_permuted_idx); F(is_padding); F(k); F(key_scales); F(keys); F(local_blocks);
F(logits); F(mask); F(max_keys); F(n_group); F(next_n); F(num_experts); F(num_local_experts);
F(num_tokens_post_pad); F(out); F(permuted); F(permuted_idx); F(q); F(rank_by_logits);
F(raw_indices); F(relative); F(renormalize); F(route_only); F(router_input); F(row_ends);
F(row_starts); F(scale); F(scales); F(scoring); F(seq_lens); F(shared_slots);
F(skip_negative_slots); F(skip_routed_experts); F(skip_shared_experts); F(slot_mapping); F(softcap);
F(sorted_token_ids); F(sparse_block_size); F(tid2eid); F(token_expert_indices); F(tokens_per_key);
F(top_k); F(topk_group); F(topk_ids); F(topk_weights); F(translate); F(transposed_scales); F(ue8m0);
F(values); F(w13); F(w13_global_scale); F(w13_scale); F(w13_zeros); F(w2); F(w2_global_scale);
F(w2_scale); F(w2_zeros); F(weight); F(weights); F(x);
// clang-format on
#undef F

// Routing.

struct TopkSoftmax : Op {
  using Inputs = List<logits>;
  using Outputs = List<topk_weights, topk_ids, Optional<token_expert_indices>>;
  using Scalars = List<Interpreted<k>, renormalize>;
};

struct Route : Op {
  using Inputs = List<logits, bias, expert_scale, is_padding, input_ids, tid2eid>;
  using Outputs = TopkSoftmax::Outputs;
  using Scalars = List<Interpreted<k>, renormalize, Interpreted<scoring>, Interpreted<bias_mode>,
                       softcap, rank_by_logits, Interpreted<n_group>, Interpreted<topk_group>,
                       Interpreted<group_scoring>, Default<scale, 1.0F>, defer_scale,
                       Interpreted<shared_slots>>;
  using TokenRows = logits;
  static double MultiplyAdds(const auto& args) {
    return args.logits.shape[1] * (args.topk_ids.shape[1] + 32.0);
  }
};

struct Project : Op {
  using InternalInputs = List<x, weight, bias, addend>;
  using Outputs = List<out>;
  using TokenRows = x;
  static double MultiplyAdds(const auto& args) {
    return static_cast<double>(args.weight.shape[0]) * args.weight.shape[1];
  }
};

// Sorting and summing.

struct MoeAlignBlockSize : Op {
  using Inputs = List<topk_ids, expert_map>;
  using Outputs = List<sorted_token_ids, MinusOneIfEmpty<expert_ids>, num_tokens_post_pad>;
  using Scalars = List<num_experts, block_size, drop_invalid_ids>;
  using TokenRows = topk_ids;
};

struct MoePermute : Op {
  using Inputs = List<x, topk_ids, expert_map>;
  using Outputs = List<permuted, expert_first_token_offset, inv_permuted_idx, permuted_idx>;
  using Scalars = List<num_experts, Interpreted<num_local_experts>, drop_invalid_ids>;
  using TokenRows = x;
};

struct MoeUnpermute : Op {
  using Inputs = List<permuted, topk_weights, inv_permuted_idx, expert_first_token_offset>;
  using Outputs = List<out>;
  using TokenRows = topk_weights;
};

struct MoeSum : Op {
  using Inputs = List<x, topk_ids, expert_map>;
  using Outputs = List<out>;
  using Scalars = List<Default<scale, 1.0F>>;
  using TokenRows = x;
};

// Experts.

struct FusedMoe : Op {
  static constexpr Weights kWeights = Weights::kLayerOrHandle;
  using Inputs = List<x, topk_weights, topk_ids, expert_map>;
  using InternalInputs = List<addend>;
  using Outputs = List<out>;
  using Scalars = List<Interpreted<apply_router_weight_on_input>>;
  using TokenRows = x;
  static double MultiplyAdds(const auto& call) {
    return (call.spec.gated ? 3.0 : 2.0) * call.spec.hidden * call.spec.intermediate *
           call.segment.topk_ids.shape[1];
  }
};

struct MoeLayer : Op {
  static constexpr Weights kWeights = Weights::kLayer;
  using Inputs = List<x, router_input, given_weights, given_ids, input_ids, is_padding>;
  using Outputs = List<out, topk_weights, topk_ids>;
  using Scalars =
      List<route_only, Interpreted<skip_shared_experts>, Interpreted<skip_routed_experts>>;
};

// The tensors of LoadExperts, which is no op.
using ExpertTensors = List<w13, w2, b13, b2, w13_scale, w2_scale, w13_zeros, w2_zeros,
                           w13_global_scale, w2_global_scale>;

// The indexer.

struct PerTokenGroupQuant : Op {
  using Inputs = List<x>;
  using Outputs = List<values, scales>;
  using Scalars =
      List<Default<group_size, 128>, Default<epsilon, 1e-10F>, ue8m0, transposed_scales>;
  using TokenRows = x;
};

struct IndexerKQuantAndCache : Op {
  static constexpr Cache kCache = Cache::kStoresKeys;
  using Inputs = List<k, slot_mapping>;
  using Scalars = List<ue8m0, skip_negative_slots>;
  using TokenRows = k;
};

struct GatherIndexerKQuantCache : Op {
  static constexpr Cache kCache = Cache::kRead;
  using Inputs = List<block_table, cu_seq_lens>;
  using Outputs = List<InPart<keys>, InPart<key_scales>>;
  using TokenRows = keys;
};

struct Fp8MqaLogits : Op {
  using Inputs = List<q, keys, key_scales, weights, row_starts, row_ends>;
  using Outputs = List<InPartUnlessClean<logits>>;
  using Scalars = List<relative, clean>;
  using TokenRows = q;
};

struct Fp8PagedMqaLogits : Op {
  static constexpr Cache kCache = Cache::kRead;
  using Inputs = List<q, weights, seq_lens, block_table>;
  using Outputs = List<InPartUnlessClean<logits>>;
  using Scalars = List<clean>;
  using TokenRows = weights;
};

// One step serves two RPCs, which differ in the tensor that says where the windows end.
template <typename... Ends>
struct TopKPerRowWith : Op {
  using Inputs = List<logits, row_starts, Ends..., InTranslation<index_offsets>,
                      InTranslation<block_table>, InTranslation<cu_seq_lens>>;
  using Outputs = List<UnlessFailed<indices>, Optional<UnlessFailed<raw_indices>>>;
  using Scalars = List<Interpreted<top_k>, InTranslation<block_size>>;
  using TokenRows = logits;
};
struct TopKPerRow : TopKPerRowWith<row_ends, seq_lens> {};
struct TopKPerRowPrefill : TopKPerRowWith<row_ends> {};
struct TopKPerRowDecode : TopKPerRowWith<seq_lens> {
  using Scalars = List<Interpreted<top_k>, InTranslation<block_size>, Default<next_n, 1>>;
};

struct IndexerSelect : Op {
  static constexpr Cache kCache = Cache::kStoresKeys;
  using Inputs =
      List<k, slot_mapping, q, weights, block_table, cu_seq_lens, seq_lens, row_ends, mask>;
  using Outputs = List<UnlessFailed<indices>>;
  using Scalars = List<Interpreted<top_k>, ue8m0, translate, Default<tokens_per_key, 1>, max_keys,
                       sparse_block_size, init_blocks, local_blocks>;
  using TokenRows = q;
};

}  // namespace expertd::op_table

#endif  // EXPERTD_COMMON_OP_TABLE_H_
