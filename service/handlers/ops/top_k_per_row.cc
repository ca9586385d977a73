#include "kernels/ops/indexer/indexer_checks.h"
#include "service/handlers/handlers.h"

namespace expertd::service {
namespace {

// The fields that both requests have.
template <typename Request>
ExpertdTopKPerRowArgs& DecodeTopK(const Request& request, v1::TopKPerRowResponse& response,
                                  Call& call) {
  auto& args = call.NewArguments<ExpertdTopKPerRowArgs>();
  Tensors& tensors = call.tensors();
  args.block_size = request.block_size();
  tensors.Input("logits", request.logits(), args.logits);
  tensors.Input("row_starts", request.row_starts(), args.row_starts);
  tensors.Input("index_offsets", request.index_offsets(), args.index_offsets);
  tensors.Input("block_table", request.block_table(), args.block_table);
  tensors.Input("cu_seq_lens", request.cu_seq_lens(), args.cu_seq_lens);
  const int64_t shape[] = {args.logits.shape[0], request.top_k()};
  tensors.Output(
      "indices", request.indices(), args.indices, {EXPERTD_I32, shape},
      [&] { return response.mutable_indices(); }, Written::kUnlessFailed);
  ops::CheckTopK(request.top_k(), args.indices, tensors.check());
  if (request.has_raw_indices()) {
    tensors.Output(
        "raw_indices", request.raw_indices(), args.raw_indices, {EXPERTD_I32, shape},
        [&] { return response.mutable_raw_indices(); }, Written::kUnlessFailed);
  }
  return args;
}

}  // namespace

absl::Status Decode(const v1::TopKPerRowPrefillRequest& request, v1::TopKPerRowResponse& response,
                    Call& call) {
  ExpertdTopKPerRowArgs& args = DecodeTopK(request, response, call);
  args.next_n = 1;
  call.tensors().Input("row_ends", request.row_ends(), args.row_ends);
  call.tensors().check().Require(Present(args.row_ends), "row_ends is missing");
  return call.SetStep(args);
}

absl::Status Decode(const v1::TopKPerRowDecodeRequest& request, v1::TopKPerRowResponse& response,
                    Call& call) {
  ExpertdTopKPerRowArgs& args = DecodeTopK(request, response, call);
  args.next_n = request.has_next_n() ? request.next_n() : 1;
  call.tensors().Input("seq_lens", request.seq_lens(), args.seq_lens);
  call.tensors().check().Require(Present(args.seq_lens), "seq_lens is missing");
  return call.SetStep(args);
}

}  // namespace expertd::service
