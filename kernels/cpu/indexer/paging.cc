#include "kernels/cpu/indexer/paging.h"

#include <cstring>

#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {

int64_t BlockTable::Block(int64_t request, int64_t page) const {
  const int64_t block = IndexAt(entries, request, page);
  if (block >= 0 && block < blocks) return block;
  Report(status, {EXPERTD_INDEX_BLOCK_TABLE, request * entries.shape[1] + page, block});
  return -1;
}

void BlockTable::Translate(int64_t request, std::span<int32_t> keys) const {
  int64_t page = -1;
  int64_t block = -1;
  for (int32_t& key : keys) {
    if (key >= (page + 1) * block_size) {
      page = key / block_size;
      block = Block(request, page);
    }
    key = block < 0 ? -1 : key + (block - page) * block_size;
  }
}

void ReadKey(const KeyCache& cache, const KeyPlace& key, uint8_t* values, float* scales) {
  if (cache.preshuffled) {
    for (int64_t run = 0; run < cache.dim() / kKeyRun; ++run) {
      std::memcpy(values + run * kKeyRun, cache.Run(key, run), kKeyRun);
    }
  } else {
    std::memcpy(values, cache.Run(key, 0), cache.dim());
  }
  std::memcpy(scales, cache.Scale(key, 0), cache.groups * sizeof(float));
}

bool CopyStarts(const ExpertdTensor& cu_seq_lens, const StartLimits& limits,
                ExpertdStatusRecord* status, int32_t* starts) {
  const int64_t last = cu_seq_lens.shape[0] - 1;
  for (int64_t i = 0, before = 0; i <= last; ++i) {
    const int64_t start = IndexAt(cu_seq_lens, i);
    const int64_t least = limits.cover_rows && i == last ? limits.rows : before;
    const int64_t most = i == 0 ? 0 : std::min(limits.rows, before + limits.max_length);
    if (start < least || start > most) {
      Report(status, {EXPERTD_INDEX_CU_SEQ_LENS, i, start});
      return false;
    }
    starts[i] = before = start;
  }
  return true;
}

int64_t RowLength(const ExpertdTensor& seq_lens, int64_t next_n, int64_t row, int64_t most,
                  ExpertdStatusRecord* status) {
  const bool per_row = seq_lens.rank == 2;
  const int64_t request = row / next_n;
  const int64_t token = row % next_n;
  const int64_t value = per_row ? IndexAt(seq_lens, request, token) : IndexAt(seq_lens, request);
  const int64_t length = per_row ? value : value - (next_n - 1 - token);
  if (length <= most) return std::max<int64_t>(length, 0);
  Report(status, {EXPERTD_INDEX_SEQ_LENS, per_row ? row : request, value});
  return 0;
}

}  // namespace expertd::cpu
