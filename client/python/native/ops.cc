// Each op takes a tuple of inputs, a tuple of outputs, the call's options and then its
// scalars, and returns Call::unstaged(): 0 if it ran.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "client/python/native/call.h"
#include "client/python/native/support.h"

namespace expertd::python {
namespace {

using Fields = std::initializer_list<Call::Field>;

struct Given {
  const Session& session;
  nb::handle inputs;
  nb::handle outputs;
  const nb::dict& options;
};

// The fields are members of `args`.
template <typename Args>
uint32_t Run(const Given& given,
             Client::Result (Client::*op)(const Args&, const CallOptions&) const, const Args& args,
             Fields inputs, Fields outputs) {
  Call call(given.session, /*borrow_host=*/!given.session.local());
  call.Bind(given.inputs, Access::kRead, inputs);
  call.Bind(given.outputs, Access::kWrite, outputs);
  if constexpr (requires { args.cache; }) {
    if (!args.cache.blocks.region) {
      Check(absl::InvalidArgumentError(
          "cache is not in a region of this client, but it is used in place and must be: make it "
          "with Client.indexer_cache, or over a Unix socket with Client.empty"));
    }
  }
  return call.RunOp(given.options, [&](const CallOptions& options) {
    return (given.session.client().*op)(args, options);
  });
}

uint32_t TopkSoftmax(const Session& session, nb::handle inputs, nb::handle outputs,
                     const nb::dict& options, int64_t k, bool renormalize) {
  TopkSoftmaxArgs args = {.k = k, .renormalize = renormalize};
  return Run({session, inputs, outputs, options}, &Client::TopkSoftmax, args,
             {{"logits", args.logits}},
             {{"topk_weights", args.topk_weights},
              {"topk_ids", args.topk_ids},
              {"token_expert_indices", args.token_expert_indices}});
}

uint32_t Route(const Session& session, nb::handle inputs, nb::handle outputs,
               const nb::dict& options, int64_t k, bool renormalize, int scoring, int bias_mode,
               float softcap, bool rank_by_logits, int64_t n_group, int64_t topk_group,
               int group_scoring, float scale, bool defer_scale, int64_t shared_slots) {
  RouteArgs args = {.k = k,
                    .renormalize = renormalize,
                    .scoring = Scoring{scoring},
                    .bias_mode = BiasMode{bias_mode},
                    .softcap = softcap,
                    .rank_by_logits = rank_by_logits,
                    .n_group = n_group,
                    .topk_group = topk_group,
                    .group_scoring = GroupScoring{group_scoring},
                    .scale = scale,
                    .defer_scale = defer_scale,
                    .shared_slots = shared_slots};
  return Run({session, inputs, outputs, options}, &Client::Route, args,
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

uint32_t MoeAlignBlockSize(const Session& session, nb::handle inputs, nb::handle outputs,
                           const nb::dict& options, int64_t num_experts, int64_t block_size,
                           bool drop_invalid_ids) {
  MoeAlignBlockSizeArgs args = {
      .num_experts = num_experts, .block_size = block_size, .drop_invalid_ids = drop_invalid_ids};
  return Run({session, inputs, outputs, options}, &Client::MoeAlignBlockSize, args,
             {{"topk_ids", args.topk_ids}, {"expert_map", args.expert_map}},
             {{"sorted_token_ids", args.sorted_token_ids},
              {"expert_ids", args.expert_ids},
              {"num_tokens_post_pad", args.num_tokens_post_pad}});
}

uint32_t MoePermute(const Session& session, nb::handle inputs, nb::handle outputs,
                    const nb::dict& options, int64_t num_experts, int64_t num_local_experts,
                    bool drop_invalid_ids) {
  MoePermuteArgs args = {.num_experts = num_experts,
                         .num_local_experts = num_local_experts,
                         .drop_invalid_ids = drop_invalid_ids};
  return Run({session, inputs, outputs, options}, &Client::MoePermute, args,
             {{"x", args.x}, {"topk_ids", args.topk_ids}, {"expert_map", args.expert_map}},
             {{"permuted", args.permuted},
              {"expert_first_token_offset", args.expert_first_token_offset},
              {"inv_permuted_idx", args.inv_permuted_idx},
              {"permuted_idx", args.permuted_idx}});
}

uint32_t MoeUnpermute(const Session& session, nb::handle inputs, nb::handle outputs,
                      const nb::dict& options) {
  MoeUnpermuteArgs args;
  return Run({session, inputs, outputs, options}, &Client::MoeUnpermute, args,
             {{"permuted", args.permuted},
              {"topk_weights", args.topk_weights},
              {"inv_permuted_idx", args.inv_permuted_idx},
              {"expert_first_token_offset", args.expert_first_token_offset}},
             {{"out", args.out}});
}

uint32_t MoeSum(const Session& session, nb::handle inputs, nb::handle outputs,
                const nb::dict& options, float scale) {
  MoeSumArgs args = {.scale = scale};
  return Run({session, inputs, outputs, options}, &Client::MoeSum, args,
             {{"x", args.x}, {"topk_ids", args.topk_ids}, {"expert_map", args.expert_map}},
             {{"out", args.out}});
}

// Runs a model's layer if there is no `handle`.
uint32_t FusedMoe(const Session& session, nb::handle inputs, nb::handle outputs,
                  const nb::dict& options, std::optional<uint64_t> handle, std::string model,
                  int64_t layer, bool apply_router_weight_on_input) {
  FusedMoeArgs args = {.experts = LayerRef{std::move(model), layer},
                       .apply_router_weight_on_input = apply_router_weight_on_input};
  if (handle) args.experts = *handle;
  return Run({session, inputs, outputs, options}, &Client::FusedMoe, args,
             {{"x", args.x},
              {"topk_weights", args.topk_weights},
              {"topk_ids", args.topk_ids},
              {"expert_map", args.expert_map}},
             {{"out", args.out}});
}

uint32_t MoeLayer(const Session& session, nb::handle inputs, nb::handle outputs,
                  const nb::dict& options, std::string model, int64_t layer, bool route_only,
                  bool skip_shared_experts) {
  MoeLayerArgs args = {.layer = {std::move(model), layer},
                       .route_only = route_only,
                       .skip_shared_experts = skip_shared_experts};
  return Run({session, inputs, outputs, options}, &Client::MoeLayer, args,
             {{"x", args.x}, {"router_input", args.router_input}},
             {{"out", args.out}, {"topk_weights", args.topk_weights}, {"topk_ids", args.topk_ids}});
}

uint32_t PerTokenGroupQuant(const Session& session, nb::handle inputs, nb::handle outputs,
                            const nb::dict& options, int64_t group_size, float epsilon, bool ue8m0,
                            bool transposed_scales) {
  PerTokenGroupQuantArgs args = {.group_size = group_size,
                                 .epsilon = epsilon,
                                 .ue8m0 = ue8m0,
                                 .transposed_scales = transposed_scales};
  return Run({session, inputs, outputs, options}, &Client::PerTokenGroupQuant, args,
             {{"x", args.x}}, {{"values", args.values}, {"scales", args.scales}});
}

uint32_t IndexerKQuantAndCache(const Session& session, nb::handle inputs, nb::handle outputs,
                               const nb::dict& options, int format, bool preshuffled, bool ue8m0,
                               bool skip_negative_slots) {
  IndexerKQuantAndCacheArgs args = {.cache = {{}, DType{format}, preshuffled},
                                    .ue8m0 = ue8m0,
                                    .skip_negative_slots = skip_negative_slots};
  return Run({session, inputs, outputs, options}, &Client::IndexerKQuantAndCache, args,
             {{"cache", args.cache.blocks}, {"k", args.k}, {"slot_mapping", args.slot_mapping}},
             {});
}

uint32_t GatherIndexerKQuantCache(const Session& session, nb::handle inputs, nb::handle outputs,
                                  const nb::dict& options, int format, bool preshuffled) {
  GatherIndexerKQuantCacheArgs args = {.cache = {{}, DType{format}, preshuffled}};
  return Run({session, inputs, outputs, options}, &Client::GatherIndexerKQuantCache, args,
             {{"cache", args.cache.blocks},
              {"block_table", args.block_table},
              {"cu_seq_lens", args.cu_seq_lens}},
             {{"keys", args.keys}, {"key_scales", args.key_scales}});
}

uint32_t Fp8MqaLogits(const Session& session, nb::handle inputs, nb::handle outputs,
                      const nb::dict& options, bool relative, bool clean) {
  Fp8MqaLogitsArgs args = {.relative = relative, .clean = clean};
  return Run({session, inputs, outputs, options}, &Client::Fp8MqaLogits, args,
             {{"q", args.q},
              {"keys", args.keys},
              {"key_scales", args.key_scales},
              {"weights", args.weights},
              {"row_starts", args.row_starts},
              {"row_ends", args.row_ends}},
             {{"logits", args.logits}});
}

uint32_t Fp8PagedMqaLogits(const Session& session, nb::handle inputs, nb::handle outputs,
                           const nb::dict& options, int format, bool preshuffled, bool clean) {
  Fp8PagedMqaLogitsArgs args = {.cache = {{}, DType{format}, preshuffled}, .clean = clean};
  return Run({session, inputs, outputs, options}, &Client::Fp8PagedMqaLogits, args,
             {{"cache", args.cache.blocks},
              {"q", args.q},
              {"weights", args.weights},
              {"seq_lens", args.seq_lens},
              {"block_table", args.block_table}},
             {{"logits", args.logits}});
}

uint32_t TopKPerRowPrefill(const Session& session, nb::handle inputs, nb::handle outputs,
                           const nb::dict& options, int64_t top_k, int64_t block_size) {
  TopKPerRowPrefillArgs args = {.top_k = top_k, .translation = {.block_size = block_size}};
  return Run({session, inputs, outputs, options}, &Client::TopKPerRowPrefill, args,
             {{"logits", args.logits},
              {"row_starts", args.row_starts},
              {"row_ends", args.row_ends},
              {"index_offsets", args.translation.index_offsets},
              {"block_table", args.translation.block_table},
              {"cu_seq_lens", args.translation.cu_seq_lens}},
             {{"indices", args.indices}, {"raw_indices", args.raw_indices}});
}

uint32_t TopKPerRowDecode(const Session& session, nb::handle inputs, nb::handle outputs,
                          const nb::dict& options, int64_t top_k, int64_t block_size,
                          int64_t next_n) {
  TopKPerRowDecodeArgs args = {
      .next_n = next_n, .top_k = top_k, .translation = {.block_size = block_size}};
  return Run({session, inputs, outputs, options}, &Client::TopKPerRowDecode, args,
             {{"logits", args.logits},
              {"row_starts", args.row_starts},
              {"seq_lens", args.seq_lens},
              {"index_offsets", args.translation.index_offsets},
              {"block_table", args.translation.block_table},
              {"cu_seq_lens", args.translation.cu_seq_lens}},
             {{"indices", args.indices}, {"raw_indices", args.raw_indices}});
}

uint32_t IndexerSelect(const Session& session, nb::handle inputs, nb::handle outputs,
                       const nb::dict& options, int format, bool preshuffled, int64_t top_k,
                       bool ue8m0, bool translate, int64_t tokens_per_key, int64_t max_keys) {
  IndexerSelectArgs args = {.cache = {{}, DType{format}, preshuffled},
                            .top_k = top_k,
                            .ue8m0 = ue8m0,
                            .translate = translate,
                            .tokens_per_key = tokens_per_key,
                            .max_keys = max_keys};
  return Run({session, inputs, outputs, options}, &Client::IndexerSelect, args,
             {{"cache", args.cache.blocks},
              {"k", args.k},
              {"slot_mapping", args.slot_mapping},
              {"q", args.q},
              {"weights", args.weights},
              {"block_table", args.block_table},
              {"cu_seq_lens", args.cu_seq_lens},
              {"seq_lens", args.seq_lens}},
             {{"indices", args.indices}});
}

// The tensors are in host memory.
Experts LoadExperts(const Session& session, nb::handle tensors, int kind,
                    std::optional<float> limit, std::optional<float> alpha,
                    std::optional<float> beta, std::optional<float> linear_beta, int layout,
                    std::string device, int64_t first_expert, int64_t global_experts, int format,
                    int dtype, int64_t group_size, std::optional<double> timeout) {
  LoadExpertsArgs args = {.activation = {ActivationKind{kind}, limit, alpha, beta, linear_beta},
                          .layout = GateLayout{layout},
                          .device = std::move(device),
                          .first_expert = first_expert,
                          .global_experts = global_experts,
                          .format = WeightFormat{format},
                          .dtype = DType{dtype},
                          .group_size = group_size};
  Call call(session, /*borrow_host=*/true);
  call.Bind(tensors, Access::kRead,
            {{"w13", args.w13},
             {"w2", args.w2},
             {"b13", args.b13},
             {"b2", args.b2},
             {"w13_scale", args.w13_scale},
             {"w2_scale", args.w2_scale},
             {"w13_zeros", args.w13_zeros},
             {"w2_zeros", args.w2_zeros}});
  if (call.unstaged() != 0) throw nb::type_error("the weights must be in host memory");
  const Timeout limit_of_call = TimeoutOf(nb::cast(timeout));
  absl::StatusOr<Experts> experts;
  call.Run([&] {
    experts = session.client().LoadExperts(args, limit_of_call);
    return experts.status();
  });
  return *std::move(experts);
}

}  // namespace

void DefineOps(nb::class_<Session>& session) {
  session.def("topk_softmax", TopkSoftmax)
      .def("route", Route)
      .def("moe_align_block_size", MoeAlignBlockSize)
      .def("moe_permute", MoePermute)
      .def("moe_unpermute", MoeUnpermute)
      .def("moe_sum", MoeSum)
      .def("fused_moe", FusedMoe)
      .def("moe_layer", MoeLayer)
      .def("per_token_group_quant", PerTokenGroupQuant)
      .def("indexer_k_quant_and_cache", IndexerKQuantAndCache)
      .def("gather_indexer_k_quant_cache", GatherIndexerKQuantCache)
      .def("fp8_mqa_logits", Fp8MqaLogits)
      .def("fp8_paged_mqa_logits", Fp8PagedMqaLogits)
      .def("top_k_per_row_prefill", TopKPerRowPrefill)
      .def("top_k_per_row_decode", TopKPerRowDecode)
      .def("indexer_select", IndexerSelect)
      .def("load_experts", LoadExperts);
}

}  // namespace expertd::python
