// What each RPC does, apart from any transport.

#ifndef EXPERTD_SERVICE_HANDLERS_HANDLERS_H_
#define EXPERTD_SERVICE_HANDLERS_HANDLERS_H_

#include "absl/status/status.h"
#include "expertd/v1/device.pb.h"
#include "expertd/v1/execute.pb.h"
#include "expertd/v1/experts.pb.h"
#include "expertd/v1/indexer.pb.h"
#include "expertd/v1/memory.pb.h"
#include "expertd/v1/metrics.pb.h"
#include "expertd/v1/route.pb.h"
#include "expertd/v1/sort.pb.h"
#include "expertd/v1/weights.pb.h"
#include "service/handlers/call.h"

namespace expertd::service {

// Ops. Each names its tensors, fills in its arguments and checks them. None blocks.
absl::Status Decode(const v1::TopkSoftmaxRequest&, v1::RouteResponse&, Call&);
absl::Status Decode(const v1::RouteRequest&, v1::RouteResponse&, Call&);
absl::Status Decode(const v1::MoeAlignBlockSizeRequest&, v1::MoeAlignBlockSizeResponse&, Call&);
absl::Status Decode(const v1::MoePermuteRequest&, v1::MoePermuteResponse&, Call&);
absl::Status Decode(const v1::MoeUnpermuteRequest&, v1::MoeUnpermuteResponse&, Call&);
absl::Status Decode(const v1::MoeSumRequest&, v1::MoeSumResponse&, Call&);
absl::Status Decode(const v1::FusedMoeRequest&, v1::FusedMoeResponse&, Call&);
absl::Status Decode(const v1::MoeLayerRequest&, v1::MoeLayerResponse&, Call&);
absl::Status Decode(const v1::PerTokenGroupQuantRequest&, v1::PerTokenGroupQuantResponse&, Call&);
absl::Status Decode(const v1::IndexerKQuantAndCacheRequest&, v1::IndexerKQuantAndCacheResponse&,
                    Call&);
absl::Status Decode(const v1::GatherIndexerKQuantCacheRequest&,
                    v1::GatherIndexerKQuantCacheResponse&, Call&);
absl::Status Decode(const v1::Fp8MqaLogitsRequest&, v1::Fp8MqaLogitsResponse&, Call&);
absl::Status Decode(const v1::Fp8PagedMqaLogitsRequest&, v1::Fp8MqaLogitsResponse&, Call&);
absl::Status Decode(const v1::TopKPerRowPrefillRequest&, v1::TopKPerRowResponse&, Call&);
absl::Status Decode(const v1::TopKPerRowDecodeRequest&, v1::TopKPerRowResponse&, Call&);
absl::Status Decode(const v1::IndexerSelectRequest&, v1::IndexerSelectResponse&, Call&);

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

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_HANDLERS_H_
