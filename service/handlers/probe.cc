// The calls that the daemon makes to itself, before it serves at all or serves a new model.

#include <algorithm>
#include <future>
#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/abi/base/half.h"
#include "service/handlers/readiness.h"
#include "service/handlers/submission.h"
#include "service/placement/placement.h"

namespace expertd::service {
namespace {

class Prober final : public Caller {
 public:
  template <typename Request, typename Response>
  absl::Status Run(Daemon& daemon, const Request& request, Response& response) && {
    EXPERTD_ASSIGN_OR_RETURN(const std::shared_ptr<Lease> lease, daemon.leases.Find(""));
    const auto submission = std::make_shared<Submission>(daemon, *lease);
    submission->CountAs("Probe");
    EXPERTD_RETURN_IF_ERROR(submission->Add(request, response));
    std::future<absl::Status> replied = replied_.get_future();
    submission->Start(*this);
    return replied.get();
  }

 private:
  // The prober may be gone before set_value returns.
  void Reply(const absl::Status& status) override {
    std::promise<absl::Status>(std::move(replied_)).set_value(status);
  }

  std::promise<absl::Status> replied_;
};

absl::Status Probe(Daemon& daemon, const Device& device) {
  constexpr float kLogits[] = {0, 1, 5, 2};
  v1::TopkSoftmaxRequest request;
  request.mutable_options()->set_device(device.name());
  request.set_k(1);
  v1::Tensor& logits = *request.mutable_logits();
  logits.set_dtype(v1::DTYPE_F32);
  logits.add_shape(1);
  logits.add_shape(std::size(kLogits));
  logits.set_data(kLogits, sizeof kLogits);
  v1::RouteResponse response;
  EXPERTD_RETURN_IF_ERROR(Prober().Run(daemon, request, response));
  if (response.topk_ids().data() == std::string("\2\0\0\0", 4)) return absl::OkStatus();
  return absl::InternalError("it picked the wrong expert");
}

// Of 16-bit floats, as only those are streamed.
v1::Tensor RandomTokens(const ModelLayer& layer, int64_t tokens) {
  const ExpertdDType dtype = layer.view.routed.spec.dtype;
  std::minstd_rand random(tokens);
  std::uniform_real_distribution<float> value(-1, 1);
  std::vector<uint16_t> values(tokens * layer.hidden());
  for (uint16_t& bits : values)
    bits = (dtype == EXPERTD_F16 ? FloatToF16 : FloatToBf16)(value(random));
  v1::Tensor x;
  x.set_dtype(static_cast<v1::DType>(dtype));
  x.add_shape(tokens);
  x.add_shape(layer.hidden());
  x.set_data(values.data(), values.size() * sizeof values[0]);
  return x;
}

// Each of T tokens picks K experts in turn, with the weight 1.
void GivePicks(const ModelLayer& layer, int64_t tokens, v1::MoeLayerRequest& request) {
  const int64_t k = layer.view.top_k;
  const std::vector<float> weights(tokens * k, 1);
  std::vector<int32_t> ids(tokens * k);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = i % layer.view.experts();
  const auto fill = [&](v1::Tensor& tensor, v1::DType dtype, const auto& values) {
    tensor.Clear();
    tensor.set_dtype(dtype);
    tensor.add_shape(tokens);
    tensor.add_shape(k);
    tensor.set_data(values.data(), values.size() * sizeof values[0]);
  };
  fill(*request.mutable_given_weights(), v1::DTYPE_F32, weights);
  fill(*request.mutable_given_ids(), v1::DTYPE_I32, ids);
}

absl::StatusOr<int64_t> BestNanoseconds(Daemon& daemon, v1::MoeLayerRequest& request,
                                        const Device& device) {
  request.mutable_options()->set_device(device.name());
  request.mutable_options()->set_report(true);
  int64_t best = INT64_MAX;
  for (int run = 0; run < 2; ++run) {
    v1::MoeLayerResponse response;
    EXPERTD_RETURN_IF_ERROR(Prober().Run(daemon, request, response));
    best = std::min(best, response.report().device_ns());
  }
  return best;
}

}  // namespace

absl::Status ProbeDevices(Daemon& daemon) {
  for (const std::unique_ptr<Device>& device : daemon.devices) {
    const absl::Status status = Probe(daemon, *device);
    if (status.ok()) continue;
    return {status.code(), absl::StrCat(device->name(), " failed its probe: ", status.message())};
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<int64_t>> MeasureStreaming(Daemon& daemon, const Model& model,
                                                        int64_t most,
                                                        const std::function<bool()>& cancelled) {
  const int64_t number = *model.layout.streamed.begin();
  const ModelLayer& layer = model.layers.at(number);
  v1::MoeLayerRequest request;
  v1::LayerRef& named = *request.mutable_layer();
  named.set_model(RandomToken());
  named.set_layer(number);
  named.mutable_shard()->set_index(model.shard.index);
  named.mutable_shard()->set_count(model.shard.count);
  most = std::min<int64_t>(most, kMaxReplyData / (layer.hidden() * sizeof(uint16_t)));
  if (daemon.max_call_tokens != 0) most = std::min(most, daemon.max_call_tokens);
  const auto saving = [&](int64_t tokens) -> absl::StatusOr<double> {
    if (cancelled()) return absl::CancelledError("the load was stopped");
    *request.mutable_x() = RandomTokens(layer, tokens);
    if (layer.view.rms_epsilon > 0) *request.mutable_router_input() = request.x();
    if (!Present(layer.view.router) || Present(layer.view.routing.tid2eid))
      GivePicks(layer, tokens, request);
    EXPERTD_ASSIGN_OR_RETURN(const int64_t on_host,
                             BestNanoseconds(daemon, request, layer.device()));
    EXPERTD_ASSIGN_OR_RETURN(const int64_t streamed,
                             BestNanoseconds(daemon, request, layer.streamed->device()));
    return on_host - streamed;
  };
  absl::StatusOr<std::optional<int64_t>> crossover;
  daemon.models.Preview(model, named.model(), [&] { crossover = FindCrossover(most, saving); });
  return crossover;
}

}  // namespace expertd::service
