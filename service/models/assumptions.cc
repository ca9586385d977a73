#include "service/models/assumptions.h"

#include <algorithm>
#include <cmath>

namespace expertd::service {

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

}  // namespace expertd::service
