#include "tests/demo/oracle.h"

#include <algorithm>
#include <set>
#include <vector>

#include "kernels/ops/tensor.h"
#include "kernels/reference/moe_layer.h"

namespace expertd::demo {
namespace {

std::vector<int64_t> SpreadTokens(int64_t tokens) {
  std::vector<int64_t> spread(std::min<int64_t>(tokens, 16));
  const int64_t gaps = std::ssize(spread) - 1;
  for (int64_t i = 1; i <= gaps; ++i) spread[i] = i * (tokens - 1) / gaps;
  return spread;
}

}  // namespace

Error LayerError(const service::Checkpoint& checkpoint, int64_t number, const ExpertdTensor& x,
                 const ExpertdTensor& out) {
  const service::StoredLayer& stored = checkpoint.layers().at(number);
  service::Converter converter;
  ops::HostLayer host = {.layer = checkpoint.ReadLayer(stored, converter)};

  const int64_t tokens = x.shape[0];
  const std::vector<int64_t> checked = SpreadTokens(tokens);
  std::vector<int32_t> ids(tokens * host.layer.top_k, -1);
  ops::Reference(host,
                 {.x = x,
                  .topk_ids = ops::DenseView(ids.data(), EXPERTD_I32, {tokens, host.layer.top_k}),
                  .route_only = true},
                 checked);

  // Reading an expert may copy it, so only those that were picked are read.
  host.routed.resize(stored.routed.size());
  for (const int32_t id : std::set(ids.begin(), ids.end())) {
    if (id >= 0) host.routed[id] = checkpoint.ReadExpert(stored.routed[id], converter);
  }
  for (const service::StoredExpert& shared : stored.shared) {
    host.shared.push_back(checkpoint.ReadExpert(shared, converter));
  }

  std::vector<float> values(ops::ElementCount(x));
  const ExpertdTensor expected = ops::DenseView(values.data(), EXPERTD_F32, ops::Shape(x));
  ops::Reference(host, {.x = x, .out = expected}, checked);
  const double error = ops::RelativeError(out, expected, checked);
  if (FormatTraitsOf(host.layer.routed.spec.format).quantised_activations == EXPERTD_ABSENT)
    return {.relative = error};

  host.quantising = EXPERTD_QUANTISES_TO_FP8;
  ops::Reference(host, {.x = x, .out = expected}, checked);
  const double fp8_inputs = ops::RelativeError(out, expected, checked);
  return fp8_inputs < error ? Error{.relative = fp8_inputs, .fp8_inputs = true}
                            : Error{.relative = error};
}

}  // namespace expertd::demo
