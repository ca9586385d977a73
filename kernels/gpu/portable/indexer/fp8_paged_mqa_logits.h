// Fp8PagedMqaLogits: checks the lengths and the table, then runs a scorer (see logits.h).

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_PAGED_MQA_LOGITS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_PAGED_MQA_LOGITS_H_

#include <algorithm>
#include <cstdint>

#include "kernels/abi/ops/indexer.h"
#include "kernels/gpu/portable/indexer/logits.h"

namespace expertd::portable {

// A thread checks one row and one entry of the table.
struct CheckPagesBody {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  CheckPagesBody(const ExpertdFp8PagedMqaLogitsArgs& args, int32_t group_rows,
                 BumpAllocator& scratch)
      : seq_lens(args.seq_lens),
        status(args.status),
        row_count(args.logits.shape[0]),
        next_n(args.q.shape[1]),
        group_rows(group_rows),
        max_keys(
            std::min(args.logits.shape[1], args.block_table.shape[1] * args.cache.blocks.shape[1])),
        table(args.block_table, args.cache, max_keys, scratch),
        rows(scratch.Take<ScoredRow>(row_count)) {}

  ExpertdTensor seq_lens;
  ExpertdStatusRecord* status;
  int32_t row_count, next_n, group_rows;
  int64_t max_keys;
  TableCheck table;
  ScoredRow* rows;

  EXPERTD_DEVICE int64_t Length(int64_t request, int32_t i) const {
    if (seq_lens.rank == 1) return LoadIndex(seq_lens.data, EXPERTD_I32, request);
    return LoadIndex(seq_lens.data, EXPERTD_I32, request * seq_lens.strides[0] + i);
  }

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int64_t index = int64_t{wave.block()} * kThreads + wave.thread();
    table.CheckRun(wave, index, status, [&](int64_t request) {
      int64_t longest = 0;
      for (int32_t i = 0; i < (seq_lens.rank == 1 ? 1 : next_n); ++i) {
        const int64_t length = Length(request, i);
        if (length > longest && length <= max_keys) longest = length;
      }
      return longest;
    });
    if (index >= row_count) return;

    const int32_t row = index, request = row / next_n, i = row % next_n;
    int64_t length = Length(request, i);
    if (length > max_keys) {
      Report(wave, status, {EXPERTD_INDEX_SEQ_LENS, seq_lens.rank == 1 ? request : row, length});
      length = 0;
    }
    if (seq_lens.rank == 1) length -= next_n - 1 - i;
    rows[row] = {0, static_cast<int32_t>(length > 0 ? length : 0), request,
                 GroupLedBy(i, next_n, group_rows)};
  }
};

template <typename Scorer>
struct Fp8PagedMqaLogitsWith {
  using Args = ExpertdFp8PagedMqaLogitsArgs;

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    return Scorer::Supports(args.cache.format, args.q.shape[2], args.q.shape[3], reason);
  }

  static uint64_t ScratchBytes(const Args& args) {
    BumpAllocator counter(nullptr);
    const CheckPagesBody check(args, 1, counter);
    return counter.bytes();
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    BumpAllocator allocator(scratch);
    const CheckPagesBody check(args, Scorer::GroupRows(args.q.shape[2]), allocator);
    launcher.Run(
        CeilDiv(std::max<int64_t>(check.row_count, check.table.runs()), CheckPagesBody::kThreads),
        check);
    const LogitsJob job{
        .q = args.q,
        .weights = args.weights,
        .logits = args.logits,
        .keys = KeySource::Paged(args.cache, check.table.checked, check.table.width),
        .rows = check.rows,
        .max_window = check.max_keys,
    };
    Scorer::Launch(launcher, job);
    if (args.clean) CleanLogits(launcher, job);
  }
};

struct Fp8PagedMqaLogitsKernel : Fp8PagedMqaLogitsWith<PortableScorer> {
  static constexpr char kName[] = "portable.fp8_paged_mqa_logits";
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_PAGED_MQA_LOGITS_H_
