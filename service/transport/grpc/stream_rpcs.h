// The gRPC calls that stay open: OpenLease and Execute.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_STREAM_RPCS_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_STREAM_RPCS_H_

#include "service/transport/grpc/rpc.h"

namespace expertd::service {

// Each awaits one call, which on arrival puts another in its place.
void AcceptLease(Door& door);
void AcceptExecute(Door& door);  // And a Withdraw.

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_STREAM_RPCS_H_
