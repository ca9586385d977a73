// Each op, run to its end on the calling thread and the device's pool.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_OPS_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_OPS_H_

#include <array>
#include <cstdint>
#include <type_traits>

#include "kernels/abi/module.h"
#include "kernels/cpu/runtime/device.h"

namespace expertd::cpu {

// FusedMoe's arguments with their own copy of the segments.
struct FusedMoeCall {
  // `isa` is the one that the experts were packed for, or another that reads the same panels.
  FusedMoeCall(const ExpertdFusedMoeArgs& borrowed, const Isa& isa);

  const PanelKernel* kernel;
  ExpertdFusedMoeArgs args;  // Its `segments` is null.
  std::array<ExpertdMoeSegment, EXPERTD_MAX_SEGMENTS> segments;
};

// A copy of borrowed arguments, which outlives them.
template <typename Args>
using Owned = std::conditional_t<std::is_same_v<Args, ExpertdFusedMoeArgs>, FusedMoeCall, Args>;

// Each op defines these in the source of its name.
#define EXPERTD_DECLARE(enumerator, Name, name)                                        \
  uint64_t ScratchBytes(const Device& device, const Owned<Expertd##Name##Args>& args); \
  void Run(Device& device, const Owned<Expertd##Name##Args>& args, void* scratch);
EXPERTD_OPS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE

// The module table's `kernels`.
const ExpertdKernel* const* Kernels(ExpertdOp op);

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_OPS_H_
