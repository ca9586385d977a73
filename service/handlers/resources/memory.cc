#include "absl/strings/str_cat.h"
#include "service/base/descriptors.h"
#include "service/base/status.h"
#include "service/handlers/handlers.h"

namespace expertd::service {
namespace {

struct Range {
  std::shared_ptr<Region> region;
  Address address;
};

absl::StatusOr<Range> FindRange(const Lease& lease, absl::string_view name,
                                const v1::RegionOffset& place, uint64_t bytes) {
  EXPERTD_ASSIGN_OR_RETURN(const auto region, lease.Find<Region>("region", place.region()));
  EXPERTD_ASSIGN_OR_RETURN(char* const data, region->Locate(name, place.offset(), bytes));
  return Range{region, {region->device(), data}};
}

// Null for host memory, which needs no CPU device.
absl::StatusOr<Device*> DeviceOf(const v1::CreateRegionRequest& request, const Daemon& daemon) {
  if (request.device().empty() || request.device() == "cpu") return nullptr;
  EXPERTD_ASSIGN_OR_RETURN(Device* const device, daemon.FindDevice(request.device()));
  if (request.map() && device->info().can_export == 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("the memory of ", device->name(), " cannot be mapped by another process"));
  }
  return device;
}

}  // namespace

absl::Status Handle(const v1::CloseLeaseRequest&, v1::CloseLeaseResponse&, Daemon& daemon,
                    Lease& lease) {
  daemon.leases.End(lease.id());
  return absl::OkStatus();
}

absl::Status Handle(const v1::CreateRegionRequest& request, v1::CreateRegionResponse& response,
                    Daemon& daemon, Lease& lease) {
  if (request.bytes() == 0) return absl::InvalidArgumentError("bytes is 0, but must be at least 1");
  EXPERTD_ASSIGN_OR_RETURN(Device* const device, DeviceOf(request, daemon));
  EXPERTD_ASSIGN_OR_RETURN(Allowance allowance, lease.Reserve(device, request.bytes()));
  if (request.map()) {
    EXPERTD_ASSIGN_OR_RETURN(allowance.descriptors, lease.Take(Resource::kDescriptors));
  }
  EXPERTD_ASSIGN_OR_RETURN(
      std::unique_ptr<Region> created,
      device == nullptr ? Region::OnHost(request.bytes())
                        : Region::OnDevice(*device, request.bytes(), {.exported = request.map()}));
  EXPERTD_RETURN_IF_ERROR(lease.CheckLeavesRoom(device));
  if (request.map()) {
    EXPERTD_RETURN_IF_ERROR(CheckOutsideReserve(created->fd()));
    if (device == nullptr)
      created->LetPagesLinger(daemon.lingering_pages, std::move(allowance.bytes));
  } else {
    created->CloseDescriptor();
  }
  response.set_mapped_bytes(created->mapped_bytes());
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t handle,
                           lease.Add(std::move(created), std::move(allowance)));
  response.set_region(handle);
  if (request.map()) {
    EXPERTD_ASSIGN_OR_RETURN(const auto region, lease.Find<Region>("region", handle));
    response.set_ticket(daemon.tickets.Issue({region, region->fd()}));
  }
  return absl::OkStatus();
}

absl::Status Handle(const v1::ReleaseRegionRequest& request, v1::ReleaseRegionResponse&, Daemon&,
                    Lease& lease) {
  return lease.Release<Region>("region", request.region());
}

absl::Status Handle(const v1::WriteRegionRequest& request, v1::WriteRegionResponse&, Daemon&,
                    Lease& lease) {
  const std::string& data = request.data();
  EXPERTD_ASSIGN_OR_RETURN(const Range to,
                           FindRange(lease, "the write", request.to(), data.size()));
  return CopyBytes(to.address, {nullptr, const_cast<char*>(data.data())}, data.size());
}

absl::Status Handle(const v1::ReadRegionRequest& request, v1::ReadRegionResponse& response, Daemon&,
                    Lease& lease) {
  const uint64_t bytes = request.bytes();
  EXPERTD_ASSIGN_OR_RETURN(const Range from, FindRange(lease, "the read", request.from(), bytes));
  if (bytes > kMaxReplyData) {
    return absl::ResourceExhaustedError(
        absl::StrCat("bytes is ", bytes, ", but a reply's limit is ", kMaxReplyData));
  }
  response.mutable_data()->resize(bytes);
  return CopyBytes({nullptr, response.mutable_data()->data()}, from.address, bytes);
}

absl::Status Handle(const v1::CopyRegionRequest& request, v1::CopyRegionResponse&, Daemon&,
                    Lease& lease) {
  const uint64_t bytes = request.bytes();
  EXPERTD_ASSIGN_OR_RETURN(const Range to, FindRange(lease, "the target", request.to(), bytes));
  EXPERTD_ASSIGN_OR_RETURN(const Range from, FindRange(lease, "the source", request.from(), bytes));
  if (to.region == from.region &&
      std::cmp_less(std::abs(to.address.data - from.address.data), bytes)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the target at offset ", request.to().offset(), " overlaps the source at offset ",
        request.from().offset(), ", as ", bytes, " bytes are copied"));
  }
  return CopyBytes(to.address, from.address, bytes);
}

}  // namespace expertd::service
