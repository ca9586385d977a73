// The indexer's requests.

#include <utility>

#include "kernels/ops/indexer.h"
#include "service/base/status.h"
#include "service/handlers/ops/decoder.h"

namespace expertd::service {
namespace {

// What TopKPerRowPrefill and TopKPerRowDecode have in common.
template <typename Request>
ExpertdTopKPerRowArgs& DecodeTopK(const Request& request, v1::TopKPerRowResponse& response,
                                  Call& call) {
  auto& args = call.NewArguments<ExpertdTopKPerRowArgs>();
  Decoder decoder(request, response, args, call);
  const int64_t shape[] = {args.logits.shape[0], request.top_k()};
  decoder.Output(args.indices, {EXPERTD_I32, shape});
  ops::CheckTopK(request.top_k(), args.indices, decoder.check());
  decoder.Output(args.raw_indices, {EXPERTD_I32, shape});
  return args;
}

}  // namespace

absl::Status Decode(const v1::PerTokenGroupQuantRequest& request,
                    v1::PerTokenGroupQuantResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdPerTokenGroupQuantArgs>();
  Decoder decoder(request, response, args, call);
  decoder.check().Range("group_size", args.group_size, 1, ops::kMaxQuantGroup);
  EXPERTD_RETURN_IF_ERROR(decoder.check().status());
  int64_t scales[] = {args.x.shape[0], args.x.shape[1] / args.group_size};
  if (args.transposed_scales) std::swap(scales[0], scales[1]);
  decoder.Output(args.values, {EXPERTD_F8_E4M3FN, {args.x.shape[0], args.x.shape[1]}});
  decoder.Output(args.scales, {EXPERTD_F32, scales});
  return call.SetStep(args);
}

absl::Status Decode(const v1::IndexerKQuantAndCacheRequest& request,
                    v1::IndexerKQuantAndCacheResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdIndexerKQuantAndCacheArgs>();
  const Decoder decoder(request, response, args, call);
  return call.SetStep(args);
}

absl::Status Decode(const v1::GatherIndexerKQuantCacheRequest& request,
                    v1::GatherIndexerKQuantCacheResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdGatherIndexerKQuantCacheArgs>();
  Decoder decoder(request, response, args, call);
  decoder.check().Require(!request.keys().shape().empty(),
                          "keys needs a shape, to say how many rows to make room for");
  decoder.Output(args.keys, {args.cache.format});
  decoder.Output(args.key_scales,
                 {EXPERTD_F32, {args.keys.shape[0], args.keys.shape[1] / EXPERTD_KEY_GROUP}});
  return call.SetStep(args);
}

absl::Status Decode(const v1::Fp8MqaLogitsRequest& request, v1::Fp8MqaLogitsResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdFp8MqaLogitsArgs>();
  Decoder decoder(request, response, args, call);
  decoder.Output(args.logits, {EXPERTD_F32, {args.q.shape[0], args.keys.shape[0]}});
  return call.SetStep(args);
}

absl::Status Decode(const v1::Fp8PagedMqaLogitsRequest& request, v1::Fp8MqaLogitsResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdFp8PagedMqaLogitsArgs>();
  Decoder decoder(request, response, args, call);
  const int64_t keys = ops::TableKeys(args.block_table, args.cache);
  decoder.Output(args.logits, {EXPERTD_F32, {args.weights.shape[0], keys}});
  return call.SetStep(args);
}

absl::Status Decode(const v1::TopKPerRowPrefillRequest& request, v1::TopKPerRowResponse& response,
                    Call& call) {
  ExpertdTopKPerRowArgs& args = DecodeTopK(request, response, call);
  args.next_n = 1;
  call.tensors().check().Require(Present(args.row_ends), "row_ends is missing");
  return call.SetStep(args);
}

absl::Status Decode(const v1::TopKPerRowDecodeRequest& request, v1::TopKPerRowResponse& response,
                    Call& call) {
  const ExpertdTopKPerRowArgs& args = DecodeTopK(request, response, call);
  call.tensors().check().Require(Present(args.seq_lens), "seq_lens is missing");
  return call.SetStep(args);
}

absl::Status Decode(const v1::IndexerSelectRequest& request, v1::IndexerSelectResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdIndexerSelectArgs>();
  Decoder decoder(request, response, args, call);
  decoder.Output(args.indices, {EXPERTD_I32, {args.q.shape[0], request.top_k()}});
  ops::CheckTopK(request.top_k(), args.indices, decoder.check());
  if (args.max_keys == 0) args.max_keys = ops::DefaultMaxKeys(args);
  args.scratch_budget = call.daemon().indexer_scratch_bytes;
  return call.SetStep(args);
}

}  // namespace expertd::service
