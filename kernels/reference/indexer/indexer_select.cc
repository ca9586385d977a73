#include "kernels/reference/indexer/indexer_select.h"

#include <algorithm>
#include <cmath>

#include "kernels/abi/base/key_cache.h"
#include "kernels/ops/tensor.h"
#include "kernels/reference/indexer/indexer.h"
#include "kernels/reference/indexer/indexer_cache.h"
#include "kernels/reference/indexer/mxfp4.h"

namespace expertd::ops {
namespace {

Query LoadQuery(const ExpertdIndexerSelectArgs& args, int64_t t) {
  if (IsFp8(args.q.dtype)) return {Select(args.q, t), Select(args.weights, t)};
  const int64_t heads = args.q.shape[1];
  std::vector<float> room(heads * EXPERTD_KEY_GROUP);
  std::vector<float> folded(heads);
  const ExpertdTensor q =
      DenseView(room.data(), ScoringDType(args.cache.format), {heads, EXPERTD_KEY_GROUP});
  const ExpertdTensor weights = DenseView(folded.data(), EXPERTD_F32, {heads});
  QuantizeQuery(args, t, q, weights);
  return {q, weights};
}

float Masked(const ExpertdTensor& mask, int64_t t, int64_t key, float score) {
  if (!Present(mask)) return score;
  if (mask.dtype == EXPERTD_BOOL) return LoadInt(mask, {t, key}) != 0 ? score : -INFINITY;
  return score + LoadFloat(mask, {t, key});
}

std::vector<float> BlockScores(const ExpertdIndexerSelectArgs& args,
                               const std::vector<float>& keys) {
  const int64_t count = CeilDiv(std::ssize(keys), args.sparse_block_size);
  std::vector<float> blocks(count, -INFINITY);
  for (int64_t j = 0; j < std::ssize(keys); ++j) {
    const int64_t b = j / args.sparse_block_size;
    const bool forced = b < args.init_blocks || b >= count - args.local_blocks;
    blocks[b] = forced ? INFINITY : std::fmax(blocks[b], keys[j]);
  }
  return blocks;
}

void StoreWinners(const ExpertdIndexerSelectArgs& args, int64_t t, int64_t request,
                  absl::Span<const float> scores) {
  const Paging paging = Paging::Of(args.cache, args.block_table, args.status);
  int64_t i = 0;
  for (const int64_t x : Winners(scores, args.indices.shape[1])) {
    const bool translated = args.translate && x >= 0;
    StoreInt(args.indices, {t, i++}, translated ? paging.Slot(request, x).value_or(-1) : x);
  }
}

}  // namespace

void QuantizeQuery(const ExpertdIndexerSelectArgs& args, int64_t t, const ExpertdTensor& q,
                   const ExpertdTensor& weights) {
  const Quantizer quantizer = {args.cache.format, 1e-10F, args.ue8m0 != 0};
  const auto a = static_cast<float>(1 / std::sqrt(double{EXPERTD_KEY_GROUP}));
  const auto b = static_cast<float>(1 / std::sqrt(q.shape[0]));
  for (int64_t h = 0; h < q.shape[0]; ++h) {
    Row head = LoadRow(Select(Select(args.q, t), h));
    if (args.cache.format == kMxfp4Keys) {
      uint8_t values[EXPERTD_KEY_GROUP / 2], scales[4];
      EncodeMxfp4(head, values, scales);
      head = DecodeMxfp4(values, scales, EXPERTD_KEY_GROUP);
    }
    float scale = 1;
    if (IsFp8(q.dtype)) {
      scale = quantizer.Quantize(head.data(), EXPERTD_KEY_GROUP,
                                 static_cast<uint8_t*>(Address(q, {h})));
    } else {
      StoreRow(Select(q, h), head);
    }
    StoreFloat(weights, {h}, static_cast<float>(LoadFloat(args.weights, {t, h})) * scale * a * b);
  }
}

void Reference(const ExpertdIndexerSelectArgs& args) { Reference(args, {}); }

void Reference(const ExpertdIndexerSelectArgs& args, TokenSubset tokens) {
  Reference(ExpertdIndexerKQuantAndCacheArgs{.k = args.k,
                                             .slot_mapping = args.slot_mapping,
                                             .cache = args.cache,
                                             .status = args.status,
                                             .ue8m0 = args.ue8m0});
  if (!Rises(args.cu_seq_lens, {args.q.shape[0]}, args.status)) return;
  const Paging paging = Paging::Of(args.cache, args.block_table, args.status);
  const std::vector<int64_t> listed = ListTokens(tokens, args.q.shape[0]);
  for (const int64_t t : listed) StoreWinners(args, t, 0, {});
  for (int64_t b = 0; b < args.seq_lens.shape[0]; ++b) {
    const int64_t length = std::max<int64_t>(LoadInt(args.seq_lens, {b}), 0);
    const int64_t first = LoadInt(args.cu_seq_lens, {b});
    const int64_t end = LoadInt(args.cu_seq_lens, {b + 1});
    const auto seen = [&](int64_t t) {
      const int64_t count =
          Present(args.row_ends) ? LoadInt(args.row_ends, {t}) : length - end + t + 1;
      if (count <= length) return std::max<int64_t>(count, 0) / args.tokens_per_key;
      Report(args.status, {EXPERTD_INDEX_ROW_ENDS, t, count});
      return int64_t{0};
    };
    if (first == end) continue;
    if (length / args.tokens_per_key > args.max_keys) {
      Report(args.status, {EXPERTD_INDEX_SEQ_LENS, b, length});
      continue;
    }
    const std::vector<Key> keys = LoadKeys(args.cache, paging, b, length / args.tokens_per_key);
    for (const int64_t t : listed) {
      if (t < first || t >= end) continue;
      const Query query = LoadQuery(args, t);
      std::vector<float> scores(seen(t));
      for (size_t j = 0; j < scores.size(); ++j) {
        scores[j] = Masked(args.mask, t, j, query.Score(keys[j]));
      }
      StoreWinners(args, t, b, args.sparse_block_size > 0 ? BlockScores(args, scores) : scores);
    }
  }
}

}  // namespace expertd::ops
