#include "client/cpp/shards/sharded_layer.h"

#include <algorithm>
#include <initializer_list>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/shards/scatter.h"
#include "client/cpp/shards/shard_set.h"
#include "client/cpp/wire/host_tensor.h"

namespace expertd {
inline namespace api {
namespace {

// A longer call goes in several rounds. That bounds a message, and the terms that are held.
constexpr int64_t kRoundBytes = 64 << 20;
// A smaller part of a tensor is not worth another thread.
constexpr int64_t kLeastPartBytes = 256 << 10;
constexpr int64_t kMostSummers = 4;
constexpr int64_t kMaxSlots = 64;
constexpr int64_t kAnySize = -1;
constexpr std::initializer_list<DType> kIdDTypes = {DType::kI32, DType::kU32, DType::kI64};

// Checks only what is needed to split a tensor by rows. The daemons check the rest.
absl::Status CheckMatrix(const char* name, const Tensor& tensor,
                         std::initializer_list<DType> dtypes, int64_t rows, int64_t columns) {
  const auto refuse = [&](const auto&... why) {
    return absl::InvalidArgumentError(absl::StrCat(name, why...));
  };
  if (tensor.dtype == DType::kAbsent) return refuse(" is missing");
  if (tensor.region) return refuse(" is in a region, but a client of several shards has none");
  EXPERTD_CLIENT_TRY(DenseBytes(name, tensor).status());
  if (std::ranges::count(dtypes, tensor.dtype) == 0) {
    const auto format = [](std::string* text, DType dtype) { *text += DTypeName(dtype); };
    return refuse(" is ", std::string(DTypeName(tensor.dtype)), ", but must be ",
                  absl::StrJoin(dtypes, " or ", format));
  }
  const Dims& shape = tensor.shape;
  if (shape.size() == 2 && (rows == kAnySize || shape[0] == rows) &&
      (columns == kAnySize || shape[1] == columns))
    return absl::OkStatus();
  const auto size = [](int64_t n) { return n == kAnySize ? "*" : absl::StrCat(n); };
  return refuse(" has shape [", absl::StrJoin(shape, ","), "], but needs [", size(rows), ",",
                size(columns), "]");
}

bool Has(const Tensor& tensor) { return tensor.dtype != DType::kAbsent; }

// Some rows of a call's tensors.
struct Tokens {
  Tensor x, weights, ids, out;
};

absl::StatusOr<const ModelInfo*> FindModel(const std::vector<ModelInfo>& models,
                                           const LayerRef& named) {
  const bool ambiguous = named.model.empty() && named.fingerprint.empty() && models.size() > 1;
  for (const ModelInfo& model : models) {
    const bool has_name =
        named.model.empty() || named.model == model.name || named.model == model.fingerprint;
    if (!ambiguous && has_name &&
        (named.fingerprint.empty() || named.fingerprint == model.fingerprint))
      return &model;
  }
  const std::string names = absl::StrJoin(models, ", ", [](std::string* text, const auto& model) {
    absl::StrAppend(text, "\"", absl::Utf8SafeCHexEscape(model.name), "\"");
  });
  if (!ambiguous) return absl::NotFoundError("there is no such model: the shards have " + names);
  return absl::InvalidArgumentError("the call names no model, but the shards have several: " +
                                    names);
}

class ShardedCall {
 public:
  using Op = absl::FunctionRef<Client::Result(const Client&, const LayerRef&, const Tokens&,
                                              const CallOptions&)>;

  ShardedCall(ShardSet& shard_set, const CallOptions& options)
      : shard_set_(shard_set), options_(options), deadline_(shard_set.Deadline(options.timeout)) {}

  absl::Status Find(const LayerRef& named) {
    if (named.shard || options_.record != nullptr) {
      return absl::InvalidArgumentError(
          "a client of several shards takes no shard and no recording");
    }
    EXPERTD_CLIENT_ASSIGN(model_, FindModel(shard_set_.models(), named));
    const ModelInfo& model = *model_;
    const auto layer = std::ranges::find(model.layers, named.layer, &LayerInfo::layer);
    if (layer == model.layers.end()) {
      return absl::NotFoundError(
          absl::StrCat("layer ", named.layer, " has no experts: the MoE layers are among ",
                       model.layers.front().layer, " to ", model.layers.back().layer));
    }
    layer_ = &*layer;
    return absl::OkStatus();
  }

  const LayerInfo& layer() const { return *layer_; }
  const CallReport& report() const { return report_; }

  absl::Status CheckInAndOut(const Tensor& x, const Tensor& out, int64_t width) const {
    const DType dtype = layer_->experts.dtype;
    EXPERTD_CLIENT_TRY(CheckMatrix("x", x, {dtype}, kAnySize, width));
    return CheckMatrix("out", out, {dtype, DType::kF32}, x.shape[0], width);
  }

  // Calls `round` with the first token and the number of tokens of each.
  static absl::Status ForEachRound(const Tensor& x,
                                   absl::FunctionRef<absl::Status(int64_t, int64_t)> round) {
    const int64_t most = std::max<int64_t>(1, kRoundBytes / (x.shape[1] * sizeof(float)));
    for (int64_t begin = 0; begin < x.shape[0]; begin += most) {
      EXPERTD_CLIENT_TRY(round(begin, std::min(most, x.shape[0] - begin)));
    }
    return absl::OkStatus();
  }

  absl::Status OnAnyShard(const MoeLayerArgs& args) { return Count(RunOnAnyShard(args)); }

  // Many tokens are shared out, as sending them takes longer than routing them.
  absl::Status PickExperts(const Tokens& all, const Tensor& router_input, const Tensor& input_ids,
                           const Tensor& is_padding) {
    std::vector<Client::Result> results(Parts(all.x, shard_set_.shards()));
    InParts(all.x, results.size(), [&](size_t part, int64_t begin, int64_t count) {
      results[part] = RunOnAnyShard({.x = RowsOf(all.x, begin, count),
                                     .topk_weights = RowsOf(all.weights, begin, count),
                                     .topk_ids = RowsOf(all.ids, begin, count),
                                     .route_only = true,
                                     .router_input = RowsOf(router_input, begin, count),
                                     .input_ids = RowsOf(input_ids, begin, count),
                                     .is_padding = RowsOf(is_padding, begin, count)});
    });
    return CountSlowest(results);
  }

  // `shared`, if any, is given all the tokens on one shard, and is the sum's first term.
  absl::Status Spread(const Tokens& all, Op routed, std::optional<Op> shared) {
    std::vector<Term> terms;
    std::vector<int64_t> shards;
    if (shared) {
      std::vector<int64_t>& rows =
          terms.emplace_back(Term{std::vector<int64_t>(all.x.shape[0])}).rows;
      std::iota(rows.begin(), rows.end(), 0);
      shards.push_back(ShardSet::kAnyShard);
    }
    auto dealt = DealRows(all.ids, layer_->experts.global_experts, shard_set_.shards());
    for (int64_t shard = 0; shard < shard_set_.shards(); ++shard) {
      if (dealt[shard].empty()) continue;
      terms.push_back({std::move(dealt[shard])});
      shards.push_back(shard);
    }
    std::vector<Client::Result> results(terms.size());
    shard_set_.pool().Run(terms.size(), [&](size_t i) {
      results[i] = RunTerm(shards[i], shared && i == 0 ? *shared : routed, all, terms[i]);
    });
    EXPERTD_CLIENT_TRY(CountSlowest(results));
    InParts(all.out, Parts(all.x, kMostSummers),
            [&](size_t, int64_t begin, int64_t count) { Sum(terms, all.out, begin, count); });
    return absl::OkStatus();
  }

 private:
  static int64_t Parts(const Tensor& x, int64_t most) {
    return std::clamp<int64_t>(*DenseBytes("x", x) / kLeastPartBytes, 1,
                               std::min(most, x.shape[0]));
  }

  // Runs the parts concurrently, each with its first row of `matrix` and its number of rows.
  void InParts(const Tensor& matrix, int64_t parts,
               absl::FunctionRef<void(size_t, int64_t, int64_t)> task) const {
    const int64_t rows = matrix.shape[0];
    shard_set_.pool().Run(parts, [&](size_t part) {
      const int64_t begin = rows * part / parts, end = rows * (part + 1) / parts;
      task(part, begin, end - begin);
    });
  }

  Client::Result RunOnAnyShard(const MoeLayerArgs& args) const {
    const auto op = [&](const Client& one, const LayerRef& layer, const Tokens&,
                        const CallOptions& options) {
      MoeLayerArgs own = args;
      own.layer = layer;
      return one.MoeLayer(own, options);
    };
    return On(ShardSet::kAnyShard, op, {});
  }

  Client::Result RunTerm(int64_t shard, Op op, const Tokens& all, Term& term) const {
    term.values = Matrix(DType::kF32, std::ssize(term.rows), all.out.shape[1]);
    if (std::ssize(term.rows) == all.x.shape[0])
      return On(shard, op, {all.x, all.weights, all.ids, term.values.view()});
    const Matrix x(all.x, term.rows), weights(all.weights, term.rows), ids(all.ids, term.rows);
    return On(shard, op, {x.view(), weights.view(), ids.view(), term.values.view()});
  }

  Client::Result On(int64_t shard, Op op, const Tokens& tokens) const {
    LayerRef named = {.layer = layer_->layer, .fingerprint = model_->fingerprint};
    if (shard != ShardSet::kAnyShard) named.shard = Shard{shard, shard_set_.shards()};
    CallOptions options = options_;
    Client::Result result;
    const auto call = [&](const Client& one, Timeout left) {
      options.timeout = left;
      result = op(one, named, tokens, options);
      return result.status();
    };
    EXPERTD_CLIENT_TRY(shard_set_.On(shard, deadline_, call, model_));
    return result;
  }

  absl::Status CountSlowest(const std::vector<Client::Result>& results) {
    for (const Client::Result& result : results) EXPERTD_CLIENT_TRY(result.status());
    const auto time = [](const Client::Result& result) {
      return result->queued + result->on_device;
    };
    return results.empty() ? absl::OkStatus() : Count(*std::ranges::max_element(results, {}, time));
  }

  // Adds a shard's result to the report, which covers the calls that were waited for.
  absl::Status Count(const Client::Result& result) {
    EXPERTD_CLIENT_TRY(result.status());
    CallReport next = *result;
    next.kernels.insert(next.kernels.begin(), report_.kernels.begin(), report_.kernels.end());
    next.queued += report_.queued;
    next.on_device += report_.on_device;
    report_ = std::move(next);
    return absl::OkStatus();
  }

  ShardSet& shard_set_;
  const CallOptions& options_;
  const absl::Time deadline_;
  const ModelInfo* model_ = nullptr;
  const LayerInfo* layer_ = nullptr;
  CallReport report_;
};

absl::Status CheckRouting(const MoeLayerArgs& args, const LayerInfo& layer) {
  const int64_t tokens = args.x.shape[0];
  const auto optional = [&](const char* name, const Tensor& tensor,
                            std::initializer_list<DType> dtypes, int64_t columns) {
    return Has(tensor) ? CheckMatrix(name, tensor, dtypes, tokens, columns) : absl::OkStatus();
  };
  EXPERTD_CLIENT_TRY(optional("router_input", args.router_input, {args.x.dtype}, layer.hidden));
  EXPERTD_CLIENT_TRY(optional("topk_weights", args.topk_weights, {DType::kF32}, layer.top_k));
  EXPERTD_CLIENT_TRY(optional("topk_ids", args.topk_ids, kIdDTypes, layer.top_k));
  const auto vector = [&](const char* name, Tensor column, std::initializer_list<DType> dtypes) {
    if (!Has(column)) return absl::OkStatus();
    if (column.shape.size() != 1)
      return absl::InvalidArgumentError(absl::StrCat(name, " must be a vector"));
    column.shape.push_back(1);
    if (!column.strides.empty()) column.strides.push_back(1);
    return CheckMatrix(name, column, dtypes, tokens, 1);
  };
  EXPERTD_CLIENT_TRY(vector("input_ids", args.input_ids, {DType::kI32, DType::kI64}));
  EXPERTD_CLIENT_TRY(vector("is_padding", args.is_padding, {DType::kBool}));
  if (!Has(args.given_weights) && !Has(args.given_ids)) return absl::OkStatus();
  if (Has(args.is_padding)) {
    return absl::InvalidArgumentError(
        "is_padding is for the router; with given_ids, give such rows the id -1");
  }
  if (Has(args.topk_weights) || Has(args.topk_ids)) {
    return absl::InvalidArgumentError("with given_ids there is no routing to return");
  }
  EXPERTD_CLIENT_TRY(
      CheckMatrix("given_weights", args.given_weights, {DType::kF32}, tokens, layer.top_k));
  EXPERTD_CLIENT_TRY(CheckMatrix("given_ids", args.given_ids, kIdDTypes, tokens, layer.top_k));
  return CheckIds("given_ids", args.given_ids, layer.experts.global_experts);
}

absl::Status RunLayerRound(ShardedCall& call, const MoeLayerArgs& args, int64_t begin,
                           int64_t count) {
  const auto rows = [&](const Tensor& tensor) { return RowsOf(tensor, begin, count); };
  const bool given = Has(args.given_ids);
  const Matrix weights(DType::kF32, count, call.layer().top_k),
      ids(DType::kI32, count, call.layer().top_k);
  const auto first_of = [&](const Tensor& stated, const Tensor& wanted, const Matrix& own) {
    return given ? rows(stated) : Has(wanted) ? rows(wanted) : own.view();
  };
  const Tokens all = {rows(args.x), first_of(args.given_weights, args.topk_weights, weights),
                      first_of(args.given_ids, args.topk_ids, ids), rows(args.out)};
  if (!given)
    EXPERTD_CLIENT_TRY(call.PickExperts(all, rows(args.router_input), rows(args.input_ids),
                                        rows(args.is_padding)));
  const auto routed = [](const Client& one, const LayerRef& layer, const Tokens& own,
                         const CallOptions& options) {
    return one.MoeLayer({.layer = layer,
                         .x = own.x,
                         .out = own.out,
                         .skip_shared_experts = true,
                         .given_weights = own.weights,
                         .given_ids = own.ids},
                        options);
  };
  const auto shared = [](const Client& one, const LayerRef& layer, const Tokens& own,
                         const CallOptions& options) {
    return one.MoeLayer({.layer = layer, .x = own.x, .out = own.out, .skip_routed_experts = true},
                        options);
  };
  if (call.layer().shared_intermediate == 0 || args.skip_shared_experts)
    return call.Spread(all, routed, std::nullopt);
  return call.Spread(all, routed, shared);
}

}  // namespace

Client::Result RunSharded(ShardSet& shard_set, const MoeLayerArgs& args,
                          const CallOptions& options) {
  ShardedCall call(shard_set, options);
  EXPERTD_CLIENT_TRY(call.Find(args.layer));
  if (args.route_only || args.skip_routed_experts || shard_set.shards() == 1) {
    EXPERTD_CLIENT_TRY(call.OnAnyShard(args));
    return call.report();
  }
  EXPERTD_CLIENT_TRY(call.CheckInAndOut(args.x, args.out, call.layer().hidden));
  EXPERTD_CLIENT_TRY(CheckRouting(args, call.layer()));
  EXPERTD_CLIENT_TRY(ShardedCall::ForEachRound(args.x, [&](int64_t begin, int64_t count) {
    return RunLayerRound(call, args, begin, count);
  }));
  return call.report();
}

Client::Result RunSharded(ShardSet& shard_set, const FusedMoeArgs& args,
                          const CallOptions& options) {
  const auto* const named = std::get_if<LayerRef>(&args.experts);
  if (named == nullptr || Has(args.expert_map)) {
    return absl::InvalidArgumentError(
        "a client of several shards takes a layer's experts, and no expert_map");
  }
  ShardedCall call(shard_set, options);
  EXPERTD_CLIENT_TRY(call.Find(*named));
  const ExpertsInfo& experts = call.layer().experts;
  EXPERTD_CLIENT_TRY(call.CheckInAndOut(args.x, args.out, experts.hidden));
  const int64_t tokens = args.x.shape[0];
  EXPERTD_CLIENT_TRY(CheckMatrix("topk_ids", args.topk_ids, kIdDTypes, tokens, kAnySize));
  EXPERTD_CLIENT_TRY(CheckMatrix("topk_weights", args.topk_weights, {DType::kF32}, tokens,
                                 args.topk_ids.shape[1]));
  // A call may reach no shard.
  const int64_t slots = args.topk_ids.shape[1],
                most = args.apply_router_weight_on_input ? 1 : kMaxSlots;
  if (slots < 1 || slots > most) {
    return absl::InvalidArgumentError(
        absl::StrCat("topk_ids has ", slots, " slots a token, but must have from 1 to ", most,
                     most == 1 ? " with apply_router_weight_on_input" : ""));
  }
  EXPERTD_CLIENT_TRY(CheckIds("topk_ids", args.topk_ids, experts.global_experts));
  const auto routed = [&](const Client& one, const LayerRef& layer, const Tokens& own,
                          const CallOptions& each) {
    return one.FusedMoe({.experts = layer,
                         .x = own.x,
                         .topk_weights = own.weights,
                         .topk_ids = own.ids,
                         .out = own.out,
                         .apply_router_weight_on_input = args.apply_router_weight_on_input},
                        each);
  };
  EXPERTD_CLIENT_TRY(ShardedCall::ForEachRound(args.x, [&](int64_t begin, int64_t count) {
    const auto rows = [&](const Tensor& tensor) { return RowsOf(tensor, begin, count); };
    return call.Spread({rows(args.x), rows(args.topk_weights), rows(args.topk_ids), rows(args.out)},
                       routed, std::nullopt);
  }));
  return call.report();
}

}  // namespace api
}  // namespace expertd
