// The logits without matrix instructions, and the steps that every logits op shares.
//
// A *scorer* is the part of those ops that differs between GPUs:
//
//   static int GroupRows(int64_t heads);   // The most rows that it takes in a group.
//   // `format` is that of the keys, as in a cache.
//   static ExpertdCode Supports(ExpertdDType format, int64_t heads, int64_t dim, ExpertdError*);
//   static void Launch(Launcher& launcher, const LogitsJob& job);

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/abi/base/fp8.h"
#include "kernels/gpu/portable/base/mxfp4.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/indexer/logits_job.h"

namespace expertd::portable {

// A thread scores one key for one row, with a few heads' queries at a time decoded
// in local memory. FP8 keys have a body of their own, and the other formats share one.
template <bool kFp8>
struct LogitsBody {
  static constexpr int kThreads = 128;
  static constexpr int kHeads = 16, kMaxDim = 256;
  struct Local {
    alignas(16) float q[kMaxDim][kHeads];
  };

  LogitsJob job;
  int32_t blocks_per_row;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int32_t row = wave.block() / blocks_per_row;
    const ScoredRow window = job.rows[row];
    for (int32_t first = window.begin + wave.block() % blocks_per_row * kThreads;
         first < window.end; first += blocks_per_row * kThreads) {
      const int32_t key = first + wave.thread();
      const KeySource::Slot slot =
          key < window.end ? job.keys.Find(window.request, key) : KeySource::Slot{-1, 0};
      float score = 0;
      for (int head = 0; head < job.heads(); head += kHeads) {
        wave.Barrier();
        DecodeQueries(wave, row, head, local);
        wave.Barrier();
        if (slot.block >= 0) score = AddHeads<Wave>(score, row, head, slot, local);
      }
      if (slot.block < 0) continue;
      if (kFp8) score *= FloatOfBits(LoadWords<1>(job.keys.ScaleOf(slot)).values[0]);
      job.Scores(row, window)[key] = score;
    }
  }

  template <typename Wave>
  EXPERTD_DEVICE void DecodeQueries(const Wave& wave, int32_t row, int first_head,
                                    Local& local) const {
    const int head = first_head + wave.thread() % kHeads;
    const int64_t first = job.HeadAt(row, head);
    for (int d = wave.thread() / kHeads; d < RoundUp(job.dim(), kKeyRun); d += kThreads / kHeads) {
      float value = 0;
      if (head < job.heads() && d < job.dim()) {
        value = kFp8 ? Fp8ToFloat(static_cast<const uint8_t*>(job.q.data)[first + d], job.q.dtype)
                     : LoadFloat<Wave>(job.q.data, job.q.dtype, first + d);
      }
      local.q[d][head - first_head] = value;
    }
  }

  // Zeros past the `left` values that the key still has.
  EXPERTD_DEVICE static KeyRun LoadRunOf(const uint8_t* from, int left) {
    if (left >= kKeyRun) return LoadWords<kKeyRun / 4>(from);
    KeyRun run = {};
#pragma unroll
    for (int i = 0; i < kKeyRun; ++i) {
      if (i < left) run.values[i / 4] |= uint32_t{from[i]} << (i % 4 * 8);
    }
    return run;
  }

  // The key's values from d on. An FP8 key's scale is left out.
  template <typename Wave>
  EXPERTD_DEVICE FloatRun DecodeKey(KeySource::Slot slot, int d) const {
    const KeyCache& cache = job.keys.cache;
    FloatRun floats;
    if constexpr (kFp8) {
      const KeyRun run = LoadRunOf(job.keys.RunOf(slot, d / kKeyRun), job.dim() - d);
#pragma unroll
      for (int i = 0; i < kKeyRun; ++i) {
        floats.values[i] = Fp8ToFloat(run.values[i / 4] >> (i % 4 * 8) & 0xff, job.q.dtype);
      }
    } else if (cache.format == kMxfp4Keys) {
      const auto run = Mxfp4Run::Load(cache, {slot.block, slot.offset}, d / kKeyRun);
#pragma unroll
      for (int i = 0; i < kKeyRun; ++i) floats.values[i] = run.Value(i);
    } else {
      floats = LoadRun<Wave>(cache.Values({slot.block, slot.offset}), cache.format, d);
    }
    return floats;
  }

  template <typename Wave>
  EXPERTD_DEVICE float AddHeads(float score, int32_t row, int first_head, KeySource::Slot slot,
                                const Local& local) const {
    float dots[kHeads] = {};
    for (int d = 0; d < job.dim(); d += kKeyRun) {
      const FloatRun run = DecodeKey<Wave>(slot, d);
#pragma unroll
      for (int i = 0; i < kKeyRun; ++i) {
#pragma unroll
        for (int h = 0; h < kHeads; ++h) dots[h] = fmaf(local.q[d + i][h], run.values[i], dots[h]);
      }
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (first_head + h >= job.heads()) continue;
      score = fmaf(job.Weights(row)[first_head + h], fmaxf(dots[h], 0), score);
    }
    return score;
  }
};

// Blocks for each of `rows` rows of up to `width` columns: enough to fill the device.
template <typename Launcher>
int32_t BlocksPerRow(const Launcher& launcher, int64_t rows, int64_t width, int threads) {
  return std::clamp<int64_t>(CeilDiv(width, threads), 1,
                             CeilDiv(32 * launcher.compute_units(), rows));
}

struct PortableScorer {
  static int GroupRows(int64_t /*heads*/) { return 1; }

  static ExpertdCode Supports(ExpertdDType /*format*/, int64_t /*heads*/, int64_t /*dim*/,
                              ExpertdError* /*reason*/) {
    return EXPERTD_OK;
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const LogitsJob& job) {
    const int32_t each =
        BlocksPerRow(launcher, job.row_count(), job.max_window, LogitsBody<true>::kThreads);
    const int64_t blocks = int64_t{each} * job.row_count();
    if (IsFp8(job.q.dtype)) return launcher.Run(blocks, LogitsBody<true>{job, each});
    launcher.Run(blocks, LogitsBody<false>{job, each});
  }
};

// Writes -inf to every column outside the windows.
struct CleanLogitsBody {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  LogitsJob job;
  int32_t blocks_per_row;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int32_t row = wave.block() / blocks_per_row, step = blocks_per_row * kThreads;
    const int32_t first = wave.block() % blocks_per_row * kThreads + wave.thread();
    const ScoredRow window = job.rows[row];
    const int32_t shift = job.relative ? window.begin : 0;
    float* const scores = job.Scores(row, window) + shift;
    for (int32_t i = first; i < window.begin - shift; i += step) scores[i] = -INFINITY;
    for (int32_t i = window.end - shift + first; i < job.logits.shape[1]; i += step)
      scores[i] = -INFINITY;
  }
};

template <typename Launcher>
void CleanLogits(Launcher& launcher, const LogitsJob& job) {
  const int32_t each =
      BlocksPerRow(launcher, job.row_count(), job.logits.shape[1], CleanLogitsBody::kThreads);
  launcher.Run(int64_t{each} * job.row_count(), CleanLogitsBody{job, each});
}

// ScoredRow::group_rows for row `index` of the `count` that can share groups.
EXPERTD_DEVICE int32_t GroupLedBy(int32_t index, int32_t count, int32_t group_rows) {
  if (index % group_rows != 0) return 0;
  return count - index < group_rows ? count - index : group_rows;
}

// Checks a block table into scratch. Entries that hold no wanted key, and bad ones, become block
// 0: were their keys skipped, scores would be left to whatever an earlier call put in memory.
struct TableCheck {
  // A thread's entries. An engine's table is as wide as its longest request may be, and mostly
  // unused.
  static constexpr int kRun = 8;

  TableCheck(const ExpertdTensor& table, const ExpertdIndexerCache& cache, int64_t max_keys,
             BumpAllocator& scratch)
      : table(table),
        cache_blocks(cache.blocks.shape[0]),
        block_size(cache.blocks.shape[1]),
        width(std::min(table.shape[1], CeilDiv(max_keys, block_size))),
        checked(scratch.Take<int32_t>(table.shape[0] * width)) {}

  EXPERTD_HOST_DEVICE int64_t runs() const { return table.shape[0] * CeilDiv(width, kRun); }

  // `wanted_keys` maps a request to how many of its keys are read.
  template <typename Wave, typename WantedKeys>
  EXPERTD_DEVICE void CheckRun(const Wave& wave, int64_t run, ExpertdStatusRecord* status,
                               WantedKeys wanted_keys) const {
    if (run >= runs()) return;
    const uint32_t each = CeilDiv(width, kRun);
    const int64_t request = static_cast<uint32_t>(run) / each, first = run - request * each;
    const int64_t wanted = wanted_keys(request);
    int32_t blocks[kRun];  // All are loaded before any is stored, so that the loads overlap.
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int64_t column = first + i * each;
      blocks[i] = column < width && column * block_size < wanted
                      ? LoadIndex(table.data, EXPERTD_I32, request * table.strides[0] + column)
                      : 0;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int64_t column = first + i * each, position = request * table.shape[1] + column;
      const bool bad = blocks[i] < 0 || blocks[i] >= cache_blocks;
      if (bad) Report(wave, status, {EXPERTD_INDEX_BLOCK_TABLE, position, blocks[i]});
      if (column < width) checked[request * width + column] = bad ? 0 : blocks[i];
    }
  }

  ExpertdTensor table;
  int64_t cache_blocks, block_size;
  int64_t width;
  int32_t* checked;  // [requests, width]
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_H_
