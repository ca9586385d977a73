// Each op's kernels in a module that is built from the portable bodies.
//
// A *target* turns a stream into a Launcher of kernels/gpu/portable/wave.h, at its device's width:
//
//   // Calls work(launcher), and returns the first failure as that of `name`.
//   static ExpertdCode Dispatch(ExpertdStream& stream, const char* name, ExpertdError* error,
//                               const Work& work);
//
// A *matrix unit* adds kernels for FusedMoe and the logits, on devices whose Traits name it:
//
//   static constexpr char kModule[] = "hip", kName[] = "mfma";
//   static constexpr int kWidth = 64;
//   using Product = ...;   // One of kernels/gpu/portable/tile.h.

#ifndef EXPERTD_KERNELS_GPU_COMMON_KERNEL_TABLE_H_
#define EXPERTD_KERNELS_GPU_COMMON_KERNEL_TABLE_H_

#include <array>
#include <cstdint>
#include <iterator>
#include <string_view>
#include <type_traits>

#include "kernels/gpu/common/device.h"
#include "kernels/gpu/common/fused_moe.h"
#include "kernels/gpu/common/status_relay.h"
#include "kernels/gpu/portable/indexer/fp8_mqa_logits.h"
#include "kernels/gpu/portable/indexer/fp8_paged_mqa_logits.h"
#include "kernels/gpu/portable/indexer/gather_indexer_k_quant_cache.h"
#include "kernels/gpu/portable/indexer/indexer_k_quant_and_cache.h"
#include "kernels/gpu/portable/indexer/indexer_select.h"
#include "kernels/gpu/portable/indexer/logits_tiled.h"
#include "kernels/gpu/portable/indexer/per_token_group_quant.h"
#include "kernels/gpu/portable/indexer/top_k_per_row.h"
#include "kernels/gpu/portable/moe/moe_align_block_size.h"
#include "kernels/gpu/portable/moe/moe_permute.h"
#include "kernels/gpu/portable/moe/moe_sum.h"
#include "kernels/gpu/portable/moe/moe_unpermute.h"
#include "kernels/gpu/portable/routing/project.h"
#include "kernels/gpu/portable/routing/route_general.h"
#include "kernels/gpu/portable/routing/route_serial.h"
#include "kernels/gpu/portable/routing/route_threshold.h"
#include "kernels/gpu/portable/tile_fma.h"

namespace expertd::gpu {

struct FusedMoeKernel : FusedMoeWith<portable::FmaProduct> {
  static constexpr char kName[] = "portable.fused_moe";
};

// `Base` on a matrix unit. It takes the name of `Plain`, the kernel that it goes before,
// so "portable.fused_moe" gives "hip.fused_moe.mfma".
template <typename Unit, typename Base, typename Plain>
struct MatrixKernel : Base {
  using MatrixUnit = Unit;
  static constexpr auto kName = [] {
    const std::string_view plain = Plain::kName;
    const std::string_view parts[] = {Unit::kModule, plain.substr(plain.find('.')), ".",
                                      Unit::kName};
    std::array<char, 64> name = {};
    auto* next = name.begin();
    for (const std::string_view part : parts) next = std::ranges::copy(part, next).out;
    return name;
  }();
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
  template <typename... Kernels>
  static constexpr const ExpertdKernel* kList[] = {&Wrapped<Target, Kernels>::kEntry..., nullptr};

  template <template <typename> class With, typename Plain>
  static constexpr const ExpertdKernel* const* kScorers =
      kList<MatrixKernel<Units, With<portable::TiledScorer<typename Units::Product>>, Plain>...,
            Plain>;

  static constexpr const ExpertdKernel* kNone[] = {nullptr};

 public:
  static const ExpertdKernel* const* Of(ExpertdOp op) {
    switch (op) {
      case EXPERTD_OP_ROUTE:
        return kList<portable::RouteSerialKernel, portable::RouteThreshold16Kernel,
                     portable::RouteThreshold32Kernel, portable::RouteGeneralKernel>;
      case EXPERTD_OP_PROJECT:
        return kList<portable::ProjectKernel>;
      case EXPERTD_OP_FUSED_MOE:
        return kList<MatrixKernel<Units, FusedMoeWith<typename Units::Product>, FusedMoeKernel>...,
                     FusedMoeKernel>;
      case EXPERTD_OP_MOE_ALIGN_BLOCK_SIZE:
        return kList<portable::MoeAlignBlockSizeKernel>;
      case EXPERTD_OP_MOE_PERMUTE:
        return kList<portable::MoePermuteKernel>;
      case EXPERTD_OP_MOE_UNPERMUTE:
        return kList<portable::MoeUnpermuteKernel>;
      case EXPERTD_OP_MOE_SUM:
        return kList<portable::MoeSumKernel>;
      case EXPERTD_OP_PER_TOKEN_GROUP_QUANT:
        return kList<portable::PerTokenGroupQuantKernel>;
      case EXPERTD_OP_INDEXER_K_QUANT_AND_CACHE:
        return kList<portable::IndexerKQuantAndCacheKernel>;
      case EXPERTD_OP_GATHER_INDEXER_K_QUANT_CACHE:
        return kList<portable::GatherIndexerKQuantCacheKernel>;
      case EXPERTD_OP_FP8_MQA_LOGITS:
        return kScorers<portable::Fp8MqaLogitsWith, portable::Fp8MqaLogitsKernel>;
      case EXPERTD_OP_FP8_PAGED_MQA_LOGITS:
        return kScorers<portable::Fp8PagedMqaLogitsWith, portable::Fp8PagedMqaLogitsKernel>;
      case EXPERTD_OP_INDEXER_SELECT:
        return kScorers<portable::IndexerSelectWith, portable::IndexerSelectKernel>;
      case EXPERTD_OP_TOP_K_PER_ROW:
        return kList<portable::TopKPerRowKernel>;
      default:
        return kNone;
    }
  }
};

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_KERNEL_TABLE_H_
