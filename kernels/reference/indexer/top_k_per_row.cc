#include "kernels/reference/indexer/indexer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/ops/limits.h"
#include "kernels/ops/tensor.h"
#include "kernels/reference/indexer/indexer_cache.h"

namespace expertd::ops {
namespace {

// Empty if it is reported.
absl::Span<const float> Window(const ExpertdTopKPerRowArgs& args, int64_t r) {
  const int64_t start = Present(args.row_starts) ? LoadInt(args.row_starts, {r}) : 0;
  if (start < 0 || start > args.logits.shape[1]) {
    Report(args.status, {EXPERTD_INDEX_ROW_STARTS, r, start});
    return {};
  }
  const auto* const first = static_cast<const float*>(Address(args.logits, {r, start}));
  int64_t most = args.logits.shape[1] - start;
  if (Present(args.block_table)) most = std::min(most, args.block_table.shape[1] * args.block_size);
  if (Present(args.seq_lens)) {
    return absl::MakeSpan(first, RowLength(args.seq_lens, args.next_n, r, most, args.status));
  }
  const int64_t end = LoadInt(args.row_ends, {r});
  if (end - start <= most) return absl::MakeSpan(first, std::max<int64_t>(end - start, 0));
  Report(args.status, {EXPERTD_INDEX_ROW_ENDS, r, end});
  return {};
}

int64_t Translate(const ExpertdTopKPerRowArgs& args, int64_t r, int64_t request, int64_t x) {
  if (Present(args.index_offsets)) {
    const int64_t offset = LoadInt(args.index_offsets, {r});
    if (x + offset <= INT32_MAX) return x + offset;
    Report(args.status, {EXPERTD_INDEX_INDEX_OFFSETS, r, offset});
    return -1;
  }
  if (!Present(args.block_table)) return x;
  const Paging paging = {args.block_table, args.block_size, kMaxCacheSlots / args.block_size,
                         args.status};
  return paging.Slot(request, x).value_or(-1);
}

}  // namespace

std::vector<int64_t> Winners(absl::Span<const float> window, int64_t k) {
  std::vector<int64_t> places(window.size());
  std::iota(places.begin(), places.end(), 0);
  if (std::ssize(places) > k) {
    const auto precedes = [&](int64_t a, int64_t b) {
      if (std::isnan(window[a]) != std::isnan(window[b])) return std::isnan(window[b]);
      return window[a] > window[b] || (!(window[a] < window[b]) && a < b);
    };
    std::ranges::nth_element(places, places.begin() + k, precedes);
    places.resize(k);
    std::ranges::sort(places);
  }
  places.resize(k, -1);
  return places;
}

void Reference(const ExpertdTopKPerRowArgs& args) {
  const int64_t rows = args.logits.shape[0];
  const int64_t k = args.indices.shape[1];
  const bool ragged = Present(args.cu_seq_lens);
  if (ragged && !Rises(args.cu_seq_lens, {.total = rows, .least_total = rows}, args.status)) return;
  int64_t request = 0;
  for (int64_t r = 0; r < rows; ++r) {
    if (!ragged) request = r / args.next_n;
    while (ragged && LoadInt(args.cu_seq_lens, {request + 1}) <= r) ++request;
    const std::vector<int64_t> winners = Winners(Window(args, r), k);
    for (int64_t i = 0; i < k; ++i) {
      StoreInt(args.indices, {r, i}, winners[i] < 0 ? -1 : Translate(args, r, request, winners[i]));
      if (Present(args.raw_indices)) StoreInt(args.raw_indices, {r, i}, winners[i]);
    }
  }
}

}  // namespace expertd::ops
