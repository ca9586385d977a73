#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::GatherIndexerKQuantCacheRequest& request,
                    v1::GatherIndexerKQuantCacheResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdGatherIndexerKQuantCacheArgs>();
  Tensors& tensors = call.tensors();
  tensors.Cache(request.cache(), args.cache, Access::kRead);
  tensors.Input("block_table", request.block_table(), args.block_table);
  tensors.Input("cu_seq_lens", request.cu_seq_lens(), args.cu_seq_lens);
  tensors.check().Require(!request.keys().shape().empty(),
                          "keys needs a shape, to say how many rows to make room for");
  tensors.Output(
      "keys", request.keys(), args.keys, {args.cache.format},
      [&] { return response.mutable_keys(); }, Written::kInPart);
  tensors.Output(
      "key_scales", request.key_scales(), args.key_scales,
      {EXPERTD_F32, {args.keys.shape[0], args.keys.shape[1] / EXPERTD_KEY_GROUP}},
      [&] { return response.mutable_key_scales(); }, Written::kInPart);
  return call.SetStep(args);
}

}  // namespace expertd::service
