// One block's exact top-k of a *segment*: up to 32 scores a thread.
//
// The scores are read once, into registers, and the K-th largest is found by up to
// three passes of radix selection. That costs about the same whatever the scores are,
// and there is no buffer to overflow. Each thread then marks its winners in one word,
// and a scan gives their places in ascending order. The integer pipe is the bound, so
// the loops over a thread's scores have no branch.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_SEGMENT_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_SEGMENT_H_

#include <cmath>
#include <cstdint>

#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/pack.h"
#include "kernels/gpu/portable/base/scan.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

inline constexpr int kMaxSelected = 8192;
inline constexpr int kScoresPerThread = 32;

// The K-th smallest rank lies in [low, high]. `count` scores have a rank in that range, and
// `wanted` of them win.
struct Cut {
  uint32_t low, high;
  int32_t wanted, count;
};

template <int kThreads>
struct SegmentLocal {
  static constexpr int kBins = 2048;

  alignas(16) int32_t bins[3][kBins + 4];  // For each pass, with one to spare.
  uint16_t winners[kMaxSelected];
  ScanTotals<kThreads> scan;
  Cut cut;
};

template <typename Wave, int kThreads>
class Segment {
 public:
  using Local = SegmentLocal<kThreads>;

  EXPERTD_DEVICE Segment(const Wave& wave, Local& local, const float* scores, int32_t count)
      : wave_(wave), local_(local), live_(WaveInBlock(wave) * Wave::kWidth * kHeld < count) {
    const int32_t square = wave.thread() / kSide * kSide * kHeld;
    const int32_t first = square + wave.thread() % kSide;
    float held[kHeld];
    if (square + kSide * kHeld <= count) {
#pragma unroll
      for (int j = 0; j < kHeld; ++j) held[j] = scores[first + Distance(j)];
    } else {
      // What is past the end ties with a NaN, and loses for coming later.
#pragma unroll
      for (int j = 0; j < kHeld; ++j)
        held[j] = first + Distance(j) < count ? scores[first + Distance(j)] : NAN;
    }
    for (int pass = 0; pass < 3; ++pass) MyBins(pass) = {};
#pragma unroll
    for (int j = 0; j < kHeld; ++j) ranks_[j] = RankOf(held[j]);
    wave.Barrier();
  }

  // Leaves the k best in `winners`, in ascending order. There are more than k scores.
  EXPERTD_DEVICE void Select(int32_t k) const {
    Cut cut{.wanted = k};
    Narrow<0, 32, 21>(cut);
    if (cut.wanted < cut.count) Narrow<1, 21, 10>(cut);
    if (cut.wanted < cut.count) Narrow<2, 10, 0>(cut);
    ListWinners(cut);
  }

 private:
  static constexpr int kHeld = kScoresPerThread;
  static constexpr int kMyBins = Local::kBins / kThreads;
  // Lanes load neighbouring scores, in squares of this many lanes by 32 loads.
  static constexpr int kSide = Wave::kWidth < kHeld ? Wave::kWidth : kHeld;

  EXPERTD_DEVICE static constexpr int Distance(int j) {
    return j % kSide * kHeld + j / kSide * kSide;
  }

  // Rises as the score falls, with -0 equal to +0, and a NaN last.
  EXPERTD_DEVICE static uint32_t RankOf(float score) {
    const auto bits = BitCast<int32_t>(Wave::Negate(score));
    return bits ^ (bits >> 31 | INT32_MIN);
  }

  EXPERTD_DEVICE Pack<int32_t, kMyBins>& MyBins(int pass) const {
    return reinterpret_cast<Pack<int32_t, kMyBins>*>(local_.bins[pass])[wave_.thread()];
  }

  // Shrinks the cut from 2^kFromBits ranks to 2^kToBits.
  template <int kPass, int kFromBits, int kToBits>
  EXPERTD_DEVICE void Narrow(Cut& cut) const {
    constexpr uint32_t kSpan = UINT32_MAX >> (32 - kFromBits);
    bool counting = live_;
    if (kToBits == 0) {  // Few ranks are still in play, so most threads can skip the pass.
      uint32_t nearest = UINT32_MAX;
#pragma unroll
      for (const uint32_t rank : ranks_)
        nearest = rank - cut.low < nearest ? rank - cut.low : nearest;
      counting = counting && nearest <= kSpan;
    }
    if (counting) {
#pragma unroll
      for (const uint32_t rank : ranks_) {
        // Ranks outside the cut go to the bin after its last.
        const uint32_t depth = rank - cut.low;
        const uint32_t capped = kPass == 0 || depth < kSpan + 1 ? depth : kSpan + 1;
        wave_.AtomicAdd(&local_.bins[kPass][capped >> kToBits], 1);
      }
    }
    wave_.Barrier();

    const Pack<int32_t, kMyBins> mine = MyBins(kPass);
    int32_t sum = 0;
#pragma unroll
    for (const int32_t count : mine.values) sum += count;
    const int32_t wave_sum = wave_.Sum(sum);
    int32_t before = ScanWaves(wave_, local_.scan, wave_sum).before;
    if (before < cut.wanted && cut.wanted <= before + wave_sum) {
      before += ScanWave(wave_, sum).before;
#pragma unroll
      for (int i = 0; i < kMyBins; before += mine.values[i++]) {
        if (before >= cut.wanted || before + mine.values[i] < cut.wanted) continue;
        const uint32_t low =
            cut.low + (static_cast<uint32_t>(kMyBins * wave_.thread() + i) << kToBits);
        local_.cut = {low, low + (1 << kToBits) - 1, cut.wanted - before, mine.values[i]};
      }
    }
    wave_.Barrier();
    cut = local_.cut;
  }

  // Bit i is set if score 32 * thread + i ranks at most `high`.
  EXPERTD_DEVICE uint32_t MarkUpTo(uint32_t high) const {
    uint32_t marks = 0;
#pragma unroll
    for (int j = 0; j < kHeld; ++j) marks |= ranks_[j] <= high ? 1u << j : 0;
    // Those are the scores that this thread loaded: transpose each square of bits.
#pragma unroll
    for (int step = kSide / 2; step > 0; step /= 2) {
      const uint32_t low = UINT32_MAX / ((1u << step) + 1);  // 0x0000ffff, 0x00ff00ff, ...
      const uint32_t other = wave_.ShuffleXor(marks, step);
      marks = wave_.lane() & step ? (marks & ~low) | (other >> step & low)
                                  : (marks & low) | (other << step & ~low);
    }
    return marks;
  }

  EXPERTD_DEVICE void ListWinners(const Cut& cut) const {
    uint32_t marks = live_ ? MarkUpTo(cut.high) : 0;
    if (cut.wanted < cut.count) {
      // The cut holds more than are wanted, so they are all equal, and the first win.
      const uint32_t better = live_ ? MarkUpTo(cut.high - 1) : 0;
      uint32_t ties = marks & ~better;
      const int32_t room = cut.wanted - ScanBlock(wave_, local_.scan, Wave::PopCount(ties)).before;
      if (room <= 0) ties = 0;
      while (ties != 0 && Wave::PopCount(ties) > room) ties ^= 1u << Wave::HighestBit(ties);
      marks = better | ties;
    }
    const Scanned lanes = ScanWave(wave_, Wave::PopCount(marks));
    int32_t end =
        ScanWaves(wave_, local_.scan, lanes.total).before + lanes.before + Wave::PopCount(marks);
    while (marks != 0) {
      const int bit = Wave::HighestBit(marks);
      local_.winners[--end] = wave_.thread() * kHeld + bit;
      marks ^= 1u << bit;
    }
    wave_.Barrier();
  }

  const Wave& wave_;
  Local& local_;
  bool live_;  // False for a wave past the end, which only joins the barriers.
  uint32_t ranks_[kHeld];
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_TOP_K_SEGMENT_H_
