// IndexerSelect: stores the keys, and then for each chunk of rows that fits the
// scratch budget prepares it, scores it and selects.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_INDEXER_SELECT_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_INDEXER_SELECT_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/abi/ops/indexer.h"
#include "kernels/gpu/portable/base/fp8.h"
#include "kernels/gpu/portable/base/mxfp4.h"
#include "kernels/gpu/portable/indexer/cu_seq_lens.h"
#include "kernels/gpu/portable/indexer/indexer_k_quant_and_cache.h"
#include "kernels/gpu/portable/indexer/logits.h"
#include "kernels/gpu/portable/indexer/select_options.h"
#include "kernels/gpu/portable/indexer/top_k.h"

namespace expertd::portable {

inline bool HasRawQueries(const ExpertdIndexerSelectArgs& args) {
  return ElementBytes(args.q.dtype) > 1;
}

// The bytes of a token's quantised heads; 0 if they are scored as they are.
inline int64_t QuantisedQueryBytes(const ExpertdIndexerSelectArgs& args) {
  if (!HasRawQueries(args) || IsUnquantised(args.cache.format)) return 0;
  return args.q.shape[1] * EXPERTD_KEY_GROUP * ElementBytes(ScoringDType(args.cache.format));
}

// The most that a token has; 0 if keys are selected.
inline int64_t SparseBlocks(const ExpertdIndexerSelectArgs& args) {
  return args.sparse_block_size > 0 ? CeilDiv(args.max_keys, args.sparse_block_size) : 0;
}

inline ExpertdIndexerKQuantAndCacheArgs KeyStoreOf(const ExpertdIndexerSelectArgs& args) {
  return {.k = args.k,
          .slot_mapping = args.slot_mapping,
          .cache = args.cache,
          .status = args.status,
          .ue8m0 = args.ue8m0};
}

// The scratch for chunks of up to `chunk_rows`.
struct SelectSpace {
  SelectSpace(const ExpertdIndexerSelectArgs& args, int64_t chunk_rows, BumpAllocator& scratch)
      : table(args.block_table, args.cache, args.max_keys, scratch),
        starts(scratch.Take<int32_t>(args.cu_seq_lens.shape[0])),
        rows(scratch.Take<ScoredRow>(chunk_rows)),
        q(scratch.Take<uint8_t>(chunk_rows * QuantisedQueryBytes(args))),
        weights(scratch.Take<float>(HasRawQueries(args) ? chunk_rows * args.q.shape[1] : 0)),
        logits_stride(RoundUp(args.max_keys, 32)),
        logits(scratch.Take<float>(chunk_rows * logits_stride)),
        pooled_stride(RoundUp(SparseBlocks(args), 32)),
        pooled(scratch.Take<float>(chunk_rows * pooled_stride)),
        pooled_rows(scratch.Take<ScoredRow>(pooled_stride > 0 ? chunk_rows : 0)),
        top_k(chunk_rows, pooled_stride > 0 ? SparseBlocks(args) : args.max_keys,
              args.indices.shape[1], scratch) {}

  TableCheck table;
  int32_t* starts;  // [B + 1]
  ScoredRow* rows;
  uint8_t* q;      // [rows, H, 128] of the cache's ScoringDType
  float* weights;  // [rows, H]
  int64_t logits_stride;
  float* logits;
  int64_t pooled_stride;
  float* pooled;  // The scores of sparse blocks.
  ScoredRow* pooled_rows;
  TopKSpace top_k;
};

// Four independent jobs in one launch, each with blocks of its own: finding the rows' windows,
// quantising their queries, and for the first chunk checking the table and cu_seq_lens.
struct PrepareSelectBody {
  static constexpr int kThreads = CheckCuSeqLens::kThreads;
  using Local = CheckCuSeqLens::Local;

  ExpertdIndexerSelectArgs args;
  SelectSpace space;
  int32_t first_row, row_count, group_rows;
  int32_t window_blocks, query_blocks, table_blocks;
  float dim_factor, heads_factor;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int64_t index = int64_t{wave.block() - query_blocks} * kThreads + wave.thread();
    if (wave.block() < query_blocks) {
      QuantiseQueries(wave);
    } else if (wave.block() < query_blocks + window_blocks) {
      ScoredRow row = index < row_count ? Window(wave, index) : ScoredRow{.request = -1};
      // A token that sees no more keys than it selects takes them all, so it joins no group.
      const bool ranked = args.sparse_block_size > 0 || row.end > args.indices.shape[1];
      row.group_rows = GroupOf(wave, ranked ? row.request : -1);
      if (!ranked) row.group_rows = 0;
      if (index < row_count) space.rows[index] = row.request < 0 ? ScoredRow{} : row;
    } else if (wave.block() < query_blocks + window_blocks + table_blocks) {
      space.table.CheckRun(wave, index - window_blocks * kThreads, args.status,
                           [&](int64_t request) { return WantedKeys(wave, request); });
    } else {
      CheckCuSeqLens{args.cu_seq_lens, args.q.shape[0], args.q.shape[0], args.status, space.starts}(
          wave, local);
    }
  }

  template <typename Wave>
  EXPERTD_DEVICE void QuantiseQueries(const Wave& wave) const {
    const int64_t heads = args.q.shape[1];
    const GroupLane at = GroupLaneOf<kThreads>(wave, heads);
    const int64_t token = first_row + at.row;
    const bool live = at.row < row_count;
    const int64_t first =
        token * args.q.strides[0] + at.group * args.q.strides[1] + at.lane * kKeyRun;
    const int64_t place = (at.row * heads * kGroupLanes + at.run()) * kKeyRun;
    const bool quantises = live && !IsUnquantised(args.cache.format);
    const FloatRun floats =
        quantises ? LoadRun<Wave>(args.q.data, args.q.dtype, first) : FloatRun{};
    float scale = 1;
    if (IsFp8(args.cache.format)) {
      const QuantisedRun run =
          QuantiseGroup(wave, floats, {args.cache.format, kQueryEpsilon, args.ue8m0 != 0});
      if (live) StoreWords(space.q + place, run.values);
      scale = run.scale;
    } else if (args.cache.format == kMxfp4Keys) {
      const auto run = Mxfp4Run::Quantise(wave, floats);
      if (live) StoreWords(space.q + place * sizeof(uint16_t), run.ToBf16());
    }
    if (!live || at.lane != 0) return;
    const float raw = LoadFloat<Wave>(args.weights.data, args.weights.dtype,
                                      token * args.weights.strides[0] + at.group);
    space.weights[at.row * heads + at.group] = raw * scale * dim_factor * heads_factor;
  }

  // The request's length, or 0 if it is too long.
  template <typename Wave>
  EXPERTD_DEVICE int64_t CheckedLength(const Wave& wave, int64_t request) const {
    const int64_t length = LoadIndex(args.seq_lens.data, EXPERTD_I32, request);
    if (length < (args.max_keys + 1) * args.tokens_per_key) return length;
    Report(wave, args.status, {EXPERTD_INDEX_SEQ_LENS, request, length});
    return 0;
  }

  template <typename Wave>
  EXPERTD_DEVICE int64_t WantedKeys(const Wave& wave, int64_t request) const {
    const void* starts = args.cu_seq_lens.data;
    if (LoadIndex(starts, EXPERTD_I32, request + 1) <= LoadIndex(starts, EXPERTD_I32, request))
      return 0;
    return CheckedLength(wave, request) / args.tokens_per_key;
  }

  // The request is -1 for padding.
  template <typename Wave>
  EXPERTD_DEVICE ScoredRow Window(const Wave& wave, int32_t row) const {
    const int32_t token = first_row + row, requests = args.seq_lens.shape[0];
    // The search stays in range whatever it reads, and another block reports a bad entry.
    const auto* starts = static_cast<const int32_t*>(args.cu_seq_lens.data);
    const int32_t request = RequestOfRow(starts, requests, token);
    const int64_t end = LoadIndex(starts, EXPERTD_I32, request + 1);
    if (token >= end) return {.request = -1};
    const int64_t length = CheckedLength(wave, request);
    int64_t seen = length - (end - 1 - token);
    if (Present(args.row_ends)) {
      seen = LoadIndex(args.row_ends.data, EXPERTD_I32, token);
      if (seen > 0 && seen > LoadIndex(args.seq_lens.data, EXPERTD_I32, request)) {
        Report(wave, args.status, {EXPERTD_INDEX_ROW_ENDS, token, seen});
      }
      if (seen > length) seen = 0;
    }
    return {0, static_cast<int32_t>(seen > 0 ? seen / args.tokens_per_key : 0), request};
  }

  // Groups are cut from the runs of one request among a wave's rows. So every ranked row is in
  // one, and is scored, even if cu_seq_lens is bad or changes.
  template <typename Wave>
  EXPERTD_DEVICE int32_t GroupOf(const Wave& wave, int32_t request) const {
    const int lane = wave.lane();
    const uint64_t firsts =
        wave.Ballot(wave.Shuffle(request, lane > 0 ? lane - 1 : 0) != request) | 1;
    const uint64_t earlier = firsts << (63 - lane) >> (63 - lane), later = firsts >> lane >> 1;
    const int begin =
        earlier >> 32 ? 32 + Wave::HighestBit(earlier >> 32) : Wave::HighestBit(earlier);
    const int end = later != 0 ? lane + Wave::PopCount(later ^ (later - 1)) : Wave::kWidth;
    return GroupLedBy(lane - begin, end - begin, group_rows);
  }
};

template <typename Scorer>
struct IndexerSelectWith {
  using Args = ExpertdIndexerSelectArgs;

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    return Scorer::Supports(args.cache.format, args.q.shape[1], args.q.shape[2], reason);
  }

  static uint64_t BytesFor(const Args& args, int64_t chunk_rows) {
    BumpAllocator counter(nullptr);
    const SelectSpace space(args, chunk_rows, counter);
    return counter.bytes();
  }

  // The most rows that fit the scratch budget, and at least one.
  static int64_t MaxChunkRows(const Args& args) {
    int64_t fits = 1;
    for (int64_t too_many = args.q.shape[0] + 1; too_many - fits > 1;) {
      const int64_t middle = (fits + too_many) / 2;
      (BytesFor(args, middle) <= args.scratch_budget ? fits : too_many) = middle;
    }
    return fits;
  }

  static uint64_t ScratchBytes(const Args& args) {
    return std::max(BytesFor(args, MaxChunkRows(args)),
                    IndexerKQuantAndCacheKernel::ScratchBytes(KeyStoreOf(args)));
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    if (Present(args.k) && args.k.shape[0] > 0) {
      IndexerKQuantAndCacheKernel::Launch(launcher, KeyStoreOf(args), scratch);
    }
    const int64_t tokens = args.q.shape[0], most = MaxChunkRows(args);
    const int64_t chunk_rows = CeilDiv(tokens, CeilDiv(tokens, most));
    BumpAllocator allocator(scratch);
    const SelectSpace space(args, most, allocator);
    for (int64_t first = 0; first < tokens; first += chunk_rows) {
      RunChunk(launcher, args, space, first, std::min(chunk_rows, tokens - first));
    }
  }

  template <typename Launcher>
  static void RunChunk(Launcher& launcher, const Args& args, const SelectSpace& space,
                       int32_t first, int32_t rows) {
    constexpr int kThreads = PrepareSelectBody::kThreads;
    const int64_t heads = args.q.shape[1];
    const bool raw = HasRawQueries(args);
    const PrepareSelectBody prepare{
        .args = args,
        .space = space,
        .first_row = first,
        .row_count = rows,
        .group_rows = Scorer::GroupRows(heads),
        .window_blocks = static_cast<int32_t>(CeilDiv(rows, kThreads)),
        .query_blocks = static_cast<int32_t>(raw ? BlocksForGroups<kThreads>(rows * heads) : 0),
        .table_blocks =
            static_cast<int32_t>(first == 0 ? CeilDiv(space.table.runs(), kThreads) : 0),
        .dim_factor = static_cast<float>(1 / std::sqrt(double{EXPERTD_KEY_GROUP})),
        .heads_factor = static_cast<float>(1 / std::sqrt(static_cast<double>(heads))),
    };
    launcher.Run(prepare.window_blocks + prepare.query_blocks + prepare.table_blocks + (first == 0),
                 prepare);

    const ExpertdTensor quantised{space.q,
                                  ScoringDType(args.cache.format),
                                  3,
                                  {rows, heads, EXPERTD_KEY_GROUP},
                                  {heads * EXPERTD_KEY_GROUP, EXPERTD_KEY_GROUP, 1}};
    const ExpertdTensor folded{space.weights, EXPERTD_F32, 2, {rows, heads}, {heads, 1}};
    const LogitsJob job{
        .q = OneTokenEach(QuantisedQueryBytes(args) > 0 ? quantised : RowsOf(args.q, first, rows)),
        .weights = raw ? folded : RowsOf(args.weights, first, rows),
        .logits = {space.logits, EXPERTD_F32, 2, {rows, args.max_keys}, {space.logits_stride, 1}},
        .keys = KeySource::Paged(args.cache, space.table.checked, space.table.width),
        .rows = space.rows,
        .max_window = args.max_keys,
    };
    Scorer::Launch(launcher, job);
    SelectChunk(launcher, args, space, first, job.logits);
  }

  template <typename Launcher>
  static void SelectChunk(Launcher& launcher, const Args& args, const SelectSpace& space,
                          int32_t first, const ExpertdTensor& scores) {
    const int64_t rows = scores.shape[0];
    if (Present(args.mask)) {
      RunOverRows(launcher, args.max_keys,
                  MaskScoresBody{scores, RowsOf(args.mask, first, rows), space.rows});
    }
    const TopKOutput output{
        .indices = RowsOf(args.indices, first, rows),
        .table = args.translate ? space.table.checked : nullptr,
        .table_stride = space.table.width,
        .block_size = static_cast<int32_t>(space.table.block_size),
    };
    if (args.sparse_block_size == 0) return TopK(launcher, scores, space.rows, output, space.top_k);
    const PoolScoresBody pool{
        .scores = scores,
        .pooled =
            {space.pooled, EXPERTD_F32, 2, {rows, SparseBlocks(args)}, {space.pooled_stride, 1}},
        .rows = space.rows,
        .pooled_rows = space.pooled_rows,
        .size = static_cast<int32_t>(args.sparse_block_size),
        .init_blocks = static_cast<int32_t>(args.init_blocks),
        .local_blocks = static_cast<int32_t>(args.local_blocks),
    };
    RunOverRows(launcher, SparseBlocks(args) * PoolScoresBody::kLanes, pool);
    TopK(launcher, pool.pooled, space.pooled_rows, output, space.top_k);
  }
};

struct IndexerSelectKernel : IndexerSelectWith<PortableScorer> {
  static constexpr char kName[] = "portable.indexer_select";
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_INDEXER_SELECT_H_
