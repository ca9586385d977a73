// What a logits kernel is given, whichever op it serves: rows whose windows have been
// checked, and keys that are either dense or found through a checked table.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_JOB_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_JOB_H_

#include <cstdint>

#include "kernels/abi/base/indexer_cache.h"
#include "kernels/abi/base/key_cache.h"
#include "kernels/abi/base/support.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/base/words.h"

namespace expertd::portable {

// A *group* is neighbouring rows of one request, which a kernel may score together
// so as to read their keys once.
struct alignas(16) ScoredRow {
  int32_t begin, end;  // The window; begin <= end.
  int32_t request;
  int32_t group_rows;  // The size of the group that this row leads, or 0.
};

using KeyRun = Words<kKeyRun / 4>;

// Dense keys are served as a cache of blocks of one key, with no table.
struct KeySource {
  struct Slot {
    int32_t block;  // Negative where there is no key.
    int32_t offset;
  };

  static KeySource Dense(const ExpertdTensor& keys, const ExpertdTensor& scales) {
    const ExpertdTensor blocks{keys.data, EXPERTD_U8, 3, {keys.shape[0], 1}, {keys.strides[0]}};
    return {.cache = KeyCache({blocks, keys.dtype}),
            .dense_scales = static_cast<const float*>(scales.data),
            .key_pitch = keys.strides[0],
            .regular = RowsAligned(keys, kKeyRun)};
  }

  static KeySource Paged(const ExpertdIndexerCache& cache, const int32_t* table, int64_t width) {
    const KeyCache keys(cache);
    return {.cache = keys,
            .table = table,
            .table_width = width,
            .block_size_inverse = static_cast<uint64_t>(CeilDiv(int64_t{1} << 42, keys.block_size)),
            .key_pitch = keys.preshuffled ? kKeyRun : keys.dim(),
            .regular =
                (reinterpret_cast<uintptr_t>(keys.data) | keys.pitch | keys.block_size) % 16 == 0};
  }

  EXPERTD_DEVICE Slot Find(int32_t request, int32_t key) const {
    if (dense_scales != nullptr) return {key, 0};
    // A division, and exact, since key * block_size is below 2^42.
    const int32_t index = static_cast<uint32_t>(key) * block_size_inverse >> 42;
    return {table[request * table_width + index],
            key - index * static_cast<int32_t>(cache.block_size)};
  }

  EXPERTD_DEVICE const uint8_t* RunOf(Slot slot, int run) const {
    return cache.Run({slot.block, slot.offset}, run);
  }

  EXPERTD_DEVICE const void* ScaleOf(Slot slot) const {
    if (dense_scales != nullptr) return dense_scales + slot.block;
    return cache.Scale({slot.block, slot.offset}, 0);
  }

  KeyCache cache;
  const float* dense_scales;
  const int32_t* table;  // [requests, table_width]
  int64_t table_width;
  uint64_t block_size_inverse;  // 2^42 / block_size, rounded up.
  int64_t key_pitch;
  // FP8 runs are aligned, and those of 16 keys from a multiple of 16 on are `key_pitch` apart.
  bool regular;
};

struct LogitsJob {
  ExpertdTensor q;        // [rows / n, n, H, D] of the keys' ScoringDType
  ExpertdTensor weights;  // [rows, H] f32
  ExpertdTensor logits;   // out [rows, any] f32, written within the windows
  KeySource keys;
  const ScoredRow* rows;
  int64_t max_window;
  bool relative;

  EXPERTD_HOST_DEVICE int32_t row_count() const { return logits.shape[0]; }
  EXPERTD_HOST_DEVICE int32_t heads() const { return q.shape[2]; }
  EXPERTD_HOST_DEVICE int32_t dim() const { return q.shape[3]; }

  // The element of q at which a head starts.
  EXPERTD_DEVICE int64_t HeadAt(uint32_t row, int head) const {
    const uint32_t n = q.shape[1];
    return row / n * q.strides[0] + row % n * q.strides[1] + head * q.strides[2];
  }
  // Of an FP8 q.
  EXPERTD_DEVICE const uint8_t* Query(uint32_t row, int head) const {
    return static_cast<const uint8_t*>(q.data) + HeadAt(row, head);
  }
  // The distance between the queries of one group.
  EXPERTD_DEVICE int64_t RowPitch() const { return q.strides[q.shape[1] == 1 ? 0 : 1]; }
  EXPERTD_DEVICE const float* Weights(int32_t row) const {
    return static_cast<const float*>(weights.data) + row * weights.strides[0];
  }
  // Indexed by key.
  EXPERTD_DEVICE float* Scores(int32_t row, const ScoredRow& window) const {
    return static_cast<float*>(logits.data) + row * logits.strides[0] -
           (relative ? window.begin : 0);
  }
};

// q [rows, H, D] as LogitsJob takes it.
inline ExpertdTensor OneTokenEach(const ExpertdTensor& q) {
  return {q.data,
          q.dtype,
          4,
          {q.shape[0], 1, q.shape[1], q.shape[2]},
          {q.strides[0], 0, q.strides[1], 1}};
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_JOB_H_
