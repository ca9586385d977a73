#include <algorithm>
#include <span>

#include "kernels/cpu/indexer/paging.h"
#include "kernels/cpu/indexer/winners.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

// The row's window. A bad one is reported, and is empty.
std::span<const float> Window(const ExpertdTopKPerRowArgs& args, int64_t row) {
  const std::span values(Row<const float>(args.logits, row), args.logits.shape[1]);
  const int64_t start = Present(args.row_starts) ? IndexAt(args.row_starts, row) : 0;
  if (start < 0 || start > std::ssize(values)) {
    Report(args.status, {EXPERTD_INDEX_ROW_STARTS, row, start});
    return {};
  }
  int64_t most = std::ssize(values) - start;
  if (Present(args.block_table)) most = std::min(most, args.block_table.shape[1] * args.block_size);
  if (Present(args.seq_lens)) {
    return values.subspan(start, RowLength(args.seq_lens, args.next_n, row, most, args.status));
  }
  const int64_t end = IndexAt(args.row_ends, row);
  if (end > start + most) {
    Report(args.status, {EXPERTD_INDEX_ROW_ENDS, row, end});
    return {};
  }
  return values.subspan(start, std::max(start, end) - start);
}

void SelectRow(const Isa& isa, const ExpertdTopKPerRowArgs& args, int64_t row, int64_t request) {
  Winners winners(isa, Window(args, row), args.indices.shape[1]);
  if (Present(args.raw_indices)) winners.CopyTo(Row<int32_t>(args.raw_indices, row));
  if (Present(args.index_offsets)) {
    const int64_t offset = IndexAt(args.index_offsets, row);
    const std::span<int32_t> places = winners.places();
    if (!places.empty() && places.back() + offset > INT32_MAX) {
      Report(args.status, {EXPERTD_INDEX_INDEX_OFFSETS, row, offset});
    }
    for (int32_t& place : places) place = static_cast<int32_t>(place + offset);
  } else if (Present(args.block_table)) {
    const int64_t blocks = (int64_t{1} << 31) / args.block_size;
    const BlockTable table = {args.block_table, args.block_size, blocks, args.status};
    table.Translate(request, winners.places());
  }
  winners.CopyTo(Row<int32_t>(args.indices, row));
}

int64_t StartCount(const ExpertdTopKPerRowArgs& args) {
  return Present(args.cu_seq_lens) ? args.cu_seq_lens.shape[0] : 0;
}

}  // namespace

uint64_t ScratchBytes(const Device& /*device*/, const ExpertdTopKPerRowArgs& args) {
  return StartCount(args) * sizeof(int32_t);
}

void Run(Device& device, const ExpertdTopKPerRowArgs& args, void* scratch) {
  const int64_t rows = args.logits.shape[0];
  const std::span starts(static_cast<int32_t*>(scratch), StartCount(args));
  const StartLimits limits = {.rows = rows, .cover_rows = true};
  if (!starts.empty() && !CopyStarts(args.cu_seq_lens, limits, args.status, starts.data())) return;
  const int64_t row_bytes = 4 * (args.logits.shape[1] + args.indices.shape[1]);
  device.pool.ForEachRow(rows, row_bytes, [&](int64_t row) {
    SelectRow(device.isa, args, row,
              starts.empty() ? row / args.next_n : RequestOfRow(starts, row));
  });
}

}  // namespace expertd::cpu
