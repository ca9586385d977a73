#include "service/models/decode_rate.h"

#include <algorithm>

#include "kernels/abi/base/image.h"
#include "kernels/ops/weight_format.h"
#include "service/checkpoint/checkpoint.h"

namespace expertd::service {
namespace {

// The CPU and the link read the same memory, so together they are taken to match the faster one.
double MissBytesPerSecond(std::optional<int64_t> stream_tokens, const AssumedRates& rates) {
  if (!stream_tokens) return std::max(rates.host_bytes_per_s, rates.link_bytes_per_s);
  return *stream_tokens == 1 ? rates.link_bytes_per_s : rates.host_bytes_per_s;
}

}  // namespace

DecodeRate PredictDecode(const Checkpoint& checkpoint, const Layout& layout,
                         std::optional<int64_t> stream_tokens, const AssumedRates& rates) {
  const MoeSettings& settings = checkpoint.settings();
  DecodeRate rate;
  for (const Layout::Cache& cache : layout.caches) {
    const double experts = cache.experts.count * cache.layers.size();
    rate.hit_rates.push_back(HitRate(cache.slots / experts, settings));
  }

  const double picked = static_cast<double>(settings.top_k) / settings.experts;
  double seconds = 0;
  for (const auto& [number, shares] : layout.shares) {
    const StoredLayer& stored = checkpoint.layers().at(number);
    // A layer's GPUs work at the same time, but all read the one host's memory.
    double busiest_gpu = 0, on_host = 0, host_rate = rates.host_bytes_per_s;
    for (const Layout::Share& share : shares) {
      const ExpertdExpertsSpec spec = checkpoint.Spec(Checkpoint::Routed(stored, share.experts));
      // The router and the shared experts, which every token reads on the first device.
      const double always = &share == shares.data() ? checkpoint.LayerBytes(stored, share.experts) -
                                                          ops::ExpertsBytes(spec)
                                                    : 0;
      if (share.device->is_host()) {
        on_host = always + picked * ops::ExpertsBytes(spec);
        continue;
      }
      const double routed = picked * spec.experts * ImageBytes(spec);
      const std::optional<size_t> cache = layout.CacheOf(number, *share.device);
      const double missed = cache ? (1 - rate.hit_rates[*cache]) * routed : 0;
      on_host += missed;
      rate.gpu_bytes += always + routed - missed;
      busiest_gpu = std::max(busiest_gpu, always + routed - missed);
      host_rate = MissBytesPerSecond(stream_tokens, rates);
    }
    seconds +=
        rates.layer_seconds + std::max(busiest_gpu / rates.gpu_bytes_per_s, on_host / host_rate);
    rate.host_bytes += on_host;
  }
  rate.tokens_per_s = 1 / seconds;
  return rate;
}

}  // namespace expertd::service
