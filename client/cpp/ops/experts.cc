// Loading and releasing resident experts.

#include <algorithm>
#include <memory>
#include <vector>

#include "client/cpp/base/macros.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/in_place.h"
#include "client/cpp/wire/host_tensor.h"
#include "client/cpp/wire/wire.h"
#include "common/op_table.h"
#include "expertd/client.h"

namespace expertd {
inline namespace api {
namespace {

// Eight tensors of this size fit a message.
constexpr int64_t kInlineWeightBytes = 16 << 20;

// Copies a host tensor of `bytes` to a region, a few experts at a time, so that an interrupt is
// noticed and no second copy of the whole is needed.
absl::Status Upload(const Tensor& tensor, int64_t bytes, const Region& region) {
  const StagedOutputsScope staged(true);
  const int64_t experts = tensor.shape[0], expert_bytes = bytes / experts;
  const int64_t pitch =
      tensor.strides.empty() ? expert_bytes : tensor.strides[0] * DTypeBytes(tensor.dtype);
  const int64_t step = std::max<int64_t>(1, kInlineWeightBytes / expert_bytes);
  for (int64_t first = 0; first < experts; first += step) {
    EXPERTD_CLIENT_TRY(CheckInterrupt());
    Tensor part = tensor;
    part.shape[0] = std::min(step, experts - first);
    part.data = static_cast<char*>(tensor.data) + first * pitch;
    const int64_t offset = first * expert_bytes, part_bytes = part.shape[0] * expert_bytes;
    if (region.data() != nullptr) {
      Pack(part, static_cast<char*>(region.data()) + offset);
    } else if (IsDense(part)) {
      EXPERTD_CLIENT_TRY(region.Write(offset, part.data, part_bytes));
    } else {
      const auto dense = std::make_unique_for_overwrite<char[]>(part_bytes);
      Pack(part, dense.get());
      EXPERTD_CLIENT_TRY(region.Write(offset, dense.get(), part_bytes));
    }
  }
  return absl::OkStatus();
}

// Moves a large host tensor to a new region in `staged`, and points `tensor` at that.
absl::Status Stage(const Client& client, const char* name, Tensor& tensor,
                   std::vector<Region>& staged, Timeout timeout) {
  if (tensor.dtype == DType::kAbsent || tensor.region) return absl::OkStatus();
  const absl::StatusOr<int64_t> bytes = DenseBytes(name, tensor);
  if (!bytes.ok() || *bytes <= kInlineWeightBytes) return bytes.status();
  absl::StatusOr<Region> region =
      client.CreateRegion({.bytes = static_cast<uint64_t>(*bytes), .map = client.local()}, timeout);
  if (!region.ok()) return region.status();
  EXPERTD_CLIENT_TRY(Upload(tensor, *bytes, *region));
  tensor = region->View(tensor.dtype, tensor.shape);
  staged.push_back(*std::move(region));
  return absl::OkStatus();
}

void Encode(const Activation& activation, v1::Activation* message) {
  message->set_kind(static_cast<v1::ActivationKind>(activation.kind));
  if (activation.limit) message->set_limit(*activation.limit);
  if (activation.alpha) message->set_alpha(*activation.alpha);
  if (activation.beta) message->set_beta(*activation.beta);
  if (activation.linear_beta) message->set_linear_beta(*activation.linear_beta);
}

}  // namespace

absl::StatusOr<Experts> Client::LoadExperts(const LoadExpertsArgs& args, Timeout timeout) const {
  EXPERTD_CLIENT_TRY(CheckSingle("LoadExperts"));
  v1::LoadExpertsRequest request;
  std::vector<Region> staged;
  for (const auto& [name, given, message] : AddTensors(op_table::ExpertTensors(), args, request)) {
    Tensor tensor = given;
    EXPERTD_CLIENT_TRY(Stage(*this, name, tensor, staged, timeout));
    EXPERTD_CLIENT_TRY(EncodeInputs({{name, tensor, message}}));
  }
  Encode(args.activation, request.mutable_activation());
  request.set_layout(static_cast<v1::GateLayout>(args.layout));
  request.set_device(args.device);
  request.set_first_expert(args.first_expert);
  request.set_global_experts(args.global_experts);
  request.set_format(static_cast<v1::WeightFormat>(args.format));
  request.set_dtype(static_cast<v1::DType>(args.dtype));
  request.set_group_size(args.group_size);
  v1::LoadExpertsResponse response;
  EXPERTD_CLIENT_TRY(CallDaemon(connection_.get(), "LoadExperts", request, &response, timeout));
  Experts experts;
  experts.connection_ = connection_;
  experts.handle_ = response.handle();
  experts.info_ = Decode(response.info());
  return experts;
}

Experts& Experts::operator=(Experts&& other) noexcept {
  if (this != &other) {
    Release().IgnoreError();
    connection_ = std::move(other.connection_);
    handle_ = other.handle_;
    info_ = std::move(other.info_);
  }
  return *this;
}

Experts::~Experts() { Release().IgnoreError(); }

absl::Status Experts::Release() {
  const std::shared_ptr<Connection> connection = std::move(connection_);
  if (!connection) return absl::OkStatus();
  connection->stream_channels().Drain();
  v1::ReleaseExpertsRequest request;
  request.set_handle(handle_);
  v1::ReleaseExpertsResponse response;
  return CallDaemon(connection.get(), "ReleaseExperts", request, &response, kReleaseTimeout);
}

}  // namespace api
}  // namespace expertd
