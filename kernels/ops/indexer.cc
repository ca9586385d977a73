#include "kernels/ops/indexer.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"

namespace expertd::ops {
namespace {

// Keeps every scale a normal number.
constexpr float kLeastEpsilon = 1e-30F;

void CheckCache(const ExpertdIndexerCache& cache, Checker& check) {
  const ExpertdTensor& blocks = cache.blocks;
  check.Output("cache", blocks, {EXPERTD_U8}, {kAny, kAny, kAny});
  check.Require(IsFp8(cache.format) || cache.format == kMxfp4Keys ||
                    absl::c_linear_search(kFloats, cache.format),
                "the cache's format is ", DTypeName(cache.format),
                ", but must be a float dtype, or u8 for MXFP4");
  check.Require(!cache.preshuffled || IsFp8(cache.format), "the cache's format is ",
                DTypeName(cache.format), ", but only FP8 can be preshuffled");
  const int64_t block_size = blocks.shape[1];
  const int64_t key_bytes = blocks.shape[2];
  check.Size("cache", block_size, "keys a block", 1, kMaxBlockSize);
  if (!check.ok()) return;
  check.Size("cache", blocks.shape[0] * block_size, "slots", 1, kMaxCacheSlots);
  check.Require(key_bytes % GroupBytes(cache.format) == 0, "cache has ", key_bytes,
                " bytes a key, but needs a multiple of ", GroupBytes(cache.format));
  check.Size("cache", KeySize(cache), "values a key", EXPERTD_KEY_GROUP, kMaxCachedKeySize);
  check.Require(block_size == 1 || blocks.strides[1] == key_bytes, "cache has a stride of ",
                blocks.strides[1], " within a block, but it must be ", key_bytes);
  check.Require(!cache.preshuffled || block_size % 16 == 0, "cache has ", block_size,
                " keys a block, but a preshuffled one needs a multiple of 16");
}

// Of a cache whose keys are to be scored.
void CheckScoredCache(const ExpertdIndexerCache& cache, Checker& check) {
  CheckCache(cache, check);
  check.Size("cache", KeySize(cache), "values a key", EXPERTD_KEY_GROUP, EXPERTD_KEY_GROUP);
}

void CheckNewKeys(const ExpertdTensor& k, const ExpertdTensor& slot_mapping,
                  const ExpertdIndexerCache& cache, Checker& check) {
  check.Input("k", k, IsUnquantised(cache.format) ? DTypes(&cache.format, 1) : kFloats,
              {kAny, KeySize(cache)});
  check.TokenRows("k", k);
  check.Input("slot_mapping", slot_mapping, {EXPERTD_I32, EXPERTD_I64}, {k.shape[0]});
}

// `requests` may be kAny. A call that has rows needs a request for them.
void CheckBlockTable(const ExpertdTensor& table, int64_t requests, int64_t rows, Checker& check) {
  check.Input("block_table", table, {EXPERTD_I32}, {requests, kAny});
  check.Size("block_table", table.shape[0], "requests", rows > 0 ? 1 : 0, kMaxTokens);
  check.Size("block_table", table.shape[1], "blocks a request", 1, kMaxKeys);
  if (check.ok()) check.Size("block_table", ElementCount(table), "entries", 0, kMaxCacheSlots);
}

// Of the rows of `requests` requests with `next_n` tokens each.
void CheckSeqLens(const ExpertdTensor& seq_lens, int64_t requests, int64_t next_n, Checker& check) {
  const int64_t shape[] = {requests, next_n};
  check.Input("seq_lens", seq_lens, {EXPERTD_I32}, Dims(shape, seq_lens.rank > 1 ? 2 : 1));
}

void CheckIndices(const ExpertdTensor& indices, int64_t rows, Checker& check) {
  check.Output("indices", indices, {EXPERTD_I32}, {rows, kAny});
  check.Size("indices", indices.shape[1], "places a row", 1, kMaxSelected);
}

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

void CheckQueries(const ExpertdIndexerSelectArgs& args, Checker& check) {
  const ExpertdTensor& q = args.q;
  const ExpertdDType dtypes[] = {EXPERTD_BF16, EXPERTD_F16, args.cache.format};
  DTypes accepted = dtypes;
  if (IsUnquantised(args.cache.format)) accepted.remove_prefix(2);
  if (args.cache.format == kMxfp4Keys) accepted.remove_suffix(1);
  check.Input("q", q, accepted, {kAny, kAny, EXPERTD_KEY_GROUP});
  check.Size("q", q.shape[0], "tokens", 0, kMaxTokens);
  check.Size("q", q.shape[1], "heads", 1, kMaxHeads);
  const ExpertdDType weights[] = {EXPERTD_F32, q.dtype};
  check.Input("weights", args.weights, DTypes(weights, ElementBytes(q.dtype) == 2 ? 2 : 1),
              {q.shape[0], q.shape[1]});
}

void CheckSparseBlocks(const ExpertdIndexerSelectArgs& args, Checker& check) {
  check.Range("sparse_block_size", args.sparse_block_size, 0, kMaxBlockSize);
  check.Range("init_blocks", args.init_blocks, 0, kMaxSelected);
  check.Range("local_blocks", args.local_blocks, 0, kMaxSelected);
  if (args.sparse_block_size == 0) {
    return check.Require(args.init_blocks == 0 && args.local_blocks == 0,
                         "init_blocks and local_blocks need a sparse_block_size");
  }
  check.Require(!args.translate, "translate cannot go with a sparse_block_size");
}

std::string CacheLimit(const ExpertdIndexerCache& cache, ExpertdIndexTensor tensor) {
  const int64_t blocks = cache.blocks.shape[0];
  if (tensor == EXPERTD_INDEX_BLOCK_TABLE) return absl::StrCat("the cache has ", blocks, " blocks");
  return absl::StrCat("the cache has ", blocks * cache.blocks.shape[1], " slots");
}

std::string WindowLimit(const ExpertdTensor& logits, const ExpertdTensor& table,
                        int64_t block_size) {
  std::string limit = absl::StrCat("logits has ", logits.shape[1], " columns");
  const int64_t keys = Present(table) ? table.shape[1] * block_size : logits.shape[1];
  if (keys >= logits.shape[1]) return limit;
  return absl::StrCat(limit, " and a row of block_table holds ", keys, " keys");
}

}  // namespace

int64_t TableKeys(const ExpertdTensor& table, const ExpertdIndexerCache& cache) {
  const auto bounded = [](int64_t size) { return std::clamp<int64_t>(size, 0, kMaxKeys); };
  return bounded(bounded(table.shape[1]) * bounded(cache.blocks.shape[1]));
}

int64_t DefaultMaxKeys(const ExpertdIndexerSelectArgs& args) {
  return Present(args.mask) ? args.mask.shape[1] : TableKeys(args.block_table, args.cache);
}

void CheckTopK(int64_t top_k, const ExpertdTensor& indices, Checker& check) {
  check.Range("top_k", top_k, 1, kMaxSelected);
  check.Require(indices.shape[1] == top_k, "indices has shape ", ShapeText(Shape(indices)),
                ", but top_k is ", top_k);
}

int64_t KeysPerQuery(const Step& step) {
  const Step::Arguments& any = step.arguments();
  if (const auto* args = std::get_if<ExpertdFp8MqaLogitsArgs>(&any)) return args->logits.shape[1];
  if (const auto* args = std::get_if<ExpertdFp8PagedMqaLogitsArgs>(&any))
    return args->logits.shape[1];
  if (const auto* args = std::get_if<ExpertdTopKPerRowArgs>(&any)) return args->logits.shape[1];
  if (const auto* args = std::get_if<ExpertdIndexerSelectArgs>(&any)) return args->max_keys;
  return 0;
}

absl::Status Check(const ExpertdPerTokenGroupQuantArgs& args) {
  Checker check;
  check.Input("x", args.x, kFloats, {kAny, kAny});
  check.TokenRows("x", args.x);
  check.Range("group_size", args.group_size, 1, kMaxQuantGroup);
  check.Finite("epsilon", args.epsilon);
  check.Require(args.epsilon >= kLeastEpsilon, "epsilon is ", args.epsilon,
                ", but must be at least ", kLeastEpsilon);
  if (!check.ok()) return check.status();

  const int64_t columns = args.x.shape[1];
  check.Require(columns % args.group_size == 0, "group_size is ", args.group_size,
                ", which does not divide the ", columns, " columns of x");
  check.Output("values", args.values, kFp8s, Shape(args.x));
  int64_t shape[] = {args.x.shape[0], columns / args.group_size};
  if (args.transposed_scales) std::swap(shape[0], shape[1]);
  check.Output("scales", args.scales, {EXPERTD_F32}, shape);
  return check.status();
}

absl::Status Check(const ExpertdIndexerKQuantAndCacheArgs& args) {
  Checker check;
  CheckCache(args.cache, check);
  CheckNewKeys(args.k, args.slot_mapping, args.cache, check);
  return check.status();
}

std::string IndexLimit(const ExpertdIndexerKQuantAndCacheArgs& args, ExpertdIndexTensor tensor) {
  return CacheLimit(args.cache, tensor);
}

absl::Status Check(const ExpertdGatherIndexerKQuantCacheArgs& args) {
  Checker check;
  CheckCache(args.cache, check);
  check.Require(IsFp8(args.cache.format), "the cache's format is ", DTypeName(args.cache.format),
                ", but only FP8 keys can be gathered");
  const int64_t rows = args.keys.shape[0];
  const int64_t size = KeySize(args.cache);
  CheckBlockTable(args.block_table, kAny, rows, check);
  if (!check.ok()) return check.status();
  check.Input("cu_seq_lens", args.cu_seq_lens, {EXPERTD_I32}, {args.block_table.shape[0] + 1});
  check.Output("keys", args.keys, {args.cache.format, EXPERTD_U8}, {kAny, size});
  check.Size("keys", rows, "rows", 0, kMaxSlots);
  check.Output("key_scales", args.key_scales, {EXPERTD_F32}, {rows, size / EXPERTD_KEY_GROUP});
  return check.status();
}

std::string IndexLimit(const ExpertdGatherIndexerKQuantCacheArgs& args, ExpertdIndexTensor tensor) {
  if (tensor != EXPERTD_INDEX_CU_SEQ_LENS) return CacheLimit(args.cache, tensor);
  return absl::StrCat("it must rise from 0 to at most ", args.keys.shape[0], ", by at most ",
                      args.block_table.shape[1] * args.cache.blocks.shape[1], " a request");
}

absl::Status Check(const ExpertdFp8MqaLogitsArgs& args) {
  Checker check;
  const int64_t rows = args.q.shape[0];
  const int64_t keys = args.keys.shape[0];
  check.Input("q", args.q, kFp8s, {kAny, kAny, kAny});
  check.Size("q", rows, "tokens", 0, kMaxTokens);
  check.Size("q", args.q.shape[1], "heads", 1, kMaxHeads);
  check.Size("q", args.q.shape[2], "values a head", 1, kMaxHeadSize);
  check.Input("keys", args.keys, {args.q.dtype}, {kAny, args.q.shape[2]});
  check.Size("keys", keys, "rows", 0, kMaxKeys);
  check.Input("key_scales", args.key_scales, {EXPERTD_F32}, {keys});
  check.Input("weights", args.weights, {EXPERTD_F32}, {rows, args.q.shape[1]});
  check.Input("row_starts", args.row_starts, {EXPERTD_I32}, {rows});
  check.Input("row_ends", args.row_ends, {EXPERTD_I32}, {rows});
  check.Output("logits", args.logits, {EXPERTD_F32}, {rows, args.relative ? kAny : keys});
  check.Size("logits", args.logits.shape[1], "columns", 0, kMaxKeys);
  return check.status();
}

std::string IndexLimit(const ExpertdFp8MqaLogitsArgs& args, ExpertdIndexTensor tensor) {
  std::string limit = absl::StrCat("there are ", args.keys.shape[0], " keys");
  if (!args.relative || tensor == EXPERTD_INDEX_ROW_STARTS) return limit;
  return absl::StrCat(limit, " and a window may span ", args.logits.shape[1]);
}

absl::Status Check(const ExpertdFp8PagedMqaLogitsArgs& args) {
  Checker check;
  const int64_t requests = args.q.shape[0];
  const int64_t next_n = args.q.shape[1];
  CheckScoredCache(args.cache, check);
  check.Input("q", args.q, {ScoringDType(args.cache.format)},
              {kAny, kAny, kAny, EXPERTD_KEY_GROUP});
  check.Size("q", next_n, "tokens a request", 1, kMaxTokens);
  check.Size("q", args.q.shape[2], "heads", 1, kMaxHeads);
  if (!check.ok()) return check.status();

  const int64_t rows = requests * next_n;
  check.Size("q", rows, "tokens", 0, kMaxTokens);
  check.Input("weights", args.weights, {EXPERTD_F32}, {rows, args.q.shape[2]});
  CheckSeqLens(args.seq_lens, requests, next_n, check);
  CheckBlockTable(args.block_table, requests, rows, check);
  check.Output("logits", args.logits, {EXPERTD_F32}, {rows, kAny});
  check.Size("logits", args.logits.shape[1], "columns", 0, kMaxKeys);
  return check.status();
}

std::string IndexLimit(const ExpertdFp8PagedMqaLogitsArgs& args, ExpertdIndexTensor tensor) {
  if (tensor != EXPERTD_INDEX_SEQ_LENS) return CacheLimit(args.cache, tensor);
  return WindowLimit(args.logits, args.block_table, args.cache.blocks.shape[1]);
}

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

std::string IndexLimit(const ExpertdTopKPerRowArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_CU_SEQ_LENS) {
    return absl::StrCat("it must rise from 0 to ", args.logits.shape[0]);
  }
  if (tensor == EXPERTD_INDEX_BLOCK_TABLE) {
    return absl::StrCat("a block must be from 0 to ", kMaxCacheSlots / args.block_size - 1);
  }
  if (tensor == EXPERTD_INDEX_INDEX_OFFSETS) {
    return absl::StrCat("an index plus its offset must be at most ", INT32_MAX);
  }
  if (tensor == EXPERTD_INDEX_ROW_STARTS) return WindowLimit(args.logits, {}, 0);
  const bool shifted = tensor == EXPERTD_INDEX_SEQ_LENS && Present(args.row_starts);
  return absl::StrCat(shifted ? "it counts from row_starts, and " : "",
                      WindowLimit(args.logits, args.block_table, args.block_size));
}

absl::Status Check(const ExpertdIndexerSelectArgs& args) {
  Checker check;
  CheckScoredCache(args.cache, check);
  CheckQueries(args, check);
  const int64_t tokens = args.q.shape[0];
  if (Present(args.k) || Present(args.slot_mapping)) {
    CheckNewKeys(args.k, args.slot_mapping, args.cache, check);
    check.Require(tokens > 0 || args.k.shape[0] == 0, "k has ", args.k.shape[0],
                  " keys, but q has no tokens: store them with IndexerKQuantAndCache");
  }
  CheckBlockTable(args.block_table, kAny, tokens, check);
  if (!check.ok()) return check.status();

  const int64_t requests = args.block_table.shape[0];
  check.Input("cu_seq_lens", args.cu_seq_lens, {EXPERTD_I32}, {requests + 1});
  check.Input("seq_lens", args.seq_lens, {EXPERTD_I32}, {requests});
  check.Range("tokens_per_key", args.tokens_per_key, 1, kMaxTokens);
  check.Range("max_keys", args.max_keys, 1, TableKeys(args.block_table, args.cache));
  check.OptionalInput("row_ends", args.row_ends, {EXPERTD_I32}, {tokens});
  check.OptionalInput("mask", args.mask, {EXPERTD_BOOL, EXPERTD_F32, EXPERTD_F16, EXPERTD_BF16},
                      {tokens, args.max_keys});
  CheckSparseBlocks(args, check);
  CheckIndices(args.indices, tokens, check);
  return check.status();
}

std::string IndexLimit(const ExpertdIndexerSelectArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_CU_SEQ_LENS) {
    return absl::StrCat("it must rise from 0 to at most ", args.q.shape[0]);
  }
  if (tensor == EXPERTD_INDEX_ROW_ENDS) return "it must not pass its request's entry in seq_lens";
  if (tensor != EXPERTD_INDEX_SEQ_LENS) return CacheLimit(args.cache, tensor);
  return absl::StrCat("a request may have ", (args.max_keys + 1) * args.tokens_per_key - 1,
                      " tokens");
}

}  // namespace expertd::ops
