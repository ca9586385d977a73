#include "kernels/reference/indexer/indexer_cache.h"

#include <algorithm>
#include <cstring>

#include "kernels/ops/indexer.h"
#include "kernels/reference/indexer/mxfp4.h"

namespace expertd::ops {
namespace {

uint8_t* Block(const ExpertdIndexerCache& cache, int64_t slot) {
  return static_cast<uint8_t*>(Address(cache.blocks, {slot / cache.blocks.shape[1]}));
}

// Of one key, without its scales.
int64_t ValueBytes(const ExpertdIndexerCache& cache) {
  if (cache.format == kMxfp4Keys) return KeySize(cache) / 2;
  return KeySize(cache) * ElementBytes(cache.format);
}

Key LoadKey(const ExpertdIndexerCache& cache, int64_t slot) {
  const uint8_t* const values = ValueAddress(cache, slot, 0);
  if (cache.format == kMxfp4Keys) {
    return {DecodeMxfp4(values, ScalesAddress(cache, slot), EXPERTD_KEY_GROUP), 1};
  }
  if (IsUnquantised(cache.format)) {
    float aligned[EXPERTD_KEY_GROUP];
    std::memcpy(aligned, values, ValueBytes(cache));
    return {LoadRow(DenseView(aligned, cache.format, {EXPERTD_KEY_GROUP})), 1};
  }
  Row row(EXPERTD_KEY_GROUP);
  for (int64_t d = 0; d < EXPERTD_KEY_GROUP; ++d) {
    row[d] = DecodeFp8(cache.format, *ValueAddress(cache, slot, d));
  }
  float scale = 0;
  std::memcpy(&scale, ScalesAddress(cache, slot), sizeof scale);
  return {row, scale};
}

}  // namespace

uint8_t* ValueAddress(const ExpertdIndexerCache& cache, int64_t slot, int64_t d) {
  const int64_t o = slot % cache.blocks.shape[1];
  const int64_t size = ValueBytes(cache);
  if (!cache.preshuffled) return Block(cache, slot) + o * size + d;
  return Block(cache, slot) + o / 16 * 16 * size + d / 16 * 256 + o % 16 * 16 + d % 16;
}

uint8_t* ScalesAddress(const ExpertdIndexerCache& cache, int64_t slot) {
  const int64_t block_size = cache.blocks.shape[1];
  const int64_t groups = KeySize(cache) / EXPERTD_KEY_GROUP;
  return Block(cache, slot) + block_size * ValueBytes(cache) + slot % block_size * 4 * groups;
}

Paging Paging::Of(const ExpertdIndexerCache& cache, const ExpertdTensor& table,
                  ExpertdStatusRecord* status) {
  return {table, cache.blocks.shape[1], cache.blocks.shape[0], status};
}

std::optional<int64_t> Paging::Slot(int64_t request, int64_t key) const {
  const int64_t block = LoadInt(table, {request, key / block_size});
  if (block >= 0 && block < blocks) return block * block_size + key % block_size;
  Report(status, {EXPERTD_INDEX_BLOCK_TABLE, request * table.shape[1] + key / block_size, block});
  return std::nullopt;
}

std::vector<Key> LoadKeys(const ExpertdIndexerCache& cache, const Paging& paging, int64_t request,
                          int64_t count) {
  std::vector<Key> keys(count, {Row(EXPERTD_KEY_GROUP), 0});
  for (int64_t j = 0; j < count; ++j) {
    if (const std::optional<int64_t> slot = paging.Slot(request, j))
      keys[j] = LoadKey(cache, *slot);
  }
  return keys;
}

int64_t RowLength(const ExpertdTensor& seq_lens, int64_t next_n, int64_t row, int64_t most,
                  ExpertdStatusRecord* status) {
  const bool own = seq_lens.rank == 2;
  const int64_t request = row / next_n;
  const int64_t i = row % next_n;
  const int64_t given = own ? LoadInt(seq_lens, {request, i}) : LoadInt(seq_lens, {request});
  const int64_t length = std::max<int64_t>(own ? given : given - next_n + i + 1, 0);
  if (length <= most) return length;
  Report(status, {EXPERTD_INDEX_SEQ_LENS, own ? row : request, given});
  return 0;
}

bool Rises(const ExpertdTensor& cu_seq_lens, const PrefixSumLimits& limits,
           ExpertdStatusRecord* status) {
  int64_t before = 0;
  for (int64_t b = 0; b < cu_seq_lens.shape[0]; ++b) {
    const int64_t sum = LoadInt(cu_seq_lens, {b});
    const bool short_of_total = b + 1 == cu_seq_lens.shape[0] && sum < limits.least_total;
    if (sum < before || sum - before > (b == 0 ? 0 : limits.step) || sum > limits.total ||
        short_of_total) {
      Report(status, {EXPERTD_INDEX_CU_SEQ_LENS, b, sum});
      return false;
    }
    before = sum;
  }
  return true;
}

}  // namespace expertd::ops
