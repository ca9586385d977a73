#include "service/models/decode_rate.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/abi/base/image.h"
#include "kernels/ops/weight_format.h"
#include "service/checkpoint/checkpoint.h"

namespace expertd::service {
namespace {

// `cached` is the share of the experts that have slots.
double HitRate(double cached, const MoeSettings& settings) {
  struct Point {
    double cached, hits;
  };
  // Measured with LRU on a trace of Kimi-Linear, which picks one expert in 32.
  constexpr Point kCurve[] = {{0, 0}, {0.1, 0.54}, {0.25, 0.74}, {0.5, 0.89}, {1, 1}};
  if (cached >= 1) return 1;
  const Point* const above = std::ranges::upper_bound(kCurve, cached, {}, &Point::cached);
  const Point& below = above[-1];
  const double sparse_hits =
      std::lerp(below.hits, above->hits, (cached - below.cached) / (above->cached - below.cached));
  // Random routing would hit as often as `cached`. Granite, which picks one expert in 4, gains
  // about half as much over that as Kimi-Linear does.
  const double sparsity = static_cast<double>(settings.experts) / settings.top_k;
  return std::lerp(cached, sparse_hits, std::min((1 + std::log2(sparsity)) / 6, 1.0));
}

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
  std::map<int64_t, double> hit_rates;  // By cached layer.
  for (const Layout::Cache& cache : layout.caches) {
    const double experts = checkpoint.Routed(checkpoint.layers().at(cache.layers.front())).size();
    rate.hit_rates.push_back(HitRate(cache.slots / (experts * cache.layers.size()), settings));
    for (const int64_t number : cache.layers) hit_rates[number] = rate.hit_rates.back();
  }

  const double picked = static_cast<double>(settings.top_k) / settings.experts;
  double seconds = 0;
  for (const auto& [number, stored] : checkpoint.layers()) {
    const ExpertdExpertsSpec spec = checkpoint.Spec(checkpoint.Routed(stored));
    // The router and the shared experts, which every token reads.
    const double always = checkpoint.LayerBytes(stored) - ops::ExpertsBytes(spec);
    double on_gpu = 0, on_host = 0, host_rate = rates.host_bytes_per_s;
    if (layout.homes.at(number)->is_host()) {
      on_host = always + picked * ops::ExpertsBytes(spec);
    } else {
      const double routed = picked * spec.experts * ImageBytes(spec);
      on_host = hit_rates.contains(number) ? (1 - hit_rates[number]) * routed : 0;
      on_gpu = always + routed - on_host;
      host_rate = MissBytesPerSecond(stream_tokens, rates);
    }
    seconds += rates.layer_seconds + std::max(on_gpu / rates.gpu_bytes_per_s, on_host / host_rate);
    rate.gpu_bytes += on_gpu;
    rate.host_bytes += on_host;
  }
  rate.tokens_per_s = 1 / seconds;
  return rate;
}

}  // namespace expertd::service
