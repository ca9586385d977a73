// A layer's router for a few tokens, in one launch. One cluster of blocks makes the logits, and
// after its barrier the first of them pick the experts. Merged calls share launches, with a cluster
// for each call.

#include "kernels/abi/ops/router.h"

#include <cooperative_groups.h>

#include <algorithm>

#include "kernels/gpu/cuda/gatherer.cuh"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/routing/project.cuh"
#include "kernels/gpu/portable/routing/route_serial.h"
#include "kernels/gpu/portable/routing/route_threshold.h"

namespace expertd::cuda {
namespace {

// A larger cluster does not fit every card, and with wider tiles two launches are faster.
constexpr int kMaxTokens = 16, kMaxExperts = 128;

template <ExpertdDType kDType, typename Route>
struct RouterBody {
  using Project = ProjectBody<kDType, 1, kMaxTokens / 8, true>;
  static constexpr int kThreads = Project::kThreads, kResidentBlocks = Project::kResidentBlocks;
  static_assert(Route::kThreads <= kThreads);
  struct Local {
    typename Project::Local project;
    typename Route::Local route;
  };

  Project project;
  Route route;  // This body has no barrier.
  int32_t route_blocks;

  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    project(wave, local.project);
    cooperative_groups::this_cluster().sync();
    if (wave.block() < route_blocks && wave.thread() < Route::kThreads) route(wave, local.route);
  }
};

// Stands in for the launcher of a Route kernel.
template <ExpertdDType kDType>
struct AfterProject {
  template <typename Route>
  void Run(int64_t route_blocks, const Route& route) {
    using Body = RouterBody<kDType, Route>;
    if (!HasAlignedRows(args)) {  // Too rare to be worth more code.
      LaunchProject(gatherer.launcher(), args);
      return gatherer.launcher().Run(route_blocks, route);
    }
    gatherer.Run(std::max(CeilDiv(args.out.shape[1], Body::Project::kOutputs), route_blocks),
                 Body{{args}, route, static_cast<int32_t>(route_blocks)});
  }

  Gatherer& gatherer;
  const ExpertdProjectArgs& args;
};

struct RouterKernel : HopperOnly {
  using Args = ExpertdRouterArgs;
  using Threshold = portable::RouteThresholdKernel<16, 4, kMaxExperts / 16>;
  static constexpr char kName[] = "cuda.router.cluster";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    if (args.project->x.shape[0] > kMaxTokens) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "it is for up to %d tokens", kMaxTokens);
    }
    if (const ExpertdCode code = SupportsOnTensorCores(*args.project, reason)) return code;
    return Threshold::Supports(*args.route, reason);
  }

  template <ExpertdDType kDType>
  static void AddAs(Gatherer& gatherer, const Args& args) {
    AfterProject<kDType> after{gatherer, *args.project};
    if (ExpertdError unused;
        portable::RouteSerialKernel::Supports(*args.route, &unused) == EXPERTD_OK) {
      portable::RouteSerialKernel::Launch(after, *args.route, nullptr);
    } else {
      Threshold::Launch(after, *args.route, nullptr);
    }
  }

  static void Launch(Launcher& launcher, const Args& args, void* /*scratch*/) {
    Gatherer gatherer(launcher, Gatherer::Blocks::kClustered);
    for (const Args* call = &args; call != nullptr; call = call->next) {
      if (call->project->x.dtype == EXPERTD_BF16) {
        AddAs<EXPERTD_BF16>(gatherer, *call);
      } else {
        AddAs<EXPERTD_F16>(gatherer, *call);
      }
    }
    gatherer.Flush();
  }
};

}  // namespace

const ExpertdKernel* const* RouterKernels() { return KernelList<RouterKernel>(); }

}  // namespace expertd::cuda
