// Where a key's bytes lie in the cache of indexer_cache.h, for host and device code.

#ifndef EXPERTD_KERNELS_ABI_BASE_KEY_CACHE_H_
#define EXPERTD_KERNELS_ABI_BASE_KEY_CACHE_H_

#include <cstdint>

#include "kernels/abi/base/fp8.h"
#include "kernels/abi/base/indexer_cache.h"

namespace expertd {

// In every layout, this many values from a multiple of it lie together.
inline constexpr int kKeyRun = 16;

// The cache format of MXFP4 keys, whose bytes hold two values each.
inline constexpr ExpertdDType kMxfp4Keys = EXPERTD_U8;

EXPERTD_INLINE bool IsFp8(ExpertdDType dtype) {
  return dtype == EXPERTD_F8_E4M3FN || dtype == EXPERTD_F8_E4M3FNUZ;
}

// Whether a cache of this format holds keys as they were given.
EXPERTD_INLINE bool IsUnquantised(ExpertdDType format) { return ElementBytes(format) > 1; }

// The bytes of EXPERTD_KEY_GROUP values, without and with their scales.
EXPERTD_INLINE int GroupValueBytes(ExpertdDType format) {
  if (IsUnquantised(format)) return EXPERTD_KEY_GROUP * ElementBytes(format);
  return format == kMxfp4Keys ? EXPERTD_KEY_GROUP / 2 : EXPERTD_KEY_GROUP;
}
EXPERTD_INLINE int GroupBytes(ExpertdDType format) {
  return GroupValueBytes(format) + (IsUnquantised(format) ? 0 : 4);
}

// The dtype of the queries that score keys of this format. MXFP4's values are exact in bf16.
EXPERTD_INLINE ExpertdDType ScoringDType(ExpertdDType format) {
  return format == kMxfp4Keys ? EXPERTD_BF16 : format;
}

struct KeyPlace {
  int64_t block;
  int64_t offset;
};

// The addresses that it gives need not be aligned.
struct KeyCache {
  EXPERTD_INLINE explicit KeyCache(const ExpertdIndexerCache& cache)
      : data(static_cast<uint8_t*>(cache.blocks.data)),
        pitch(cache.blocks.strides[0]),
        blocks(cache.blocks.shape[0]),
        block_size(cache.blocks.shape[1]),
        groups(cache.blocks.shape[2] / GroupBytes(cache.format)),
        format(cache.format),
        value_bytes(groups * GroupValueBytes(format)),
        preshuffled(cache.preshuffled != 0) {}

  EXPERTD_INLINE int64_t dim() const { return groups * EXPERTD_KEY_GROUP; }
  EXPERTD_INLINE int64_t slots() const { return blocks * block_size; }
  EXPERTD_INLINE bool HasBlock(int64_t block) const { return block >= 0 && block < blocks; }
  EXPERTD_INLINE KeyPlace Place(int64_t slot) const {
    return {slot / block_size, slot % block_size};
  }

  // An FP8 key's values from run * kKeyRun on.
  EXPERTD_INLINE uint8_t* Run(const KeyPlace& key, int64_t run) const {
    const uint32_t row = key.offset & (preshuffled ? 15 : 0), run_pitch = preshuffled ? 256 : 16;
    return At(key.block, (key.offset - row) * dim() + row * kKeyRun + run * run_pitch);
  }

  // All of a key's values, unless the cache is preshuffled.
  EXPERTD_INLINE uint8_t* Values(const KeyPlace& key) const {
    return At(key.block, key.offset * value_bytes);
  }

  // The four bytes of a group's scales: one f32 for FP8, and four e8m0 for MXFP4.
  EXPERTD_INLINE uint8_t* Scale(const KeyPlace& key, int64_t group) const {
    return At(key.block, block_size * value_bytes + 4 * (key.offset * groups + group));
  }

  // A block is smaller than 4 GiB, which spares a GPU 64-bit arithmetic within one.
  EXPERTD_INLINE uint8_t* At(int64_t block, uint32_t byte) const {
    return data + block * pitch + byte;
  }

  uint8_t* data;
  int64_t pitch;
  int64_t blocks;
  int64_t block_size;
  int64_t groups;  // Of a key.
  ExpertdDType format;
  int32_t value_bytes;  // Of a key.
  bool preshuffled;
};

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_BASE_KEY_CACHE_H_
