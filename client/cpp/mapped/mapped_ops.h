// The ops that a client can launch itself, on a mapped layer.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_MAPPED_OPS_H_
#define EXPERTD_CLIENT_CPP_MAPPED_MAPPED_OPS_H_

#include <cstdint>
#include <vector>

#include "client/cpp/mapped/mapped_call.h"
#include "common/op_table.h"

namespace expertd {
inline namespace api {

// A MappedOp that borrows the client's arguments. Each op that names weights has one.
template <typename Args>
class Mapped;

template <>
class Mapped<MoeLayerArgs> final : public MappedOp {
 public:
  explicit Mapped(const MoeLayerArgs& args)
      : args_(args),
        bound_{.route_only = args.route_only,
               .skip_shared = args.skip_shared_experts,
               .skip_routed = args.skip_routed_experts} {}

  absl::Status Bind(Operands& operands, const GpuRegions& regions) override {
    return operands.Bind<op_table::MoeLayer>(args_, regions, bound_);
  }
  absl::Status Check(const ops::Layer& layer) const override { return ops::Check(layer, bound_); }
  std::vector<ops::Step> Steps(const ops::Layer& layer, BumpAllocator& temporaries) const override {
    return ops::LayerSteps(layer, bound_, temporaries);
  }

  int64_t tokens() const override { return bound_.x.shape[0]; }
  const ExpertdTensor& out() const override { return bound_.out; }
  bool has_callers_ids() const override {
    return Present(bound_.given_ids) || Present(bound_.input_ids);
  }
  ExpertdCallCounts* CountsIn(LayerTotals* totals) const override { return &totals->moe_layer; }

 private:
  const MoeLayerArgs& args_;
  ops::MoeLayerArgs bound_;
};

template <>
class Mapped<FusedMoeArgs> final : public MappedOp {
 public:
  explicit Mapped(const FusedMoeArgs& args) : args_(args) {}

  absl::Status Bind(Operands& operands, const GpuRegions& regions) override {
    return operands.Bind<op_table::FusedMoe>(args_, regions, bound_);
  }
  absl::Status Check(const ops::Layer& layer) const override { return ops::Check(StepOn(layer)); }
  std::vector<ops::Step> Steps(const ops::Layer& layer,
                               BumpAllocator& /*temporaries*/) const override {
    return {StepOn(layer)};
  }

  int64_t tokens() const override { return bound_.x.shape[0]; }
  const ExpertdTensor& out() const override { return bound_.out; }
  bool has_callers_ids() const override { return true; }
  ExpertdCallCounts* CountsIn(LayerTotals* totals) const override { return &totals->fused_moe; }

 private:
  ops::Step StepOn(const ops::Layer& layer) const {
    return ops::RoutedStep(layer, bound_, args_.apply_router_weight_on_input);
  }

  const FusedMoeArgs& args_;
  ExpertdMoeSegment bound_ = {};
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_MAPPED_OPS_H_
