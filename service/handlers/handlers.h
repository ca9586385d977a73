// What each RPC does, apart from any transport.

#ifndef EXPERTD_SERVICE_HANDLERS_HANDLERS_H_
#define EXPERTD_SERVICE_HANDLERS_HANDLERS_H_

#include <functional>

#include "absl/status/status.h"
#include "common/op_table.h"
#include "expertd/v1/device.pb.h"
#include "expertd/v1/execute.pb.h"
#include "expertd/v1/experts.pb.h"
#include "expertd/v1/indexer.pb.h"
#include "expertd/v1/mapping.pb.h"
#include "expertd/v1/memory.pb.h"
#include "expertd/v1/metrics.pb.h"
#include "expertd/v1/route.pb.h"
#include "expertd/v1/sort.pb.h"
#include "expertd/v1/weights.pb.h"
#include "service/handlers/call.h"

namespace expertd::service {

// Ops, in ops/. Each fills in its arguments and checks them. None blocks.
#define EXPERTD_DECLARE(Name, name, Response) \
  absl::Status Decode(const v1::Name##Request&, v1::Response&, Call&);
EXPERTD_OP_RPCS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE

// The other RPCs. Each is done when it returns, and may block.
absl::Status Handle(const v1::ListDevicesRequest&, v1::ListDevicesResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::ListModelsRequest&, v1::ListModelsResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::GetMetricsRequest&, v1::GetMetricsResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::CloseLeaseRequest&, v1::CloseLeaseResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::CreateRegionRequest&, v1::CreateRegionResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::ReleaseRegionRequest&, v1::ReleaseRegionResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::WriteRegionRequest&, v1::WriteRegionResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::ReadRegionRequest&, v1::ReadRegionResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::CopyRegionRequest&, v1::CopyRegionResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::LoadExpertsRequest&, v1::LoadExpertsResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::ReleaseExpertsRequest&, v1::ReleaseExpertsResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::CreatePlanRequest&, v1::CreatePlanResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::ReleasePlanRequest&, v1::ReleasePlanResponse&, Daemon&, Lease&);
absl::Status Handle(const v1::CreateRingRequest&, v1::CreateRingResponse&, Daemon&, Lease&);

// The connection that a call came by. It stays open during the call.
struct UnixSocket {
  int fd = -1;  // -1 for TCP.
};
absl::Status Handle(const v1::MapLayerRequest&, v1::MapLayerResponse&, Daemon&, Lease&, UnixSocket);
absl::Status Handle(const v1::OpenCacheRequest&, v1::OpenCacheResponse&, Daemon&, Lease&,
                    UnixSocket);
absl::Status Handle(const v1::ReportMappedRequest&, v1::ReportMappedResponse&, Daemon&, Lease&,
                    UnixSocket);

// These need a caller that may change the models. The last argument tells whether it has given up.
absl::Status Handle(const v1::LoadModelRequest&, v1::LoadModelResponse&, Daemon&,
                    const std::function<bool()>&);
absl::Status Handle(const v1::UnloadModelRequest&, v1::UnloadModelResponse&, Daemon&,
                    const std::function<bool()>&);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_HANDLERS_H_
