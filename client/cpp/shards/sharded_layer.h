// A layer's ops over several shards: route once, send each shard the tokens that chose its experts,
// all at once, and add the results in the shards' order. A call that fails for any shard fails
// whole.

#ifndef EXPERTD_CLIENT_CPP_SHARDS_SHARDED_LAYER_H_
#define EXPERTD_CLIENT_CPP_SHARDS_SHARDED_LAYER_H_

#include "expertd/client.h"

namespace expertd {
inline namespace api {

Client::Result RunSharded(ShardSet& shard_set, const MoeLayerArgs& args,
                          const CallOptions& options);
Client::Result RunSharded(ShardSet& shard_set, const FusedMoeArgs& args,
                          const CallOptions& options);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_SHARDS_SHARDED_LAYER_H_
