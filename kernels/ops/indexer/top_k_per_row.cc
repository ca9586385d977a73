#include "kernels/ops/indexer/top_k_per_row.h"

#include "kernels/ops/indexer/indexer_checks.h"

namespace expertd::ops {
namespace {

void CheckTranslation(const ExpertdTopKPerRowArgs& args, Checker& check) {
  const int64_t rows = args.logits.shape[0];
  check.OptionalInput("index_offsets", args.index_offsets, {EXPERTD_I32}, {rows});
  if (!Present(args.block_table)) {
    return check.Require(!Present(args.cu_seq_lens), "cu_seq_lens needs a block_table");
  }
  check.Require(!Present(args.index_offsets), "index_offsets cannot go with a block_table");
  check.Range("block_size", args.block_size, 1, kMaxBlockSize);
  const int64_t requests = Present(args.cu_seq_lens) ? kAny : rows / args.next_n;
  CheckBlockTable(args.block_table, requests, rows, check);
  if (!check.ok()) return;
  check.OptionalInput("cu_seq_lens", args.cu_seq_lens, {EXPERTD_I32},
                      {args.block_table.shape[0] + 1});
}

}  // namespace

absl::Status Check(const ExpertdTopKPerRowArgs& args) {
  Checker check;
  const int64_t rows = args.logits.shape[0];
  check.Input("logits", args.logits, {EXPERTD_F32}, {kAny, kAny});
  check.Size("logits", rows, "rows", 0, kMaxTokens);
  check.Size("logits", args.logits.shape[1], "columns", 0, kMaxKeys);
  check.Range("next_n", args.next_n, 1, kMaxTokens);
  if (!check.ok()) return check.status();

  check.Require(rows % args.next_n == 0, "next_n is ", args.next_n, ", which does not divide the ",
                rows, " rows of logits");
  check.OptionalInput("row_starts", args.row_starts, {EXPERTD_I32}, {rows});
  check.Require(Present(args.row_ends) != Present(args.seq_lens),
                "the windows need exactly one of row_ends and seq_lens");
  check.OptionalInput("row_ends", args.row_ends, {EXPERTD_I32}, {rows});
  if (Present(args.seq_lens)) CheckSeqLens(args.seq_lens, rows / args.next_n, args.next_n, check);
  CheckTranslation(args, check);
  CheckIndices(args.indices, rows, check);
  if (!check.ok()) return check.status();
  check.OptionalOutput("raw_indices", args.raw_indices, {EXPERTD_I32}, Shape(args.indices));
  return check.status();
}

}  // namespace expertd::ops
