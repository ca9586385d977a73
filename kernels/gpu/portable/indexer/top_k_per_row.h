// TopKPerRow: checks the windows, then selects (top_k.h), in chunks of rows that bound
// the scratch.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_PER_ROW_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_PER_ROW_H_

#include <algorithm>
#include <cstdint>

#include "kernels/abi/ops/indexer.h"
#include "kernels/gpu/portable/indexer/cu_seq_lens.h"
#include "kernels/gpu/portable/indexer/top_k.h"

namespace expertd::portable {

struct CheckTopKRowsBody {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  ExpertdTopKPerRowArgs args;
  int64_t max_length;
  const int32_t* starts;  // cu_seq_lens, checked
  ScoredRow* rows;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int32_t row = wave.block() * kThreads + wave.thread();
    if (row >= args.logits.shape[0]) return;
    ScoredRow checked = Window(wave, row);
    checked.request = row / static_cast<int32_t>(args.next_n);
    if (Present(args.cu_seq_lens)) {
      const int32_t requests = args.cu_seq_lens.shape[0] - 1;
      checked.request = RequestOfRow(starts, requests, row);
      if (row >= starts[requests]) {
        checked = {};
        Report(wave, args.status,
               {EXPERTD_INDEX_CU_SEQ_LENS, requests,
                LoadIndex(args.cu_seq_lens.data, EXPERTD_I32, requests)});
      }
    }
    rows[row] = checked;
  }

  template <typename Wave>
  EXPERTD_DEVICE ScoredRow Window(const Wave& wave, int32_t row) const {
    const int64_t width = args.logits.shape[1];
    const int64_t start =
        Present(args.row_starts) ? LoadIndex(args.row_starts.data, EXPERTD_I32, row) : 0;
    BadIndex limit{EXPERTD_INDEX_ROW_ENDS, row};
    int64_t length;
    if (Present(args.row_ends)) {
      limit.value = LoadIndex(args.row_ends.data, EXPERTD_I32, row);
      length = limit.value - start;
    } else {
      const int32_t n = args.next_n, request = row / n, i = row % n;
      const bool flat = args.seq_lens.rank == 1;
      limit = {EXPERTD_INDEX_SEQ_LENS, flat ? request : row,
               LoadIndex(args.seq_lens.data, EXPERTD_I32,
                         flat ? request : request * args.seq_lens.strides[0] + i)};
      length = limit.value - (flat ? n - 1 - i : 0);
    }
    if (start < 0 || start > width) {
      Report(wave, args.status, {EXPERTD_INDEX_ROW_STARTS, row, start});
    } else if (start + length > width || length > max_length) {
      Report(wave, args.status, limit);
    } else if (length > 0) {
      return {static_cast<int32_t>(start), static_cast<int32_t>(start + length)};
    }
    return {};
  }
};

struct TopKPerRowKernel {
  using Args = ExpertdTopKPerRowArgs;
  static constexpr char kName[] = "portable.top_k_per_row";

  static int64_t MaxLength(const Args& args) {
    if (!Present(args.block_table)) return args.logits.shape[1];
    return std::min(args.logits.shape[1], args.block_table.shape[1] * args.block_size);
  }

  // The two buffers of rounds hold a row's survivors and about half as many, 8 bytes each.
  static int64_t ChunkRows(const Args& args) {
    constexpr int64_t kScratchBytes = 256 << 20;
    const int64_t row_bytes = 12 * int64_t{Survivors(MaxLength(args), args.indices.shape[1])} + 1;
    return MaxLength(args) <= kTopKSegment
               ? args.logits.shape[0]
               : std::min(kScratchBytes / row_bytes, args.logits.shape[0]);
  }

  struct Space {
    Space(const Args& args, BumpAllocator& scratch)
        : rows(scratch.Take<ScoredRow>(args.logits.shape[0])),
          starts(scratch.Take<int32_t>(args.cu_seq_lens.shape[0])),
          rounds(ChunkRows(args), MaxLength(args), args.indices.shape[1], scratch) {}

    ScoredRow* rows;
    int32_t* starts;
    TopKSpace rounds;
  };

  static uint64_t ScratchBytes(const Args& args) {
    BumpAllocator counter(nullptr);
    const Space space(args, counter);
    return counter.bytes();
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    BumpAllocator allocator(scratch);
    const Space space(args, allocator);
    const int64_t rows = args.logits.shape[0];
    if (Present(args.cu_seq_lens)) {
      launcher.Run(1, CheckCuSeqLens{args.cu_seq_lens, rows, rows, args.status, space.starts});
    }
    launcher.Run(CeilDiv(rows, CheckTopKRowsBody::kThreads),
                 CheckTopKRowsBody{args, MaxLength(args), space.starts, space.rows});
    for (int64_t first = 0; first < rows; first += ChunkRows(args)) {
      const int64_t count = std::min(ChunkRows(args), rows - first);
      const TopKOutput output{
          .indices = RowsOf(args.indices, first, count),
          .raw_indices = RowsOf(args.raw_indices, first, count),
          .offsets = static_cast<const int32_t*>(RowsOf(args.index_offsets, first, count).data),
          .first_row = first,
          .table = static_cast<const int32_t*>(args.block_table.data),
          .table_stride = args.block_table.strides[0],
          .table_width = args.block_table.shape[1],
          .block_size = static_cast<int32_t>(args.block_size),
          .status = args.status,
      };
      TopK(launcher, RowsOf(args.logits, first, count), space.rows + first, output, space.rounds);
    }
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_PER_ROW_H_
