#include "client/cli/workloads.h"

#include <bit>
#include <cstring>
#include <random>
#include <set>

#include "client/cpp/base/macros.h"

namespace expertd::cli {
namespace {

// A layer's calls take turns with several inputs, so that one set of experts does not
// stay in the cache.
constexpr int kLayerInputs = 8;

std::string Normal(int64_t count, DType dtype, std::mt19937& generator) {
  std::normal_distribution<float> normal;
  const int size = DTypeBytes(dtype);
  std::string bytes(count * size, 0);
  for (int64_t i = 0; i < count; ++i) {
    const float value = normal(generator);
    const uint32_t bits = dtype == DType::kF16
                              ? std::bit_cast<uint16_t>(static_cast<_Float16>(value))
                              : std::bit_cast<uint32_t>(value) >> (32 - 8 * size);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

// Of the routed experts that the call picks, and of the shared ones.
absl::StatusOr<double> WeightBytes(const Client& client, const LayerInfo& layer,
                                   MoeLayerArgs args) {
  std::vector<int32_t> ids(args.x.shape[0] * layer.top_k);
  args.out = {};
  args.route_only = true;
  args.topk_ids = Tensor::Host(ids.data(), DType::kI32, {args.x.shape[0], layer.top_k});
  EXPERTD_CLIENT_TRY(client.MoeLayer(args).status());
  const ExpertsInfo& info = layer.experts;
  const double shared = static_cast<double>(layer.shared_intermediate * layer.hidden) /
                        static_cast<double>(info.intermediate * info.hidden);
  return (std::set(ids.begin(), ids.end()).size() + shared) * info.bytes / info.experts;
}

}  // namespace

Workload Empty(const Client& client) {
  return {.call = [&client](int64_t, const CallOptions&) -> Client::Result {
    EXPERTD_CLIENT_TRY(client.CheckHealth());
    return CallReport{.door = Door::kUnary};
  }};
}

absl::StatusOr<Workload> TopkSoftmax(const Client& client, const RoutingShape& shape) {
  const auto& [device, tokens, experts, k] = shape;
  std::mt19937 generator(tokens);
  const std::string logits = Normal(tokens * experts, DType::kF32, generator);
  const uint64_t output_bytes = tokens * k * 4;
  const uint64_t bytes = logits.size() + 2 * output_bytes;
  absl::StatusOr<Region> region =
      client.CreateRegion({.bytes = bytes, .device = device, .map = false});
  if (!region.ok()) return region.status();
  EXPERTD_CLIENT_TRY(region->Write(0, logits.data(), logits.size()));
  const TopkSoftmaxArgs args = {
      .logits = region->View(DType::kF32, {tokens, experts}),
      .k = k,
      .renormalize = true,
      .topk_weights = region->View(DType::kF32, {tokens, k}, logits.size()),
      .topk_ids = region->View(DType::kI32, {tokens, k}, logits.size() + output_bytes)};
  return Workload{*std::move(region), static_cast<double>(bytes),
                  [&client, args](int64_t, const CallOptions& options) {
                    return client.TopkSoftmax(args, options);
                  }};
}

absl::StatusOr<Workload> LayersInTurn(const Client& client, const ModelInfo& model, int64_t tokens,
                                      uint32_t seed) {
  const LayerInfo& first = model.layers.front();
  const DType dtype = first.experts.dtype;
  std::mt19937 generator(seed);
  const std::string inputs = Normal(kLayerInputs * tokens * first.hidden, dtype, generator);
  const uint64_t x_bytes = inputs.size() / kLayerInputs;
  absl::StatusOr<Region> region = client.CreateRegion(
      {.bytes = x_bytes + inputs.size(), .device = first.experts.device, .map = false});
  if (!region.ok()) return region.status();
  EXPERTD_CLIENT_TRY(region->Write(x_bytes, inputs.data(), inputs.size()));

  std::vector<MoeLayerArgs> turns;
  double bytes = 2 * x_bytes;
  for (int input = 1; input <= kLayerInputs; ++input) {
    const Tensor x = region->View(dtype, {tokens, first.hidden}, input * x_bytes);
    for (const LayerInfo& layer : model.layers) {
      turns.push_back({.layer = {model.name, layer.layer},
                       .x = x,
                       .out = region->View(dtype, x.shape),
                       .router_input = x});
    }
    const absl::StatusOr<double> weights = WeightBytes(client, model.layers.back(), turns.back());
    if (!weights.ok()) return weights.status();
    bytes += *weights / kLayerInputs;
  }
  const size_t start = generator() % turns.size();
  return Workload{*std::move(region), bytes,
                  [&client, turns, start](int64_t turn, const CallOptions& options) {
                    return client.MoeLayer(turns[(start + turn) % turns.size()], options);
                  }};
}

}  // namespace expertd::cli
