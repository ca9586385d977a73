// A layer's router for a few tokens, in one launch. One cluster of blocks makes the logits, and
// after its barrier the first of them pick the experts. Merged calls share launches, with a cluster
// for each call.

#include "kernels/abi/ops/router.h"

#include <cooperative_groups.h>

#include <algorithm>
#include <cstring>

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

constexpr size_t kParameterBytes = 4096;  // The most that every driver takes.

// As many calls' bodies as fit a launch's parameters.
template <typename Body>
struct SideBySide {
  static constexpr int kThreads = Body::kThreads, kResidentBlocks = Body::kResidentBlocks;
  using Local = typename Body::Local;

  alignas(Body) char bodies[kParameterBytes / sizeof(Body)][sizeof(Body)];

  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    (*reinterpret_cast<const Body*>(bodies[blockIdx.y]))(wave, local);
  }
};

// Gathers consecutive calls whose bodies have one type, and launches them together.
class Gatherer {
 public:
  explicit Gatherer(Launcher& launcher) : launcher_(launcher) {}

  Launcher& launcher() const { return launcher_; }

  template <typename Body>
  void Add(const Body& body, unsigned blocks) {
    if (launch_ != &Gatherer::Launch<Body> || (count_ + 1) * sizeof body > sizeof bodies_) Flush();
    launch_ = &Gatherer::Launch<Body>;
    std::memcpy(bodies_ + count_++ * sizeof body, &body, sizeof body);
    blocks_ = std::max(blocks_, blocks);  // A body ignores the blocks that it has no work for.
  }

  void Flush() {
    if (count_ > 0) (this->*launch_)();
    count_ = blocks_ = 0;
  }

 private:
  template <typename Body>
  void Launch() {
    const Grid grid = {
        .blocks = blocks_, .threads = Body::kThreads, .cluster_blocks = blocks_, .copies = count_};
    if (count_ == 1) {
      launcher_.Launch<RunBody<Body>>(grid, *reinterpret_cast<const Body*>(bodies_));
    } else {
      using Several = SideBySide<Body>;
      launcher_.Launch<RunBody<Several>>(grid, *reinterpret_cast<const Several*>(bodies_));
    }
  }

  Launcher& launcher_;
  void (Gatherer::*launch_)() = nullptr;
  unsigned count_ = 0;
  unsigned blocks_ = 0;
  alignas(16) char bodies_[kParameterBytes];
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
    gatherer.Add(Body{{args}, route, static_cast<int32_t>(route_blocks)},
                 std::max(CeilDiv(args.out.shape[1], Body::Project::kOutputs), route_blocks));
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
    Gatherer gatherer(launcher);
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
