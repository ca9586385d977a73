// Joining a layer's Project and Route into one launch.

#ifndef EXPERTD_KERNELS_LAYER_ROUTER_H_
#define EXPERTD_KERNELS_LAYER_ROUTER_H_

#include <cstring>
#include <optional>
#include <variant>

#include "kernels/abi/ops/router.h"
#include "kernels/ops/step.h"

namespace expertd::layer {

// It points into the steps, with null for one of another op.
inline ExpertdRouterArgs RouterOf(const ops::Step& project, const ops::Step& route) {
  return {std::get_if<ExpertdProjectArgs>(&project.arguments()),
          std::get_if<ExpertdRouteArgs>(&route.arguments())};
}

// The two steps as a Router, if the second routes the first's logits and they are for so few tokens
// that launching them takes longer than running them. The device may have no kernel for it.
inline std::optional<ExpertdRouterArgs> AsRouter(const ops::Step& first, const ops::Step& second) {
  constexpr int64_t kFewTokens = 16;
  const ExpertdRouterArgs router = RouterOf(first, second);
  if (router.project == nullptr || router.route == nullptr) return std::nullopt;
  const ExpertdTensor &made = router.project->out, &read = router.route->logits;
  if (made.shape[0] == 0 || made.shape[0] > kFewTokens ||
      std::memcmp(&made, &read, sizeof made) != 0)
    return std::nullopt;
  return router;
}

}  // namespace expertd::layer

#endif  // EXPERTD_KERNELS_LAYER_ROUTER_H_
