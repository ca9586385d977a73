#include "kernels/ops/indexer/indexer_checks.h"
#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::IndexerSelectRequest& request, v1::IndexerSelectResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdIndexerSelectArgs>();
  Tensors& tensors = call.tensors();
  tensors.Cache(request.cache(), args.cache, Access::kWrite);
  tensors.Input("k", request.k(), args.k);
  tensors.Input("slot_mapping", request.slot_mapping(), args.slot_mapping);
  tensors.Input("q", request.q(), args.q);
  tensors.Input("weights", request.weights(), args.weights);
  tensors.Input("block_table", request.block_table(), args.block_table);
  tensors.Input("cu_seq_lens", request.cu_seq_lens(), args.cu_seq_lens);
  tensors.Input("seq_lens", request.seq_lens(), args.seq_lens);
  tensors.Output(
      "indices", request.indices(), args.indices, {EXPERTD_I32, {args.q.shape[0], request.top_k()}},
      [&] { return response.mutable_indices(); }, Written::kUnlessFailed);
  ops::CheckTopK(request.top_k(), args.indices, tensors.check());
  args.tokens_per_key = request.has_tokens_per_key() ? request.tokens_per_key() : 1;
  args.max_keys =
      request.max_keys() != 0 ? request.max_keys() : ops::TableKeys(args.block_table, args.cache);
  args.scratch_budget = call.daemon().indexer_scratch_bytes;
  args.ue8m0 = request.ue8m0();
  args.translate = request.translate();
  return call.SetStep(args);
}

}  // namespace expertd::service
