// A stable counting sort of slots into buckets.
//
// Each block ranks a contiguous share of the slots among its own, and leaves its
// count for every bucket. Then each block sums those counts for itself and places
// its share. That is two launches, or one for few slots, and no atomics, so the
// order is the same every time.
//
// The sort is driven by a trivially copyable *job*:
//
//   // A bucket, or -1 to drop the slot. Called once a slot, so it is where a
//   // client's indices are read and range-checked. Lanes diverge here.
//   int32_t Bucket(const Wave& wave, int32_t slot) const;
//   // Called once a slot, after every Bucket; `row` is -1 for a dropped one.
//   void Place(int32_t slot, int32_t row) const;
//   // Called by all threads of one block, with each bucket's first row and then
//   // the end: [buckets + 1], in local memory.
//   void Finish(const Wave& wave, const int32_t* offsets, ScanLocal& scan) const;

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_SORT_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_SORT_H_

#include <algorithm>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/portable/base/scan.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

inline constexpr int kSortThreads = 256;
// Local and non-local experts, and one bucket for invalid ids.
inline constexpr int kMaxSortBuckets = 2 * 4096 + 1;

using ScanLocal = ScanTotals<kSortThreads>;

struct SortShape {
  int32_t slots;    // At least 1.
  int32_t buckets;  // At most kMaxSortBuckets.
  int32_t pad = 1;  // Each bucket's rows are rounded up to a multiple of this.
};

// The sort's scratch.
struct SortSpace {
  struct Ranked {
    int32_t bucket;
    int32_t rank;  // Its place among the block's slots of that bucket.
  };

  SortSpace(const SortShape& shape, BumpAllocator& scratch) {
    // A lone block saves a launch; past its limit, smaller shares finish sooner.
    constexpr int kLoneBlockSlots = 768, kShareSlots = 256, kMaxBlocks = 128;
    blocks = shape.slots <= kLoneBlockSlots
                 ? 1
                 : std::min<int64_t>(CeilDiv(shape.slots, kShareSlots), kMaxBlocks);
    share = CeilDiv(shape.slots, blocks);
    ranked = scratch.Take<Ranked>(shape.slots);
    counts = scratch.Take<int32_t>(int64_t{blocks} * shape.buckets);
  }

  int32_t blocks;
  int32_t share;    // Slots a block.
  Ranked* ranked;   // [slots]
  int32_t* counts;  // [blocks, buckets]
};

template <typename Job>
struct SortBody {
  static constexpr int kThreads = kSortThreads;
  struct Local {
    int32_t tally[kMaxSortBuckets + 1];
    ScanLocal scan;
  };

  Job job;
  SortShape shape;
  SortSpace space;
  bool rank;
  bool place;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int32_t begin = wave.block() * space.share;
    const int32_t end = begin + space.share < shape.slots ? begin + space.share : shape.slots;
    if (rank) Rank(wave, local, begin, end);
    if (!place) return;

    ComputeOffsets(wave, local);
    for (int32_t slot = begin + wave.thread(); slot < end; slot += kThreads) {
      const SortSpace::Ranked ranked = space.ranked[slot];
      job.Place(slot, ranked.bucket < 0 ? -1 : local.tally[ranked.bucket] + ranked.rank);
    }
    // No block precedes the first, so its offsets are the buckets' own.
    if (wave.block() == 0) job.Finish(wave, local.tally, local.scan);
  }

  // The lanes that hold the same bucket as this one.
  template <typename Wave>
  EXPERTD_DEVICE uint64_t Peers(const Wave& wave, int32_t bucket) const {
    uint64_t peers = wave.Ballot(bucket >= 0);
    for (int32_t bit = 1; bit < shape.buckets; bit *= 2) {
      const uint64_t set = wave.Ballot((bucket & bit) != 0);
      peers &= (bucket & bit) != 0 ? set : ~set;
    }
    return peers;
  }

  template <typename Wave>
  EXPERTD_DEVICE void Rank(const Wave& wave, Local& local, int32_t begin, int32_t end) const {
    for (int b = wave.thread(); b < shape.buckets; b += kThreads) local.tally[b] = 0;
    wave.Barrier();
    for (int32_t base = begin; base < end; base += kThreads) {
      const int32_t slot = base + wave.thread();
      const int32_t bucket = slot < end ? job.Bucket(wave, slot) : -1;
      const uint64_t peers = Peers(wave, bucket);
      const int earlier = Wave::PopCount(peers & ((uint64_t{1} << wave.lane()) - 1));
      // Waves take turns at the tally, which is what keeps the order.
      int32_t seen = 0;
      for (int turn = 0; turn < kThreads / Wave::kWidth && base + turn * Wave::kWidth < end;
           ++turn) {
        const bool mine = turn == WaveInBlock(wave) && bucket >= 0;
        if (mine) seen = local.tally[bucket];
        wave.SyncWave();
        if (mine && earlier == 0) local.tally[bucket] = seen + Wave::PopCount(peers);
        wave.Barrier();
      }
      if (slot < end) space.ranked[slot] = {bucket, seen + earlier};
    }
    if (place) return;
    for (int b = wave.thread(); b < shape.buckets; b += kThreads) {
      space.counts[wave.block() * shape.buckets + b] = local.tally[b];
    }
  }

  // Leaves in the tally the row of this block's first slot in each bucket.
  template <typename Wave>
  EXPERTD_DEVICE void ComputeOffsets(const Wave& wave, Local& local) const {
    int32_t rows = 0;
    for (int base = 0; base < shape.buckets; base += kThreads) {
      const int b = base + wave.thread();
      int32_t count = 0, earlier = 0;
      if (b < shape.buckets && rank) {
        count = local.tally[b];
      } else if (b < shape.buckets) {
#pragma unroll 16
        for (int block = 0; block < space.blocks; ++block) {
          const int32_t theirs = space.counts[block * shape.buckets + b];
          count += theirs;
          if (block < wave.block()) earlier += theirs;
        }
      }
      const Scanned scanned =
          ScanBlock(wave, local.scan, (count + shape.pad - 1) / shape.pad * shape.pad);
      if (b < shape.buckets) local.tally[b] = rows + scanned.before + earlier;
      rows += scanned.total;
    }
    if (wave.thread() == 0) local.tally[shape.buckets] = rows;
    wave.Barrier();
  }
};

template <typename Launcher, typename Job>
void Sort(Launcher& launcher, const Job& job, const SortShape& shape, const SortSpace& space) {
  SortBody<Job> body{job, shape, space, /*rank=*/true, /*place=*/space.blocks == 1};
  launcher.Run(space.blocks, body);
  if (body.place) return;
  body.rank = false;
  body.place = true;
  launcher.Run(space.blocks, body);
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_SORT_H_
