#include "client/cpp/mapped/operands.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "kernels/ops/tensor.h"

namespace expertd {
inline namespace api {
namespace {

bool Overlap(const Operands::Operand& a, const Operands::Operand& b) {
  const auto first = reinterpret_cast<uintptr_t>(a.view->data);
  const auto second = reinterpret_cast<uintptr_t>(b.view->data);
  return first < second + b.bytes && second < first + a.bytes;
}

}  // namespace

absl::Status Operands::Bind(const MoeLayerArgs& args, const GpuRegions& regions,
                            ops::MoeLayerArgs& bound) {
  bound.route_only = args.route_only;
  bound.skip_shared = args.skip_shared_experts;
  bound.skip_routed = args.skip_routed_experts;
  return AddAll({{"x", args.x, bound.x},
                 {"router_input", args.router_input, bound.router_input},
                 {"given_weights", args.given_weights, bound.given_weights},
                 {"given_ids", args.given_ids, bound.given_ids},
                 {"input_ids", args.input_ids, bound.input_ids},
                 {"is_padding", args.is_padding, bound.is_padding},
                 {"out", args.out, bound.out, /*output=*/true},
                 {"topk_weights", args.topk_weights, bound.topk_weights, /*output=*/true},
                 {"topk_ids", args.topk_ids, bound.topk_ids, /*output=*/true}},
                regions);
}

absl::Status Operands::Bind(const FusedMoeArgs& args, const GpuRegions& regions,
                            ExpertdMoeSegment& bound) {
  return AddAll({{"x", args.x, bound.x},
                 {"topk_weights", args.topk_weights, bound.topk_weights},
                 {"topk_ids", args.topk_ids, bound.topk_ids},
                 {"expert_map", args.expert_map, bound.expert_map},
                 {"out", args.out, bound.out, /*output=*/true}},
                regions);
}

absl::Status Operands::AddAll(std::initializer_list<Field> fields, const GpuRegions& regions) {
  for (const Field& field : fields) EXPERTD_CLIENT_TRY(Add(field, regions));
  for (const Operand& output : operands_) {
    for (Operand& other : operands_) {
      if (!output.output || &other == &output || !Overlap(output, other)) continue;
      // A dense input can be copied first, as it would be on its way to the daemon.
      other.overwritten = !other.output && ops::IsDense(*other.view);
      if (!other.overwritten)
        return absl::FailedPreconditionError(absl::StrCat(output.name, " overlaps ", other.name));
    }
  }
  return absl::OkStatus();
}

absl::Status Operands::Add(const Field& field, const GpuRegions& regions) {
  const auto& [name, tensor, view, output] = field;
  if (tensor.dtype == DType::kAbsent) return absl::OkStatus();
  const auto refuse = [&field](const char* why) {
    return absl::FailedPreconditionError(absl::StrCat(field.name, why));
  };
  const size_t rank = tensor.shape.size();
  if (rank == 0 || rank > EXPERTD_MAX_RANK ||
      (!tensor.strides.empty() && tensor.strides.size() != rank))
    return refuse(" has an impossible shape");
  view = ops::DenseView(nullptr, static_cast<ExpertdDType>(tensor.dtype), tensor.shape);
  std::ranges::copy(tensor.strides, view.strides);
  const absl::StatusOr<uint64_t> bytes = ops::ByteSpan(name, view);
  if (!bytes.ok()) return absl::FailedPreconditionError(bytes.status().message());
  if (*bytes == 0) return absl::OkStatus();

  if (tensor.region) {
    const auto found = regions.find(tensor.region->region);
    if (found == regions.end() || found->second.ordinal != ordinal_)
      return refuse(" is in a region that is not mapped on the stream's GPU");
    const GpuRegion& region = found->second;
    const uint64_t offset = tensor.region->offset;
    if (offset > region.bytes || *bytes > region.bytes - offset)
      return refuse(" does not fit its region");
    view.data = region.data + offset;
    mappings_.push_back(region.mapping);
  } else if (tensor.cuda && tensor.data != nullptr && ops::IsDense(view)) {
    view.data = tensor.data;
  } else {
    return refuse(" is neither in a region nor dense CUDA memory");
  }
  if (reinterpret_cast<uintptr_t>(view.data) % ElementBytes(view.dtype) != 0)
    return refuse(" is not aligned to its elements");
  if (view.shape[rank - 1] == 1) view.strides[rank - 1] = 1;
  if (view.strides[rank - 1] != 1) return refuse(" has gaps in its last dimension");
  operands_.push_back({name, &view, *bytes, output});
  return absl::OkStatus();
}

}  // namespace api
}  // namespace expertd
