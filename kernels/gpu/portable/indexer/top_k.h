// Exact top-k of windows that are already checked, with the winners in ascending order.
//
// A block selects from one segment of a row (top_k_segment.h). A longer row is a
// tournament: every segment's K winners, still in order, form the shorter row of the
// next round, until one segment holds them all.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_H_

#include <algorithm>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/indexer/logits_job.h"
#include "kernels/gpu/portable/indexer/top_k_segment.h"

namespace expertd::portable {

// A segment's length in a tournament, such that each round at least halves a long row.
inline constexpr int kTopKSegment = 2 * kMaxSelected;

// Where winners go, and as what; see ExpertdTopKPerRowArgs.
struct TopKOutput {
  ExpertdTensor indices;      // out [rows, K]
  ExpertdTensor raw_indices;  // out [rows, K], optional
  const int32_t* offsets;     // [rows], or null
  int64_t first_row;          // The call's row that is row 0 here, for reporting an offset.
  const int32_t* table;       // Or null. A row's request and window are within it.
  int64_t table_stride, table_width;
  int32_t block_size;
  ExpertdStatusRecord* status;  // Null if the table's bad entries are already reported.

  EXPERTD_DEVICE bool translates() const { return offsets != nullptr || table != nullptr; }

  template <typename Wave>
  EXPERTD_DEVICE int32_t Translate(const Wave& wave, int32_t row, int32_t request,
                                   uint32_t winner) const {
    if (offsets != nullptr) {
      const int64_t offset = LoadIndex(offsets, EXPERTD_I32, row);
      if (winner + offset <= INT32_MAX) return winner + offset;
      Report(wave, status, {EXPERTD_INDEX_INDEX_OFFSETS, first_row + row, offset});
      return -1;
    }
    const uint32_t column = winner / block_size;
    const int64_t block = LoadIndex(table, EXPERTD_I32, request * table_stride + column);
    if (block >= 0 && (block + 1) * block_size <= int64_t{1} << 31)
      return (block - column) * block_size + winner;
    if (status != nullptr)
      Report(wave, status, {EXPERTD_INDEX_BLOCK_TABLE, request * table_width + column, block});
    return -1;
  }
};

// How many of `length` entries go on to the next round.
EXPERTD_HOST_DEVICE inline int32_t Survivors(int32_t length, int32_t k,
                                             int32_t segment = kTopKSegment) {
  return length / segment * k + (length % segment < k ? length % segment : k);
}

// The entries of a round.
struct TopKRound {
  float* scores;    // [rows, stride]
  int32_t* places;  // [rows, stride], in the window; null in the first round.
  int64_t stride;
};

template <int kSegment>
struct TopKBody {
  static constexpr int kThreads = kSegment / kScoresPerThread;
  static constexpr int kResidentBlocks = 1024 / kThreads;  // One may load while another selects.
  static constexpr int kBatch = 2048 / kThreads;           // Winners that a thread moves at once.
  using Local = SegmentLocal<kThreads>;
  using Batch = int32_t[kBatch];

  const ScoredRow* rows;
  TopKRound from, to;
  TopKOutput output;
  int32_t round;
  int32_t blocks_per_row;  // They take turns at the row's segments.

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int32_t row_count = output.indices.shape[0], k = output.indices.shape[1];
    const int32_t row = wave.block() % row_count;
    int32_t length = rows[row].end - rows[row].begin;
    for (int32_t before = 0; before < round; ++before) {
      if (length <= kSegment) return;
      length = Survivors(length, k, kSegment);
    }
    const int32_t segments = length <= kSegment ? 1 : CeilDiv(length, kSegment);
#pragma unroll 1
    for (int32_t index = wave.block() / row_count; index < segments; index += blocks_per_row)
      Play(wave, local, row, length, index);
  }

  // Selects from one segment of a row that has `length` entries in this round.
  template <typename Wave>
  EXPERTD_DEVICE void Play(const Wave& wave, Local& local, int32_t row, int32_t length,
                           int32_t index) const {
    const int32_t k = output.indices.shape[1], first = index * kSegment;
    const int32_t count = length - first < kSegment ? length - first : kSegment;
    const int64_t at = row * from.stride + (round == 0 ? rows[row].begin : 0) + first;
    if (count > k) {
      Segment<Wave, kThreads>(wave, local, from.scores + at, count).Select(k);
    } else {
      for (int32_t i = wave.thread(); i < count; i += kThreads) local.winners[i] = i;
    }

    // A batch's loads all come before its stores, so that they overlap.
    const int32_t winners = count < k ? count : k;
    for (int32_t base = wave.thread(); base < k; base += kBatch * kThreads) {
      Batch entries, places;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        entries[b] = base + b * kThreads < winners ? local.winners[base + b * kThreads] : -1;
        places[b] = entries[b] < 0 ? -1 : first + entries[b];
      }
      if (round > 0) Gather(from.places + at, entries, places);
      if (length <= kSegment) {
        Finish(wave, row, rows[row].request, base, places);
        continue;
      }
      float scores[kBatch];
      Gather(from.scores + at, entries, scores);
      const int64_t next = row * to.stride + index * k + base;
      Put(scores, to.scores + next, winners - base);
      Put(places, to.places + next, winners - base);
    }
  }

  template <typename T>
  EXPERTD_DEVICE static void Gather(const T* from, const Batch& entries, T (&values)[kBatch]) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) values[b] = entries[b] < 0 ? -1 : from[entries[b]];
  }

  template <typename T>
  EXPERTD_DEVICE static void Put(const T (&values)[kBatch], T* to, int32_t room) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (b * kThreads < room) to[b * kThreads] = values[b];
    }
  }

  template <typename Wave>
  EXPERTD_DEVICE void Finish(const Wave& wave, int32_t row, int32_t request, int32_t base,
                             Batch& places) const {
    const auto put = [&](const ExpertdTensor& tensor) {
      Put(places, static_cast<int32_t*>(tensor.data) + row * tensor.strides[0] + base,
          tensor.shape[1] - base);
    };
    if (Present(output.raw_indices)) put(output.raw_indices);
    if (output.translates()) {
#pragma unroll
      for (int32_t& place : places)
        place = place < 0 ? -1 : output.Translate(wave, row, request, place);
    }
    put(output.indices);
  }
};

// The later rounds' entries, in two buffers that take turns.
struct TopKSpace {
  TopKSpace(int64_t rows, int32_t max_length, int32_t k, BumpAllocator& scratch)
      : max_length(max_length) {
    if (max_length <= 2 * kTopKSegment) max_length = 0;
    for (TopKRound& round : rounds) {
      max_length = max_length > kTopKSegment ? Survivors(max_length, k) : 0;
      round.stride = RoundUp(max_length, 32);
      round.scores = scratch.Take<float>(rows * round.stride);
      round.places = scratch.Take<int32_t>(rows * round.stride);
    }
  }

  int32_t max_length;
  TopKRound rounds[2];
};

template <int kSegment, typename Launcher>
void PlayRounds(Launcher& launcher, TopKBody<kSegment> body, const TopKSpace& space) {
  const int64_t rows = body.output.indices.shape[0];
  // Rows may be far shorter than max_length, and even a block that finds nothing to do takes time.
  const int64_t most =
      CeilDiv(TopKBody<kSegment>::kResidentBlocks * launcher.compute_units(), rows);
  for (int32_t length = space.max_length;; ++body.round) {
    body.to = space.rounds[body.round % 2];
    body.blocks_per_row = std::clamp<int64_t>(CeilDiv(length, kSegment), 1, most);
    launcher.Run(rows * body.blocks_per_row, body);
    if (length <= kSegment) return;
    length = Survivors(length, body.output.indices.shape[1], kSegment);
    body.from = body.to;
  }
}

// `logits` is [rows, any] f32, and no window is longer than the space's max_length.
template <typename Launcher>
void TopK(Launcher& launcher, const ExpertdTensor& logits, const ScoredRow* rows,
          const TopKOutput& output, const TopKSpace& space) {
  constexpr int kWide = 2 * kTopKSegment;
  const TopKRound scores{static_cast<float*>(logits.data), nullptr, logits.strides[0]};
  // Blocks of twice the size save a round. But a few long rows are better spread over small ones,
  // and with many rows two of those keep a compute unit busier.
  const int64_t count = logits.shape[0], units = launcher.compute_units();
  if (space.max_length > kTopKSegment &&
      (space.max_length <= kWide || (count * 8 > units && count <= units))) {
    return PlayRounds<kWide>(launcher, {.rows = rows, .from = scores, .output = output}, space);
  }
  PlayRounds<kTopKSegment>(launcher, {.rows = rows, .from = scores, .output = output}, space);
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_H_
