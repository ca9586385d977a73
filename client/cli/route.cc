// expertctl route

#include <algorithm>
#include <list>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/npy.h"
#include "client/cpp/base/macros.h"

ABSL_FLAG(bool, renormalize, false, "Divide the weights by their sum");
ABSL_FLAG(std::string, scoring, "softmax", "One of softmax, sigmoid, sqrt_softplus or none");
ABSL_FLAG(std::string, bias, "", "A .npy file of [E] floats");
ABSL_FLAG(std::string, bias_mode, "selection", "Either selection, or logits to change weights too");
ABSL_FLAG(float, softcap, 0, "Logits become softcap * tanh(logits / softcap)");
ABSL_FLAG(bool, rank_by_logits, false, "Rank by logit, so saturated scores do not tie");
ABSL_FLAG(int64_t, n_group, 0, "The number of equal groups of experts");
ABSL_FLAG(int64_t, topk_group, 0, "How many groups are kept");
ABSL_FLAG(std::string, group_scoring, "auto", "One of auto, max or top2_sum");
ABSL_FLAG(float, scale, 1, "Multiplies the weights");
ABSL_FLAG(bool, defer_scale, false, "--scale only divides the weight of shared slots");
ABSL_FLAG(std::string, expert_scale, "", "A .npy file of [E] factors for the weights");
ABSL_FLAG(std::string, is_padding, "", "A .npy file of [T] bools; such rows get ids -1");
ABSL_FLAG(int64_t, shared_slots, 0, "How many of the k slots go to shared experts");
ABSL_FLAG(std::string, input_ids, "", "A .npy file of [T] token ids, for --tid2eid");
ABSL_FLAG(std::string, tid2eid, "", "A .npy file of each token id's experts");

namespace expertd::cli {
namespace {

constexpr size_t kInlineBytes = 16 << 20;
constexpr int64_t kMaxK = 64;

// `names` are in the enumeration's order.
template <typename Enum>
absl::Status Choose(const absl::Flag<std::string>& flag, const std::vector<std::string>& names,
                    Enum& choice) {
  const std::string value = absl::GetFlag(flag);
  const auto found = std::ranges::find(names, value);
  if (found == names.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--", absl::GetFlagReflectionHandle(flag).Name(), " is '", absl::Utf8SafeCEscape(value),
        "', but must be one of ", absl::StrJoin(names, ", ")));
  }
  choice = static_cast<Enum>(found - names.begin());
  return absl::OkStatus();
}

absl::StatusOr<RouteArgs> ArgsFromFlags() {
  RouteArgs args = {.k = absl::GetFlag(FLAGS_k),
                    .renormalize = absl::GetFlag(FLAGS_renormalize),
                    .softcap = absl::GetFlag(FLAGS_softcap),
                    .rank_by_logits = absl::GetFlag(FLAGS_rank_by_logits),
                    .n_group = absl::GetFlag(FLAGS_n_group),
                    .topk_group = absl::GetFlag(FLAGS_topk_group),
                    .scale = absl::GetFlag(FLAGS_scale),
                    .defer_scale = absl::GetFlag(FLAGS_defer_scale),
                    .shared_slots = absl::GetFlag(FLAGS_shared_slots)};
  if (args.k < 1 || args.k > kMaxK) {
    return absl::InvalidArgumentError(
        absl::StrCat("--k is ", args.k, ", but must be from 1 to ", kMaxK));
  }
  EXPERTD_CLIENT_TRY(
      Choose(FLAGS_scoring, {"softmax", "sigmoid", "sqrt_softplus", "none"}, args.scoring));
  EXPERTD_CLIENT_TRY(Choose(FLAGS_bias_mode, {"selection", "logits"}, args.bias_mode));
  EXPERTD_CLIENT_TRY(Choose(FLAGS_group_scoring, {"auto", "max", "top2_sum"}, args.group_scoring));
  return args;
}

// Holds the arrays that a call's input tensors borrow.
class Inputs {
 public:
  absl::Status Read(const char* name, const std::string& path, DType dtype, Tensor& tensor) {
    absl::StatusOr<NpyArray> array = ReadNpy(path);
    if (!array.ok()) return array.status();
    if (array->dtype != dtype) {
      const char* const kind = dtype == DType::kF32   ? "floats"
                               : dtype == DType::kI64 ? "integers"
                                                      : "bools";
      return absl::InvalidArgumentError(absl::StrCat(absl::Utf8SafeCEscape(path), " holds ",
                                                     array->saved_dtype, ", but ", name,
                                                     " must be ", kind));
    }
    const Input& input = inputs_.emplace_back(*std::move(array), &tensor);
    tensor = Tensor::Host(input.array.data.data(), dtype, input.array.shape);
    return absl::OkStatus();
  }

  absl::Status Read(const absl::Flag<std::string>& flag, DType dtype, Tensor& tensor) {
    const std::string path = absl::GetFlag(flag);
    if (path.empty()) return absl::OkStatus();
    return Read(absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name()).c_str(), path, dtype,
                tensor);
  }

  // Moves those too large for a message to regions.
  absl::Status Upload(const Client& client) {
    for (auto& [array, tensor, region] : inputs_) {
      if (array.data.size() <= kInlineBytes) continue;
      absl::StatusOr<Region> made = client.CreateRegion({.bytes = array.data.size(), .map = false});
      if (!made.ok()) return made.status();
      region = *std::move(made);
      EXPERTD_CLIENT_TRY(region.Write(0, array.data.data(), array.data.size()));
      tensor->region = region.At(0);
    }
    return absl::OkStatus();
  }

 private:
  struct Input {
    NpyArray array;
    Tensor* tensor;
    Region region;
  };
  std::list<Input> inputs_;
};

absl::Status ReadInputs(const std::string& path, Inputs& inputs, RouteArgs& args) {
  EXPERTD_CLIENT_TRY(inputs.Read("logits", path, DType::kF32, args.logits));
  Dims& shape = args.logits.shape;
  if (shape.size() == 1) shape.insert(shape.begin(), 1);
  if (shape.size() != 2 || shape[0] > kMaxTokens) {
    return absl::InvalidArgumentError(
        absl::StrCat(absl::Utf8SafeCEscape(path), " has shape [", absl::StrJoin(shape, ","),
                     "], but logits must be [experts], or [tokens, experts] with up to ",
                     kMaxTokens, " tokens"));
  }
  EXPERTD_CLIENT_TRY(inputs.Read(FLAGS_bias, DType::kF32, args.bias));
  EXPERTD_CLIENT_TRY(inputs.Read(FLAGS_expert_scale, DType::kF32, args.expert_scale));
  EXPERTD_CLIENT_TRY(inputs.Read(FLAGS_is_padding, DType::kBool, args.is_padding));
  EXPERTD_CLIENT_TRY(inputs.Read(FLAGS_input_ids, DType::kI64, args.input_ids));
  return inputs.Read(FLAGS_tid2eid, DType::kI64, args.tid2eid);
}

}  // namespace

absl::StatusOr<Routing> RouteFile(const ClientOptions& options, const std::string& path) {
  absl::StatusOr<RouteArgs> args = ArgsFromFlags();
  if (!args.ok()) return args.status();
  Inputs inputs;
  EXPERTD_CLIENT_TRY(ReadInputs(path, inputs, *args));
  const absl::StatusOr<Client> client = Client::Connect(options);
  if (!client.ok()) return client.status();
  EXPERTD_CLIENT_TRY(inputs.Upload(*client));

  Routing routing = {.tokens = args->logits.shape[0], .k = args->k};
  routing.ids.resize(routing.tokens * routing.k);
  routing.weights.resize(routing.ids.size());
  const Dims shape = {routing.tokens, routing.k};
  args->topk_ids = Tensor::Host(routing.ids.data(), DType::kI32, shape);
  args->topk_weights = Tensor::Host(routing.weights.data(), DType::kF32, shape);
  const Client::Result report =
      client->Route(*args, {.device = absl::GetFlag(FLAGS_device), .report = true});
  if (!report.ok()) return report.status();
  routing.report = *report;
  return routing;
}

}  // namespace expertd::cli
