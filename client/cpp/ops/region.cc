#include "expertd/region.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/cuda/cuda_mapping.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/mapping.h"
#include "client/cpp/wire/wire.h"
#include "expertd/v1/memory.pb.h"

namespace expertd {
inline namespace api {
namespace {

constexpr uint64_t kChunkBytes = 16 << 20;

// None for host memory.
absl::StatusOr<std::optional<DeviceInfo>> GpuOf(const Client& client, const std::string& device,
                                                Timeout timeout) {
  if (device.empty() || device == "cpu") return std::nullopt;
  const absl::StatusOr<DeviceList> list = client.ListDevices(timeout);
  if (!list.ok()) return list.status();
  const auto found = std::ranges::find(list->devices, device, &DeviceInfo::name);
  if (found == list->devices.end()) {
    return absl::NotFoundError(absl::StrCat("the daemon has no device ", device));
  }
  EXPERTD_CLIENT_TRY(LocalCudaOrdinal(*found).status());
  return *found;
}

// Checked whole, so that a copy in several messages does not stop half way.
absl::Status CheckRange(uint64_t offset, uint64_t bytes, uint64_t size) {
  if (offset <= size && bytes <= size - offset) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(bytes, " bytes at offset ", offset, " do not fit a region of ", size, " bytes"));
}

}  // namespace

absl::StatusOr<Region> Client::CreateRegion(const RegionOptions& options, Timeout timeout) const {
  EXPERTD_CLIENT_TRY(CheckSingle("a region"));
  if (connection_ && options.map && !local()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "a region can be mapped only over a Unix socket, and the address is ", address()));
  }
  v1::CreateRegionRequest request;
  request.set_bytes(options.bytes);
  request.set_device(options.device);
  request.set_map(options.map);
  v1::CreateRegionResponse response;
  EXPERTD_CLIENT_TRY(CallDaemon(connection_.get(), "CreateRegion", request, &response, timeout));
  Region region;
  region.connection_ = connection_;
  region.id_ = response.region();
  region.bytes_ = options.bytes;
  if (!options.map) return region;

  std::optional<DeviceInfo> gpu;
  EXPERTD_CLIENT_ASSIGN(gpu, GpuOf(*this, options.device, timeout));
  const absl::StatusOr<Redeemed> redeemed =
      RedeemTicket(connection_->socket_path(), response.ticket(), connection_->LimitOf(timeout));
  if (!redeemed.ok()) return redeemed.status();
  const int fd = redeemed->memory->get();
  auto mapping =
      gpu ? MapCuda(fd, response.mapped_bytes(), *gpu) : MapHost(fd, response.mapped_bytes());
  if (!mapping.ok()) return mapping.status();
  region.mapping_ = *std::move(mapping);
  connection_->stream_channels().AddRegion(region, region.mapping_);
  return region;
}

absl::Status Client::CopyRegion(RegionOffset to, RegionOffset from, uint64_t bytes,
                                Timeout timeout) const {
  EXPERTD_CLIENT_TRY(CheckSingle("a region"));
  v1::CopyRegionRequest request;
  Encode(to, request.mutable_to());
  Encode(from, request.mutable_from());
  request.set_bytes(bytes);
  v1::CopyRegionResponse response;
  return CallDaemon(connection_.get(), "CopyRegion", request, &response, timeout);
}

Region::Region() = default;

Region::Region(Region&& other) noexcept { *this = std::move(other); }

Region& Region::operator=(Region&& other) noexcept {
  if (this != &other) {
    Release().IgnoreError();
    connection_ = std::move(other.connection_);
    id_ = std::exchange(other.id_, 0);
    bytes_ = std::exchange(other.bytes_, 0);
    mapping_ = std::move(other.mapping_);
  }
  return *this;
}

Region::~Region() { Release().IgnoreError(); }

void* Region::data() const { return mapping_ ? mapping_->data() : nullptr; }

std::optional<int> Region::cuda_ordinal() const {
  return mapping_ ? mapping_->cuda_ordinal() : std::nullopt;
}

absl::Status Region::Write(uint64_t offset, const void* from, uint64_t bytes) const {
  EXPERTD_CLIENT_TRY(CheckRange(offset, bytes, bytes_));
  v1::WriteRegionRequest request;
  v1::WriteRegionResponse response;
  for (uint64_t done = 0; done < bytes; done += kChunkBytes) {
    Encode(At(offset + done), request.mutable_to());
    request.mutable_data()->assign(static_cast<const char*>(from) + done,
                                   std::min(kChunkBytes, bytes - done));
    EXPERTD_CLIENT_TRY(CallDaemon(connection_.get(), "WriteRegion", request, &response, {}));
  }
  return absl::OkStatus();
}

absl::Status Region::Read(uint64_t offset, void* to, uint64_t bytes) const {
  EXPERTD_CLIENT_TRY(CheckRange(offset, bytes, bytes_));
  v1::ReadRegionRequest request;
  v1::ReadRegionResponse response;
  for (uint64_t done = 0; done < bytes; done += kChunkBytes) {
    Encode(At(offset + done), request.mutable_from());
    request.set_bytes(std::min(kChunkBytes, bytes - done));
    EXPERTD_CLIENT_TRY(CallDaemon(connection_.get(), "ReadRegion", request, &response, {}));
    if (response.data().size() != request.bytes()) {
      return absl::InternalError(absl::StrCat("the daemon sent ", response.data().size(),
                                              " bytes for a read of ", request.bytes()));
    }
    response.data().copy(static_cast<char*>(to) + done, request.bytes());
  }
  return absl::OkStatus();
}

absl::Status Region::Synchronize(std::optional<void*> stream) const {
  return mapping_ ? mapping_->Synchronize(stream) : absl::OkStatus();
}

absl::Status Region::Unshare() { return mapping_ ? mapping_->Unshare() : absl::OkStatus(); }

absl::Status Region::NoteLastUse(void* stream) {
  return mapping_ ? mapping_->NoteLastUse(stream) : absl::OkStatus();
}

absl::Status Region::Release() {
  if (connection_) {
    connection_->stream_channels().Drain();
    connection_->stream_channels().RemoveRegion(*this);
  }
  if (mapping_) mapping_->AwaitLastUse();
  mapping_.reset();
  bytes_ = 0;
  v1::ReleaseRegionRequest request;
  request.set_region(std::exchange(id_, 0));
  const std::shared_ptr<Connection> connection = std::move(connection_);
  if (!connection) return absl::OkStatus();
  v1::ReleaseRegionResponse response;
  return CallDaemon(connection.get(), "ReleaseRegion", request, &response, kReleaseTimeout);
}

}  // namespace api
}  // namespace expertd
