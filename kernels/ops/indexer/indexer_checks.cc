#include "kernels/ops/indexer/indexer_checks.h"

#include <algorithm>

#include "absl/algorithm/container.h"

namespace expertd::ops {

int64_t TableKeys(const ExpertdTensor& table, const ExpertdIndexerCache& cache) {
  const auto bounded = [](int64_t size) { return std::clamp<int64_t>(size, 0, kMaxKeys); };
  return bounded(bounded(table.shape[1]) * bounded(cache.blocks.shape[1]));
}

void CheckCache(const ExpertdIndexerCache& cache, Checker& check) {
  const ExpertdTensor& blocks = cache.blocks;
  check.Output("cache", blocks, {EXPERTD_U8}, {kAny, kAny, kAny});
  check.Require(absl::c_linear_search(kFp8s, cache.format), "the cache's format is ",
                DTypeName(cache.format), ", but must be f8_e4m3fn or f8_e4m3fnuz");
  const int64_t block_size = blocks.shape[1];
  const int64_t key_bytes = blocks.shape[2];
  check.Size("cache", block_size, "keys a block", 1, kMaxBlockSize);
  if (!check.ok()) return;
  check.Size("cache", blocks.shape[0] * block_size, "slots", 1, kMaxCacheSlots);
  check.Require(key_bytes % kKeyGroupBytes == 0, "cache has ", key_bytes,
                " bytes a key, but needs a multiple of ", kKeyGroupBytes);
  check.Size("cache", KeySize(cache), "values a key", EXPERTD_KEY_GROUP, kMaxCachedKeySize);
  check.Require(block_size == 1 || blocks.strides[1] == key_bytes, "cache has a stride of ",
                blocks.strides[1], " within a block, but it must be ", key_bytes);
  check.Require(!cache.preshuffled || block_size % 16 == 0, "cache has ", block_size,
                " keys a block, but a preshuffled one needs a multiple of 16");
}

void CheckScoredCache(const ExpertdIndexerCache& cache, Checker& check) {
  CheckCache(cache, check);
  check.Size("cache", KeySize(cache), "values a key", EXPERTD_KEY_GROUP, EXPERTD_KEY_GROUP);
}

void CheckNewKeys(const ExpertdTensor& k, const ExpertdTensor& slot_mapping,
                  const ExpertdIndexerCache& cache, Checker& check) {
  check.Input("k", k, kFloats, {kAny, KeySize(cache)});
  check.TokenRows("k", k);
  check.Input("slot_mapping", slot_mapping, {EXPERTD_I32, EXPERTD_I64}, {k.shape[0]});
}

void CheckBlockTable(const ExpertdTensor& table, int64_t requests, int64_t rows, Checker& check) {
  check.Input("block_table", table, {EXPERTD_I32}, {requests, kAny});
  check.Size("block_table", table.shape[0], "requests", rows > 0 ? 1 : 0, kMaxTokens);
  check.Size("block_table", table.shape[1], "blocks a request", 1, kMaxKeys);
  if (check.ok()) check.Size("block_table", ElementCount(table), "entries", 0, kMaxCacheSlots);
}

void CheckSeqLens(const ExpertdTensor& seq_lens, int64_t requests, int64_t next_n, Checker& check) {
  const int64_t shape[] = {requests, next_n};
  check.Input("seq_lens", seq_lens, {EXPERTD_I32}, Dims(shape, seq_lens.rank > 1 ? 2 : 1));
}

void CheckIndices(const ExpertdTensor& indices, int64_t rows, Checker& check) {
  check.Output("indices", indices, {EXPERTD_I32}, {rows, kAny});
  check.Size("indices", indices.shape[1], "places a row", 1, kMaxSelected);
}

void CheckTopK(int64_t top_k, const ExpertdTensor& indices, Checker& check) {
  check.Range("top_k", top_k, 1, kMaxSelected);
  check.Require(indices.shape[1] == top_k, "indices has shape ", ShapeText(Shape(indices)),
                ", but top_k is ", top_k);
}

}  // namespace expertd::ops
