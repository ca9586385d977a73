// A task is a few neighbouring rows of one request by a span of keys. It decodes its
// queries once and each key once, on its own stack.

#include "kernels/cpu/indexer/scorer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/cpu/indexer/conversions.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

constexpr int64_t kTaskKeys = 16 * int64_t{kTileKeys};
constexpr int64_t kMaxTaskRows = 16;
constexpr int64_t kTaskSteps = int64_t{kMaxHeads} * kMaxHeadSize;  // Enough for the largest query.

struct QueryShape {
  QueryShape(const Isa& isa, const Scoring& scoring)
      : operand(scoring.format == EXPERTD_F32 || scoring.format == EXPERTD_F16
                    ? EXPERTD_F32
                    : isa.bf16->plain.operand),
        heads(scoring.q.shape[scoring.q.rank - 2]),
        size(scoring.q.shape[scoring.q.rank - 1]),
        depth(RoundUp(size, 4)),
        head_steps(depth * ElementBytes(operand) / 4) {}

  ExpertdDType operand;  // What is multiplied: f32, or bf16 where that holds the values exactly.
  int64_t heads;
  int64_t size;
  int64_t depth;
  int64_t head_steps;
};

const char* Head(const ExpertdTensor& q, int64_t row, int64_t head) {
  const int64_t n = q.rank == 4 ? q.shape[1] : 1;
  return Row(q, row / n) +
         (row % n * q.strides[1] + head * q.strides[q.rank - 2]) * ElementBytes(q.dtype);
}

void PrepareQuery(const Isa& isa, const Scoring& scoring, int64_t row, uint32_t* steps,
                  float* weights) {
  const QueryShape shape(isa, scoring);
  Convert(isa, {Row(scoring.weights, row), scoring.weights.dtype, shape.heads}, EXPERTD_F32,
          weights);
  const auto size_factor = static_cast<float>(1 / std::sqrt(shape.size));
  const auto heads_factor = static_cast<float>(1 / std::sqrt(shape.heads));
  uint8_t bytes[kMaxHeadSize] = {};
  for (int64_t h = 0; h < shape.heads; ++h) {
    const FloatGroup head = {Head(scoring.q, row, h), scoring.q.dtype, shape.size};
    uint32_t* const operands = steps + h * shape.head_steps;
    float scale = 1;
    if (IsFp8(scoring.format)) {
      if (scoring.raw) {
        scale = isa.quantise(head, {scoring.format, kQueryEpsilon, scoring.ue8m0}, bytes);
      } else {
        std::memcpy(bytes, head.data, shape.size);
      }
      isa.decode(std::span(bytes).first(shape.depth), scoring.format, operands);
    } else if (scoring.raw && scoring.format == kMxfp4Keys) {
      Mxfp4Group::Quantise(head.data, head.dtype).Widen(isa, shape.operand, operands);
    } else {
      Convert(isa, head, shape.operand, operands);
    }
    if (scoring.raw) weights[h] = weights[h] * scale * size_factor * heads_factor;
  }
}

// Rows that share their keys' decoding.
struct RowGroup {
  std::span<const ScoredRow> rows;
  Range keys;  // It covers every row's keys.
  int64_t first_task;
};

void RunTask(const Isa& isa, const Scoring& scoring, const RowGroup& group, int64_t task) {
  const QueryShape shape(isa, scoring);
  const int64_t first_key = group.keys.begin + (task - group.first_task) * kTaskKeys;
  const Range keys = Overlap(group.keys, {first_key, first_key + kTaskKeys});
  uint32_t steps[kTaskSteps];
  float weights[kMaxTaskRows][kMaxHeads];
  TileQuery queries[kMaxTaskRows];
  int64_t count = 0;
  for (const ScoredRow& row : group.rows) {
    if (Overlap(row.keys, keys).size() <= 0) continue;
    uint32_t* const own = steps + count * shape.heads * shape.head_steps;
    PrepareQuery(isa, scoring, row.row, own, weights[count]);
    queries[count] = {own, std::span(weights[count]).first(shape.heads), row.keys,
                      row.logits + row.column};
    ++count;
  }
  KeyTile tile = {.format = IsFp8(scoring.format) ? scoring.format : shape.operand,
                  .depth = shape.depth};
  const auto score = shape.operand == EXPERTD_F32 ? isa.score_f32 : isa.score;
  for (int64_t key = keys.begin; key < keys.end; key += kTileKeys) {
    tile.keys = Overlap(keys, {key, key + kTileKeys});
    scoring.keys.Fill(isa, group.rows.front().request, tile);
    score(tile, std::span(queries).first(count));
  }
}

void Clean(ThreadPool& pool, std::span<const ScoredRow> rows, int64_t width) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  pool.ForEachRow(std::ssize(rows), width * 4, [&](int64_t i) {
    const ScoredRow& row = rows[i];
    std::fill_n(row.logits, row.column, kLowest);
    std::fill(row.logits + row.column + row.keys.size(), row.logits + width, kLowest);
  });
}

}  // namespace

void CachedKeys::Fill(const Isa& isa, int64_t request, KeyTile& tile) const {
  table_.ForEachKey(request, tile.keys, [&](int64_t key, const KeyPlace& place) {
    const int64_t i = key - tile.keys.begin;
    if (IsFp8(cache_.format)) return ReadKey(cache_, place, tile.values[i], &tile.scales[i]);
    tile.scales[i] = 1;
    if (IsUnquantised(cache_.format)) {
      return Convert(isa, {cache_.Values(place), cache_.format, tile.depth}, tile.format,
                     tile.values[i]);
    }
    Mxfp4Group group;
    std::memcpy(group.values, cache_.Values(place), sizeof group.values);
    std::memcpy(group.scales, cache_.Scale(place, 0), sizeof group.scales);
    group.Widen(isa, tile.format, tile.values[i]);
  });
}

void Score(Device& device, const Scoring& scoring, std::span<const ScoredRow> rows) {
  if (scoring.clean_width > 0) Clean(device.pool, rows, scoring.clean_width);
  const QueryShape shape(device.isa, scoring);
  const size_t most_rows = std::min(kMaxTaskRows, kTaskSteps / (shape.heads * shape.head_steps));
  std::array<RowGroup, kMaxScoredRows> groups;
  auto end = groups.begin();
  int64_t tasks = 0;
  while (!rows.empty()) {
    Range keys = rows.front().keys;
    size_t count = 1;
    for (; count < std::min(most_rows, rows.size()); ++count) {
      const ScoredRow& next = rows[count];
      if (next.request != rows.front().request || Overlap(next.keys, keys).size() <= 0) break;
      keys = {std::min(keys.begin, next.keys.begin), std::max(keys.end, next.keys.end)};
    }
    *end++ = {rows.first(count), keys, tasks};
    tasks += CeilDiv(keys.size(), kTaskKeys);
    rows = rows.subspan(count);
  }
  device.pool.ForEach(tasks, [&](int64_t task, int /*thread*/) {
    const auto after =
        std::ranges::upper_bound(groups.begin(), end, task, {}, &RowGroup::first_task);
    RunTask(device.isa, scoring, after[-1], task);
  });
}

}  // namespace expertd::cpu
