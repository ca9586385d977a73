// The K largest of a long row, in one pass over it.
//
// Values that beat a threshold join a list, in the row's order. Whenever the list has
// room for no more it is cut to its best K, which raises the threshold. A cut costs
// at most 32 counts of the list and frees at least half of it, so the time is linear
// for any values.

#ifndef EXPERTD_KERNELS_CPU_SIMD_INDEXER_TOP_K_H_
#define EXPERTD_KERNELS_CPU_SIMD_INDEXER_TOP_K_H_

#include "kernels/cpu/simd/base/select.h"
#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

class Candidates {
 public:
  explicit Candidates(int k) : k_(k), room_(k + std::max(k, kLeastSpare)) {}

  void Scan(std::span<const float> window) {
    const int64_t length = window.size();
    I32 places = {};
    for (int lane = 0; lane < kLanes; ++lane) places[lane] = lane;
    int size = 0;
    I32 threshold = SplatInt(kTakenKey);
    for (int64_t i = 0; i < length; i += kLanes, places += kLanes) {
      if (size >= room_) {
        threshold = SplatInt(Cut(size));
        size = k_;
      }
      const I32 keys = ToKey(LoadUpTo(length - i, window.data(), EXPERTD_F32, i));
      // A value that only equals the threshold loses to K earlier ones.
      unsigned lanes = LaneBits(keys > threshold);
      if (length - i < kLanes) lanes &= (1U << (length - i)) - 1;
      size = Append(size, keys, places, lanes);
    }
    Cut(size);
  }

  // The K winners' places, ascending.
  const int32_t* places() const { return places_; }

 private:
  static constexpr int kLeastSpare = 256;
  static constexpr int kCapacity = 2 * kMaxSelected + 2 * kLanes;

  // Writes whole vectors at `size`, and returns the new size.
  int Append(int size, I32 keys, I32 places, unsigned lanes) {
    keys = Compress(keys, lanes);
    places = Compress(places, lanes);
    std::memcpy(keys_ + size, &keys, sizeof keys);
    std::memcpy(places_ + size, &places, sizeof places);
    return size + std::popcount(lanes);
  }

  int CountAbove(int size, int32_t key) const {
    I32 counts = {};
#pragma GCC unroll 4
    for (int i = 0; i < size; i += kLanes) counts -= LoadBits<I32>(keys_ + i) > key;
    int count = 0;
    for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
    return count;
  }

  // Keeps the best K, in order, and returns a key that none of them is below.
  int32_t Cut(int size) {
    std::fill_n(keys_ + size, kLanes, kTakenKey);
    // Bisection: at least K keys are `low` or more, and `above`, at most K, exceed `high`.
    int64_t low = floor_;
    int64_t high = std::numeric_limits<int32_t>::max();
    int above = 0;
    while (low < high) {
      const int64_t middle = (low + high) >> 1;
      const int count = CountAbove(size, middle);
      if (count > k_) {
        low = middle + 1;
      } else {
        high = middle;
        above = count;
        if (count == k_) break;
      }
    }
    floor_ = high;
    Keep(size, k_ - above);
    return floor_;
  }

  // Keeps the keys above the floor, and the first `ties` that equal it.
  void Keep(int size, int ties) {
    const I32 floor = SplatInt(floor_);
    for (int i = 0, kept = 0; i < size; i += kLanes) {
      const I32 keys = LoadBits<I32>(keys_ + i);
      unsigned lanes = LaneBits(keys > floor);
      for (unsigned equal = LaneBits(keys == floor); ties > 0 && equal != 0; --ties) {
        lanes |= equal & -equal;
        equal &= equal - 1;
      }
      kept = Append(kept, keys, LoadBits<I32>(places_ + i), lanes);
    }
  }

  const int k_;
  const int room_;
  int32_t floor_ = kDroppedKey;  // No key in the list is below it.
  alignas(I32) int32_t keys_[kCapacity];
  alignas(I32) int32_t places_[kCapacity];
};

inline void TopK(std::span<const float> window, std::span<int32_t> winners) {
  Candidates candidates(winners.size());
  candidates.Scan(window);
  std::copy_n(candidates.places(), winners.size(), winners.data());
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_INDEXER_TOP_K_H_
