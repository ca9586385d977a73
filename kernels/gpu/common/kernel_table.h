// Each op's kernels in a module that is built from the portable bodies.
//
// A *target* turns a stream into a Launcher of kernels/gpu/portable/base/wave.h, at its device's
// width:
//
//   // Calls work(launcher), and returns the first failure as that of `name`.
//   static ExpertdCode Dispatch(ExpertdStream& stream, const char* name, ExpertdError* error,
//                               const Work& work);
//
// A *matrix unit* adds kernels for FusedMoe and the logits, on devices whose Traits name it:
//
//   static constexpr char kModule[] = "hip", kName[] = "mfma";
//   static constexpr int kWidth = 64;
//   using Product = ...;   // One of kernels/gpu/portable/base/tile.h.

#ifndef EXPERTD_KERNELS_GPU_COMMON_KERNEL_TABLE_H_
#define EXPERTD_KERNELS_GPU_COMMON_KERNEL_TABLE_H_

#include <cstdint>
#include <iterator>
#include <type_traits>

#include "kernels/gpu/common/device.h"
#include "kernels/gpu/common/fused_moe.h"
#include "kernels/gpu/common/status_relay.h"
#include "kernels/gpu/portable/base/tile_fma.h"
#include "kernels/gpu/portable/indexer/logits_tiled.h"
#include "kernels/gpu/portable/kernels.h"
#include "kernels/gpu/portable/routing/project.h"

namespace expertd::gpu {

struct FusedMoeKernel : FusedMoeWith<portable::FmaProduct> {
  static constexpr char kName[] = "portable.fused_moe";
};

// `Base` on a matrix unit. It goes before the kernel `Plain`.
template <typename Unit, typename Base, typename Plain>
struct MatrixKernel : Base {
  using MatrixUnit = Unit;
  static constexpr auto kName = portable::VariantName(Plain::kName, Unit::kModule, Unit::kName);
};

template <typename Target, typename Kernel>
class Wrapped {
  using Args = typename Kernel::Args;
  static constexpr bool kUsesMatrixUnit = requires { typename Kernel::MatrixUnit; };

  static constexpr bool RunsAt(int width) {
    if constexpr (kUsesMatrixUnit) return width == Kernel::MatrixUnit::kWidth;
    if constexpr (requires { Kernel::kMinWidth; }) return width >= Kernel::kMinWidth;
    return true;
  }

  static ExpertdCode Supports(const ExpertdDevice* device, const void* args, ExpertdError* reason) {
    const Traits& traits = TraitsOf(*device);
    if constexpr (kUsesMatrixUnit) {
      if (traits.matrix != Kernel::MatrixUnit::kName) {
        return Fail(reason, EXPERTD_UNAVAILABLE, "the device has no %s", Kernel::MatrixUnit::kName);
      }
      const std::string& fault =
          std::is_same_v<Args, ExpertdFusedMoeArgs> ? traits.experts_fault : traits.logits_fault;
      if (!fault.empty()) {
        return Fail(reason, EXPERTD_UNIMPLEMENTED, "it failed its check: %s", fault.c_str());
      }
    }
    if (!RunsAt(traits.width)) {
      return Fail(reason, EXPERTD_UNAVAILABLE, "a wave has only %d lanes", traits.width);
    }
    if constexpr (requires { &Kernel::Supports; }) {
      return Kernel::Supports(*static_cast<const Args*>(args), reason);
    }
    return EXPERTD_OK;
  }

  static uint64_t ScratchBytes(const ExpertdDevice* /*device*/, const void* args) {
    if constexpr (requires { &Kernel::ScratchBytes; }) {
      const StatusRelay<Args> relay(*static_cast<const Args*>(args), nullptr);
      return kRelayBytes + Kernel::ScratchBytes(relay.args());
    }
    return kRelayBytes;
  }

  static ExpertdCode Launch(ExpertdStream* stream, const void* args, void* scratch,
                            ExpertdError* error) {
    const StatusRelay<Args> relay(*static_cast<const Args*>(args),
                                  static_cast<ExpertdStatusRecord*>(scratch));
    const auto work = [&]<typename Launcher>(Launcher& launcher) {
      if constexpr (RunsAt(Launcher::kWidth)) {
        Kernel::Launch(launcher, relay.args(), static_cast<char*>(scratch) + kRelayBytes);
      }
    };
    if (const ExpertdCode code = relay.Reset(stream, error)) return code;
    if (const ExpertdCode code = Target::Dispatch(*stream, kEntry.name, error, work)) return code;
    return relay.CopyBack(stream, error);
  }

 public:
  // A device has one matrix unit at most, and each product sums a row's terms in one order.
  static constexpr ExpertdKernel kEntry = {.name = std::data(Kernel::kName),
                                           .supports = Supports,
                                           .scratch_bytes = ScratchBytes,
                                           .launch = Launch,
                                           .merge_class = kUsesMatrixUnit ? 2 : 1};
};

template <typename Target, typename... Units>
class KernelTable {
 public:
  static const ExpertdKernel* const* Of(ExpertdOp op) {
    if (op == EXPERTD_OP_PROJECT) return List<portable::ProjectKernel>();
    if (op == EXPERTD_OP_FUSED_MOE) {
      return List<MatrixKernel<Units, FusedMoeWith<typename Units::Product>, FusedMoeKernel>...,
                  FusedMoeKernel>();
    }
    if (const auto* kernels = portable::PlainKernels<KernelTable>(op)) return kernels;
    if (const auto* kernels = portable::ScoringKernels<KernelTable>(op)) return kernels;
    return kNone;
  }

  // As kernels/gpu/portable/kernels.h asks.
  template <typename... Kernels>
  static const ExpertdKernel* const* List() {
    return kList<Kernels...>;
  }
  template <template <typename> class With, typename Plain>
  static const ExpertdKernel* const* ScoringList() {
    return List<MatrixKernel<Units, With<portable::TiledScorer<typename Units::Product>>, Plain>...,
                Plain>();
  }

 private:
  template <typename... Kernels>
  static constexpr const ExpertdKernel* kList[] = {&Wrapped<Target, Kernels>::kEntry..., nullptr};
  static constexpr const ExpertdKernel* kNone[] = {nullptr};
};

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_KERNEL_TABLE_H_
