// Router: a Project, and then a Route whose logits are its result. A module need have no kernel
// for it, and one that it has gives the same bits as those two ops do.

#ifndef EXPERTD_KERNELS_ABI_OPS_ROUTER_H_
#define EXPERTD_KERNELS_ABI_OPS_ROUTER_H_

#include "kernels/abi/ops/project.h"
#include "kernels/abi/ops/route.h"

typedef struct ExpertdRouterArgs {
  const ExpertdProjectArgs* project;
  const ExpertdRouteArgs* route;
  // Optional: another call, for which the same kernel was chosen, and which may run at the same
  // time as this one. `supports` and `preferred` do not read it.
  const struct ExpertdRouterArgs* next;
} ExpertdRouterArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_ROUTER_H_
