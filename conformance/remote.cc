#include "conformance/remote.h"

#include <cstring>
#include <utility>
#include <vector>

#include "service/base/status.h"

namespace expertd::conformance {
namespace {

// The same view, of the caller's memory.
Tensor HostTensor(const ExpertdTensor& tensor) {
  return Tensor::Host(tensor.data, static_cast<DType>(tensor.dtype),
                      Dims(tensor.shape, tensor.shape + tensor.rank),
                      Dims(tensor.strides, tensor.strides + tensor.rank));
}

// A second image, on the device, for the tensors that a transport cannot carry.
struct Annex {
  Region region;
  std::vector<ExpertdTensor> tensors;  // Those that calls have taken from it.
};

absl::Status TakeBack(Annex& annex, const Arena& memory, Image& image) {
  if (annex.tensors.empty()) return absl::OkStatus();
  Image annexed(image.size());
  EXPERTD_RETURN_IF_ERROR(annex.region.Read(0, annexed.data(), annexed.size()));
  for (const ExpertdTensor& tensor : std::exchange(annex.tensors, {})) {
    Copy(memory.Rebase(tensor, image.data()), memory.Rebase(tensor, annexed.data()));
  }
  return absl::OkStatus();
}

// Turns each op's arguments into a call on an image of the problem's memory.
class Caller {
 public:
  // The image lies in `region` unless that is null.
  Caller(const Client& client, const std::string& device, const Arena& memory, Image& image,
         const Region* region, Annex& annex)
      : client_(client),
        options_{.device = device, .report = true},
        memory_(memory),
        image_(image),
        region_(region),
        annex_(annex) {}

  Client::Result Call(const ExpertdRouteArgs& args) const {
    return client_.Route(
        {.logits = View(args.logits),
         .k = args.topk_ids.shape[1],
         .renormalize = args.renormalize != 0,
         .topk_weights = View(args.topk_weights),
         .topk_ids = View(args.topk_ids),
         .token_expert_indices = View(args.token_expert_indices),
         .scoring = static_cast<Scoring>(args.scoring),
         .bias = View(args.bias),
         .bias_mode = args.bias_on_logits ? BiasMode::kLogits : BiasMode::kSelection,
         .softcap = args.softcap,
         .rank_by_logits = args.rank_by_logits != 0,
         .n_group = args.n_group,
         .topk_group = args.topk_group,
         .group_scoring = GroupScoringOf(args),
         .scale = args.scale,
         .defer_scale = args.defer_scale != 0,
         .expert_scale = View(args.expert_scale),
         .is_padding = View(args.is_padding),
         .shared_slots = args.shared_slots,
         .input_ids = View(args.input_ids),
         .tid2eid = View(args.tid2eid)},
        options_);
  }

  Client::Result TopkSoftmax(const ExpertdRouteArgs& args) const {
    return client_.TopkSoftmax({.logits = View(args.logits),
                                .k = args.topk_ids.shape[1],
                                .renormalize = args.renormalize != 0,
                                .topk_weights = View(args.topk_weights),
                                .topk_ids = View(args.topk_ids),
                                .token_expert_indices = View(args.token_expert_indices)},
                               options_);
  }

  Client::Result Call(const ExpertdProjectArgs&) const {
    return absl::UnimplementedError("Project has no RPC");
  }

  Client::Result Call(const ops::FusedMoeCall& call, uint64_t experts) const {
    return client_.FusedMoe({.experts = experts,
                             .x = View(call.segment.x),
                             .topk_weights = View(call.segment.topk_weights),
                             .topk_ids = View(call.segment.topk_ids),
                             .out = View(call.segment.out),
                             .expert_map = View(call.segment.expert_map),
                             .apply_router_weight_on_input = call.args.weight_on_input != 0},
                            options_);
  }

  Client::Result Call(const ExpertdMoeAlignBlockSizeArgs& args) const {
    return client_.MoeAlignBlockSize({.topk_ids = View(args.topk_ids),
                                      .num_experts = args.num_experts,
                                      .block_size = args.block_size,
                                      .expert_map = View(args.expert_map),
                                      .sorted_token_ids = View(args.sorted_token_ids),
                                      .expert_ids = View(args.expert_ids),
                                      .num_tokens_post_pad = View(args.num_tokens_post_pad),
                                      .drop_invalid_ids = args.drop_invalid_ids != 0},
                                     options_);
  }

  Client::Result Call(const ExpertdMoePermuteArgs& args) const {
    return client_.MoePermute({.x = View(args.x),
                               .topk_ids = View(args.topk_ids),
                               .num_experts = args.num_experts,
                               .num_local_experts = args.expert_first_token_offset.shape[0] - 1,
                               .expert_map = View(args.expert_map),
                               .permuted = View(args.permuted),
                               .expert_first_token_offset = View(args.expert_first_token_offset),
                               .inv_permuted_idx = View(args.inv_permuted_idx),
                               .permuted_idx = View(args.permuted_idx),
                               .drop_invalid_ids = args.drop_invalid_ids != 0},
                              options_);
  }

  Client::Result Call(const ExpertdMoeUnpermuteArgs& args) const {
    return client_.MoeUnpermute({.permuted = View(args.permuted),
                                 .topk_weights = View(args.topk_weights),
                                 .inv_permuted_idx = View(args.inv_permuted_idx),
                                 .expert_first_token_offset = View(args.expert_first_token_offset),
                                 .out = View(args.out)},
                                options_);
  }

  Client::Result Call(const ExpertdMoeSumArgs& args) const {
    return client_.MoeSum({.x = View(args.x),
                           .topk_ids = View(args.topk_ids),
                           .expert_map = View(args.expert_map),
                           .scale = args.scale,
                           .out = View(args.out)},
                          options_);
  }

  Client::Result Call(const ExpertdPerTokenGroupQuantArgs& args) const {
    return client_.PerTokenGroupQuant({.x = View(args.x),
                                       .values = View(args.values),
                                       .scales = View(args.scales),
                                       .group_size = args.group_size,
                                       .epsilon = args.epsilon,
                                       .ue8m0 = args.ue8m0 != 0,
                                       .transposed_scales = args.transposed_scales != 0},
                                      options_);
  }

  Client::Result Call(const ExpertdIndexerKQuantAndCacheArgs& args) const {
    return client_.IndexerKQuantAndCache({.k = View(args.k),
                                          .slot_mapping = View(args.slot_mapping),
                                          .cache = Cache(args.cache),
                                          .ue8m0 = args.ue8m0 != 0,
                                          .skip_negative_slots = args.skip_negative_slots != 0},
                                         options_);
  }

  Client::Result Call(const ExpertdGatherIndexerKQuantCacheArgs& args) const {
    return client_.GatherIndexerKQuantCache({.cache = Cache(args.cache),
                                             .block_table = View(args.block_table),
                                             .cu_seq_lens = View(args.cu_seq_lens),
                                             .keys = Kept(args.keys),
                                             .key_scales = Kept(args.key_scales)},
                                            options_);
  }

  Client::Result Call(const ExpertdFp8MqaLogitsArgs& args) const {
    return client_.Fp8MqaLogits({.q = View(args.q),
                                 .keys = View(args.keys),
                                 .key_scales = View(args.key_scales),
                                 .weights = View(args.weights),
                                 .row_starts = View(args.row_starts),
                                 .row_ends = View(args.row_ends),
                                 .logits = args.clean ? View(args.logits) : Kept(args.logits),
                                 .relative = args.relative != 0,
                                 .clean = args.clean != 0},
                                options_);
  }

  Client::Result Call(const ExpertdFp8PagedMqaLogitsArgs& args) const {
    return client_.Fp8PagedMqaLogits({.q = View(args.q),
                                      .cache = Cache(args.cache),
                                      .weights = View(args.weights),
                                      .seq_lens = View(args.seq_lens),
                                      .block_table = View(args.block_table),
                                      .logits = args.clean ? View(args.logits) : Kept(args.logits),
                                      .clean = args.clean != 0},
                                     options_);
  }

  Client::Result Call(const ExpertdIndexerSelectArgs& args) const {
    return client_.IndexerSelect({.k = View(args.k),
                                  .slot_mapping = View(args.slot_mapping),
                                  .q = View(args.q),
                                  .weights = View(args.weights),
                                  .cache = Cache(args.cache),
                                  .block_table = View(args.block_table),
                                  .cu_seq_lens = View(args.cu_seq_lens),
                                  .seq_lens = View(args.seq_lens),
                                  .top_k = args.indices.shape[1],
                                  .indices = View(args.indices),
                                  .ue8m0 = args.ue8m0 != 0,
                                  .translate = args.translate != 0,
                                  .tokens_per_key = args.tokens_per_key,
                                  .max_keys = args.max_keys,
                                  .row_ends = View(args.row_ends),
                                  .mask = View(args.mask),
                                  .sparse_block_size = args.sparse_block_size,
                                  .init_blocks = args.init_blocks,
                                  .local_blocks = args.local_blocks},
                                 options_);
  }

  Client::Result Call(const ExpertdTopKPerRowArgs& args) const {
    const IndexTranslation translation = {.index_offsets = View(args.index_offsets),
                                          .block_table = View(args.block_table),
                                          .block_size = args.block_size,
                                          .cu_seq_lens = View(args.cu_seq_lens)};
    if (Present(args.row_ends)) {
      return client_.TopKPerRowPrefill({.logits = View(args.logits),
                                        .row_starts = View(args.row_starts),
                                        .row_ends = View(args.row_ends),
                                        .top_k = args.indices.shape[1],
                                        .indices = View(args.indices),
                                        .raw_indices = View(args.raw_indices),
                                        .translation = translation},
                                       options_);
    }
    return client_.TopKPerRowDecode({.logits = View(args.logits),
                                     .row_starts = View(args.row_starts),
                                     .seq_lens = View(args.seq_lens),
                                     .next_n = args.next_n,
                                     .top_k = args.indices.shape[1],
                                     .indices = View(args.indices),
                                     .raw_indices = View(args.raw_indices),
                                     .translation = translation},
                                    options_);
  }

  Client::Result Call(const LayerCall& call) const {
    return client_.MoeLayer({.layer = {.layer = call.index},
                             .x = View(call.args.x),
                             .out = View(call.args.out),
                             .topk_weights = View(call.args.topk_weights),
                             .topk_ids = View(call.args.topk_ids),
                             .route_only = call.args.route_only,
                             .skip_shared_experts = call.args.skip_shared,
                             .router_input = View(call.args.router_input),
                             .input_ids = View(call.args.input_ids),
                             .is_padding = View(call.args.is_padding)},
                            options_);
  }

 private:
  // The default, wherever that means the same.
  static GroupScoring GroupScoringOf(const ExpertdRouteArgs& args) {
    const bool selection_bias = Present(args.bias) && !args.bias_on_logits;
    if (selection_bias == (args.group_top2 != 0)) return GroupScoring::kAuto;
    return args.group_top2 ? GroupScoring::kTop2Sum : GroupScoring::kMax;
  }

  Tensor View(const ExpertdTensor& tensor) const {
    Tensor view = HostTensor(memory_.Rebase(tensor, image_.data()));
    if (region_ != nullptr && Present(tensor)) view.region = region_->At(memory_.Offset(tensor));
    return view;
  }

  Tensor Annexed(const ExpertdTensor& tensor) const {
    annex_.tensors.push_back(tensor);
    Tensor view = HostTensor(tensor);
    view.region = annex_.region.At(memory_.Offset(tensor));
    return view;
  }

  // Only a region keeps what is not written of an output.
  Tensor Kept(const ExpertdTensor& tensor) const {
    return region_ == nullptr ? Annexed(tensor) : View(tensor);
  }

  IndexerCache Cache(const ExpertdIndexerCache& cache) const {
    return {Annexed(cache.blocks), static_cast<DType>(cache.format), cache.preshuffled != 0};
  }

  const Client& client_;
  const CallOptions options_;
  const Arena& memory_;
  Image& image_;
  const Region* region_;
  Annex& annex_;
};

bool IsPlainSoftmax(const ExpertdRouteArgs& args) {
  return args.scoring == EXPERTD_SOFTMAX && args.softcap == 0 && args.scale == 1 &&
         args.n_group == 0 && args.shared_slots == 0 && !args.rank_by_logits &&
         !Present(args.bias) && !Present(args.expert_scale) && !Present(args.is_padding) &&
         !Present(args.tid2eid);
}

Client::Result CallStep(const Caller& caller, const ops::Step& step, const Experts& experts) {
  const auto* route = std::get_if<ExpertdRouteArgs>(&step.arguments());
  if (route != nullptr && IsPlainSoftmax(*route)) return caller.TopkSoftmax(*route);
  const auto call = [&](const auto& args) {
    if constexpr (requires { args.segment; }) {
      return caller.Call(args, experts.handle());
    } else {
      return caller.Call(args);
    }
  };
  return std::visit(call, step.arguments());
}

absl::StatusOr<Experts> Load(const Client& client, const std::string& device,
                             const Problem& problem) {
  if (problem.layer || !problem.routed) return Experts();
  const ops::StackedExperts& stacked = problem.routed->stacked;
  const auto& [kind, limit, alpha, beta, linear_beta] = problem.routed->activation;
  const ExpertdFusedMoeArgs& args = std::get<ops::FusedMoeCall>(problem.steps[0].arguments()).args;
  return client.LoadExperts(
      {.w13 = HostTensor(stacked.w13),
       .w2 = HostTensor(stacked.w2),
       .b13 = HostTensor(stacked.b13),
       .b2 = HostTensor(stacked.b2),
       .activation = {static_cast<ActivationKind>(kind), limit, alpha, beta, linear_beta},
       .layout = static_cast<expertd::GateLayout>(stacked.layout),
       .device = device,
       .first_expert = args.first_expert,
       .global_experts = args.global_experts,
       .format = static_cast<WeightFormat>(stacked.format),
       .w13_scale = HostTensor(stacked.w13_scale),
       .w2_scale = HostTensor(stacked.w2_scale),
       .w13_zeros = HostTensor(stacked.w13_zeros),
       .w2_zeros = HostTensor(stacked.w2_zeros),
       .dtype = static_cast<DType>(stacked.dtype),
       .group_size = stacked.group_size,
       .w13_global_scale = HostTensor(stacked.w13_global_scale),
       .w2_global_scale = HostTensor(stacked.w2_global_scale)});
}

absl::StatusOr<Annex> MakeAnnex(const Client& client, const std::string& device,
                                const Problem& problem, const Image& image) {
  Annex annex;
  if (problem.layer || problem.steps[0].op() < EXPERTD_OP_INDEXER_K_QUANT_AND_CACHE) return annex;
  EXPERTD_ASSIGN_OR_RETURN(
      annex.region, client.CreateRegion({.bytes = image.size(), .device = device, .map = false}));
  EXPERTD_RETURN_IF_ERROR(annex.region.Write(0, image.data(), image.size()));
  return annex;
}

}  // namespace

absl::Status Remote::Run(const Comparator& comparator) {
  const Problem& problem = comparator.problem();
  EXPERTD_ASSIGN_OR_RETURN(const Experts experts, Load(client_, device_, problem));
  EXPERTD_RETURN_IF_ERROR(Reserve(problem.memory.bytes()));
  return comparator.Try([&](int) { return Execute(problem, experts); });
}

absl::Status Remote::Reserve(uint64_t bytes) {
  if (transport_ == Transport::kInline || region_.bytes() >= bytes) return absl::OkStatus();
  const bool host = transport_ == Transport::kHostRegion;
  EXPERTD_ASSIGN_OR_RETURN(
      region_,
      client_.CreateRegion({.bytes = 2 * bytes, .device = host ? "" : device_, .map = host}));
  return absl::OkStatus();
}

absl::StatusOr<Outcome> Remote::Execute(const Problem& problem, const Experts& experts) {
  Outcome outcome = {problem.memory.Snapshot()};
  Image& image = outcome.image;
  if (transport_ == Transport::kHostRegion) std::memcpy(region_.data(), image.data(), image.size());
  if (transport_ == Transport::kDeviceRegion) {
    EXPERTD_RETURN_IF_ERROR(region_.Write(0, image.data(), image.size()));
  }
  EXPERTD_ASSIGN_OR_RETURN(Annex annex, MakeAnnex(client_, device_, problem, image));
  const Caller caller(client_, device_, problem.memory, image,
                      transport_ == Transport::kInline ? nullptr : &region_, annex);
  if (problem.layer) outcome.statuses.push_back(caller.Call(*problem.layer).status());
  for (const ops::Step& step : problem.steps) {
    const Client::Result result = CallStep(caller, step, experts);
    outcome.statuses.push_back(result.status());
    const CallReport report = result.value_or(CallReport());
    for (const std::string& kernel : report.kernels) {
      outcome.quantising = std::max(outcome.quantising, quantises_(kernel));
      kernels_.insert(kernel);
    }
    // The next step may send this one's output.
    if (transport_ == Transport::kInline) {
      EXPERTD_RETURN_IF_ERROR(TakeBack(annex, problem.memory, image));
    }
  }
  if (transport_ == Transport::kHostRegion) std::memcpy(image.data(), region_.data(), image.size());
  if (transport_ == Transport::kDeviceRegion) {
    EXPERTD_RETURN_IF_ERROR(region_.Read(0, image.data(), image.size()));
  }
  EXPERTD_RETURN_IF_ERROR(TakeBack(annex, problem.memory, image));
  return outcome;
}

}  // namespace expertd::conformance
