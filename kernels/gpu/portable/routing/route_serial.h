// Route for up to eight experts. A thread owns a token, so nothing crosses lanes.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_SERIAL_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_SERIAL_H_

#include <cmath>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/route.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/routing/route_registers.h"
#include "kernels/gpu/portable/routing/route_steps.h"

namespace expertd::portable {

struct RouteSerialBody {
  static constexpr int kThreads = 128;
  static constexpr int kItems = 8;
  // The picks wait here for their sum: registers cannot be indexed by slot.
  struct Local {
    Pick picks[kItems][kThreads];
  };

  RouteParams p;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const uint32_t token = wave.block() * kThreads + wave.thread();
    if (token >= p.tokens) return;
    const bool padding = p.IsPadding(token);
    const LaneScores<1, kItems> lane(wave, p, token, 0);

    // With no bias, a key is a score and so is finite.
    float keys[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys[i] = i < p.experts ? lane.values[i] : -INFINITY;
    int ranks[kItems] = {};
    float sum = lane.propagates_nan ? NAN : 0.0f;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
#pragma unroll
      for (int j = i + 1; j < kItems; ++j) {
        const int beaten = keys[j] > keys[i];
        ranks[i] += beaten;
        ranks[j] += 1 - beaten;
      }
      local.picks[ranks[i]][wave.thread()] = {i, lane.values[i]};
      if (ranks[i] < p.picks) sum += lane.values[i];
    }

#pragma unroll 1
    for (int k = 0; k < p.slots; ++k) {
      StoreSlot(p, token, k, local.picks[k % kItems][wave.thread()], sum, padding);
    }
  }
};

struct RouteSerialKernel {
  using Args = ExpertdRouteArgs;
  static constexpr char kName[] = "portable.route_serial";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    if (args.n_group > 1) return Fail(reason, EXPERTD_UNIMPLEMENTED, "the experts are grouped");
    if (Present(args.bias) || args.rank_by_logits) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "a bias or rank_by_logits is set");
    }
    return SupportsInRegisters(args, RouteSerialBody::kItems, reason);
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* /*scratch*/) {
    const RouteParams p(args);
    launcher.Run(CeilDiv(p.tokens, RouteSerialBody::kThreads), RouteSerialBody{p});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_ROUTE_SERIAL_H_
