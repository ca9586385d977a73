// The indexer's logits on Hopper's FP8 tensor cores.
//
// There is one block an SM. Four loader warps fill a ring with tiles of 64 keys, which are
// the row operand. The columns are a group's queries, 8 or 16 tokens of them, so a key that
// is loaded once serves them all. Each of four maths warpgroups takes 128 columns and keeps
// their head weights in registers; a small group leaves fewer such parts, and then the
// warpgroups take turns at the tiles. While one warpgroup sums, another multiplies, but they
// share the register file's ports: each instruction in the loop costs about a cycle. So the
// columns are ordered to give a lane the heads of a single row, and few shuffles are left.

#include "kernels/gpu/cuda/indexer/logits_wgmma.cuh"

#include "kernels/gpu/cuda/indexer/logits_share.cuh"
#include "kernels/gpu/cuda/ptx/ring.cuh"
#include "kernels/gpu/cuda/ptx/wgmma.cuh"

namespace expertd::cuda {
namespace {

using portable::KeyRun;
using portable::KeySource;
using portable::LogitsJob;
using portable::ScoredRow;

constexpr int kWarpgroupThreads = 128;
constexpr int kScoringGroups = 4, kLoaders = 4;
constexpr int kMathsThreads = kScoringGroups * kWarpgroupThreads;
constexpr int kThreads = kMathsThreads + kLoaders * Wave::kWidth;
constexpr int kColumns = WgmmaScorer::kGroupColumns, kPartColumns = kColumns / kScoringGroups;
constexpr int kStages = 8;

using Ring = StageRing<kStages, kTileKeys * kRowBytes>;
template <int kHeads>
using ShareOf = Share<kThreads, kColumns / kHeads>;

template <int kHeads>
struct Shared {
  uint8_t q[kColumns * kRowBytes];  // Swizzled, as the keys are.
  uint8_t ring[Ring::kBytes];
  float scales[kStages][kTileKeys];
  typename ShareOf<kHeads>::Local share;
};

// Whether every warpgroup takes every tile. The maths is then the bound, not the loading.
template <int kHeads>
EXPERTD_DEVICE bool IsWide(const Span& span) {
  return span.rows * kHeads > kColumns / 2;
}

// Calls function(ring, first key) for each tile of the span whose position in the ring is
// `turn` modulo `ways`, a power of two. Leaves the ring after the span.
template <typename Function>
EXPERTD_DEVICE void ForEachTile(const Span& span, int turn, int ways, Ring& ring,
                                Function function) {
  ring.ForEach((turn - ring.index()) & (ways - 1), span.tiles(), ways,
               [&](const Ring& at, int tile) { function(at, span.begin + tile * kTileKeys); });
  ring.Advance(span.tiles());
}

// Lane 8r + p copies piece p of the 16 keys from 16r on, which lie in one block. Keys past
// the end keep what the stage held: no other key's score depends on it.
EXPERTD_DEVICE void CopyTile(const KeySource& keys, const Span& span, int32_t tile,
                             const Ring& ring, float* scales, uint64_t policy) {
  const int first = Wave{}.lane() / 8 * 16, piece = Wave{}.lane() % 8;
  const int32_t count = span.end - tile - first;
  const KeySource::Slot slot =
      count > 0 ? keys.Find(span.request, tile + first) : KeySource::Slot{-1, 0};
  ring.AwaitEmpty();
  if (slot.block >= 0) {
    const uint8_t* from = keys.RunOf(slot, piece);
    const uint32_t to = Indivisible(ring.stage() + SwizzledOffset(first, piece));
    const auto copy = [&](int i, int64_t pitch) {
      CopyAsyncWithPolicy((to ^ i % 8 * 16) + i * kRowBytes, from + i * pitch, policy);
    };
    if (count >= 16 && keys.key_pitch == kRowBytes) {
#pragma unroll
      for (int i = 0; i < 16; ++i) copy(i, kRowBytes);
    } else {
#pragma unroll 1
      for (int i = 0; i < min(count, 16); ++i) copy(i, keys.key_pitch);
    }
#pragma unroll
    for (int i = 0; i < 16; i += 8) {
      const float* scale = static_cast<const float*>(keys.ScaleOf(slot)) + piece + i;
      if (piece + i < count) CopyWordAsync(SharedAddress(scales + first + piece + i), scale);
    }
  }
}

// As CopyTile, for keys of any alignment, in blocks of any size, and much slower.
EXPERTD_DEVICE void GatherTile(const KeySource& keys, const Span& span, int32_t tile,
                               const Ring& ring, float* scales) {
  ring.AwaitEmpty();
  auto* stage = static_cast<uint8_t*>(__cvta_shared_to_generic(ring.stage()));
#pragma unroll 1
  for (int key = Wave{}.lane(); key < min(kTileKeys, span.end - tile); key += Wave::kWidth) {
    const KeySource::Slot slot = keys.Find(span.request, tile + key);
#pragma unroll 2
    for (int piece = 0; piece < 8; ++piece) {
      *reinterpret_cast<KeyRun*>(stage + SwizzledOffset(key, piece)) =
          portable::LoadWords<4>(keys.RunOf(slot, piece));
    }
    scales[key] = FloatOfBits(portable::LoadWords<1>(keys.ScaleOf(slot)).values[0]);
  }
}

template <int kHeads>
EXPERTD_DEVICE void LoadKeys(const LogitsJob& job, int loader, Ring ring, Shared<kHeads>& shared) {
  ShareOf<kHeads>::ForEachSpan(job, shared.share, [&](const Span& span) {
    // A small group is most likely its request's only one.
    const uint64_t policy = CachePolicy(!IsWide<kHeads>(span));
    ForEachTile(span, loader, kLoaders, ring, [&](const Ring& at, int32_t tile) {
      if (job.keys.regular) {
        CopyTile(job.keys, span, tile, at, shared.scales[at.index()], policy);
      } else {
        GatherTile(job.keys, span, tile, at, shared.scales[at.index()]);
      }
      // Whichever side has the time fences the tile for the tensor cores.
      if (job.keys.regular && !IsWide<kHeads>(span)) return ArriveAfterCopies(at.full());
      CommitCopies();
      AwaitCopies<0>();
      FenceAsyncProxy();
      Arrive(at.full());
    });
  });
  CommitCopies();
  AwaitCopies<0>();
}

// threadIdx.x, but what follows from it is not hoisted out of the loop over spans, and spilled.
EXPERTD_DEVICE int FreshThread() {
  uint32_t thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread % kMathsThreads;
}

// Of a warpgroup's kWidth columns, lane 4g + t has those numbered 8n + 2t + j, for keys g and
// g + 8 of its warp's. They hold consecutive heads of one row.
template <int kHeads, int kWidth>
struct Columns {
  static constexpr int kLaneHeads = kWidth / 4;
  static constexpr int kRowLanes = kHeads / kLaneHeads;

  EXPERTD_DEVICE static int Row(uint32_t column) {
    return column / kWidth * (kWidth / kHeads) + column % 8 / 2 / kRowLanes;
  }
  EXPERTD_DEVICE static int Head(uint32_t column) {
    return column % 8 / 2 % kRowLanes * kLaneHeads + column % kWidth / 8 * 2 + column % 2;
  }
};

// The first barrier also keeps a warpgroup from getting a lap of the ring ahead of a tile
// that another is to take.
template <int kHeads, int kWidth, int kStaged>
EXPERTD_DEVICE void StageQueries(const LogitsJob& job, const Span& span, uint8_t* q) {
  constexpr int kStep = kMathsThreads / 8, kPieces = kStaged / kStep;
  const int thread = FreshThread(), first = thread / 8, piece = thread % 8;
  const uint8_t* const queries = job.Query(span.row, 0);
  KeyRun pieces[kPieces] = {};
  const auto load = [&](auto load_piece) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int row = Columns<kHeads, kWidth>::Row(first + i * kStep);
      const int head = Columns<kHeads, kWidth>::Head(first + i * kStep);
      if (row >= span.rows || head >= job.heads()) continue;
      pieces[i] = load_piece(queries + row * job.RowPitch() + head * job.q.strides[2] + piece * 16);
    }
  };
  if ((reinterpret_cast<uintptr_t>(queries) | job.RowPitch() | job.q.strides[2]) % 16 == 0) {
    load([](const void* from) { return *static_cast<const KeyRun*>(from); });
  } else {
    load([](const uint8_t* from) {
      KeyRun run;
      memcpy(&run, from, sizeof run);
      return run;
    });
  }
  SyncSome<kMathsThreads>();
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    *reinterpret_cast<KeyRun*>(q + SwizzledOffset(first + i * kStep, piece)) = pieces[i];
  }
  FenceAsyncProxy();
  SyncSome<kMathsThreads>();
}

// A lane's row. Heads are summed in runs of 16 and then pairwise, so that a score has the
// same bits at either width.
template <int kHeads, int kWidth>
class LaneRow {
 public:
  static constexpr int kLaneHeads = Columns<kHeads, kWidth>::kLaneHeads;
  static constexpr int kRowLanes = Columns<kHeads, kWidth>::kRowLanes;
  static constexpr int kKeys = kRowLanes == 1 ? 2 : 1;  // Keys that a lane stores, 8 apart.

  struct Tile {
    float sums[2];  // For each key, over this lane's heads.
    float scales[kKeys];
  };

  // The warpgroup's columns start at `column`.
  EXPERTD_DEVICE LaneRow(const LogitsJob& job, const Span& span, int column) {
    column += FreshThread() % 4 * 2;
    const int row = Columns<kHeads, kWidth>::Row(column),
              head = Columns<kHeads, kWidth>::Head(column);
    const int heads = row < span.rows ? job.heads() - head : 0;
    const float* const weights = job.Weights(span.row + row) + head;
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) weights_[i] = i < heads ? weights[i] : 0.0f;
    const bool stores = row < span.rows && threadIdx.x % kRowLanes < 2;
    const ScoredRow window = stores ? job.rows[span.row + row] : ScoredRow{};
    scores_ = job.Scores(span.row + row, window) + window.begin;
    begin_ = window.begin - Key();
    count_ = window.end - window.begin;
  }

  // Waits for the constructor's loads.
  EXPERTD_DEVICE void Prepare() {
#pragma unroll
    for (float& weight : weights_) weight *= kDotBound;
    // Otherwise the compiler works these out again for every tile.
    asm volatile("" : "+l"(scores_), "+r"(begin_));
  }

  // The first of a tile's keys that this lane stores.
  EXPERTD_DEVICE static int Key() {
    return threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4 +
           (kKeys == 1 ? threadIdx.x % 2 * 8 : 0);
  }

  EXPERTD_DEVICE void Weigh(const float (&dots)[kWidth / 8][4], Tile& tile) const {
    float runs[kLaneHeads / 16][2] = {};
#pragma unroll
    for (int head = 0; head < kLaneHeads; ++head) {
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const float relu = Wave::Saturate(dots[head / 2][2 * key + head % 2] * (1 / kDotBound));
        runs[head / 16][key] = fmaf(weights_[head], relu, runs[head / 16][key]);
      }
    }
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      tile.sums[key] = runs[0][key];
      if constexpr (kLaneHeads > 16) tile.sums[key] += runs[1][key];
    }
  }

  EXPERTD_DEVICE void Store(Tile tile, int32_t first_key) const {
    if (kRowLanes > 1) {
      const bool odd = threadIdx.x % 2;
      tile.sums[0] = (odd ? tile.sums[1] : tile.sums[0]) +
                     Wave{}.ShuffleXor(odd ? tile.sums[0] : tile.sums[1], 1);
    }
    if (kRowLanes > 2) tile.sums[0] += Wave{}.ShuffleXor(tile.sums[0], 2);
    const int32_t place = first_key - begin_;
    float* const to = scores_ + static_cast<uint32_t>(place + 8 * (kKeys - 1)) - 8 * (kKeys - 1);
    __builtin_assume(__isGlobal(to));
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      if (static_cast<uint32_t>(place + 8 * key) < count_)
        to[8 * key] = tile.sums[key] * tile.scales[key];
    }
  }

 private:
  // No dot product reaches this, so scaling one down and clamping it to [0, 1] is an exact
  // ReLU. A multiplication does both, at twice the rate of a maximum.
  static constexpr float kDotBound = 1 << 25;

  float weights_[kLaneHeads];
  float* scores_;  // The window's scores.
  int32_t begin_;  // The window's first key, less Key().
  uint32_t count_;
};

template <int kHeads, int kWidth, bool kWide>
EXPERTD_DEVICE void ScoreSpan(const LogitsJob& job, const Span& span, int group, Ring& ring,
                              Shared<kHeads>& shared) {
  using Row = LaneRow<kHeads, kWidth>;
  constexpr int kStaged = kWide ? kColumns : kWidth == kPartColumns ? kColumns / 2 : kWidth;
  const int ways = kWide ? 1 : kWidth == kPartColumns && span.rows * kHeads > kWidth ? 2 : 4;
  const int column = group / ways * kWidth;
  Row row(job, span, column);
  StageQueries<kHeads, kWidth, kStaged>(job, span, shared.q);
  row.Prepare();
  const uint64_t queries = PinnedDescriptor(SharedAddress(shared.q) + column * kRowBytes);
  const uint64_t first_stage = PinnedDescriptor(SharedAddress(shared.ring));
  uint32_t scales = SharedAddress(&shared.scales[0][Row::Key()]);
  asm volatile("" : "+r"(scales));

  // A tile's scores are stored while the tensor cores work on the next.
  typename Row::Tile last = {};
  int32_t last_key = -1;
  ForEachTile(span, group, ways, ring, [&](const Ring& at, int32_t first_key) {
    at.AwaitFull();
    if (!kWide) FenceAsyncProxy();
    const uint64_t keys = first_stage + at.index() * (kTileKeys * kRowBytes / 16);
    float dots[kWidth / 8][4];
    BeginWgmmas();
#pragma unroll
    for (int piece = 0; piece < 8; piece += 2)
      WgmmaFp8(dots, keys + piece, queries + piece, piece > 0);
    CommitWgmmas();
    if (last_key >= 0) row.Store(last, last_key);
#pragma unroll
    for (int key = 0; key < Row::kKeys; ++key) {
      last.scales[key] = LoadShared(scales + (at.index() * kTileKeys + 8 * key) * sizeof(float));
    }
    AwaitWgmmas<0>();
    Settle(dots);
    Arrive(at.empty(), ways);
    row.Weigh(dots, last);
    last_key = first_key;
  });
  if (last_key >= 0) row.Store(last, last_key);
}

template <int kHeads>
EXPERTD_DEVICE void Score(const LogitsJob& job, int group, Ring ring, Shared<kHeads>& shared) {
  ShareOf<kHeads>::ForEachSpan(job, shared.share, [&](const Span& span) {
    if (IsWide<kHeads>(span)) {
      ScoreSpan<kHeads, kPartColumns, true>(job, span, group, ring, shared);
    } else if (span.rows * kHeads > kPartColumns / 2) {
      ScoreSpan<kHeads, kPartColumns, false>(job, span, group, ring, shared);
    } else {
      ScoreSpan<kHeads, kPartColumns / 2, false>(job, span, group, ring, shared);
    }
  });
}

template <int kHeads>
__global__ __launch_bounds__(kThreads, 1) void LogitsWgmma(const __grid_constant__ LogitsJob job) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kHeads>*>(memory);
  const Ring ring(Uniform(SharedAddress(shared.ring)));
  if (threadIdx.x == 0) ring.Init(Wave::kWidth, kMathsThreads);
  AwaitPredecessor();
  ShareOf<kHeads>::Find(job, shared.share);

  const int warp = Uniform(threadIdx.x / Wave::kWidth);
  if (warp >= kMathsThreads / Wave::kWidth) {
    GiveUpRegisters<32>();
    LoadKeys(job, warp % kLoaders, ring, shared);
  } else {
    ClaimRegisters<112>();
    Score(job, warp / 4, ring, shared);
  }
}

template <int kHeads>
void LaunchFor(Launcher& launcher, const LogitsJob& job) {
  launcher.Launch<LogitsWgmma<kHeads>>({launcher.compute_units(), kThreads, sizeof(Shared<kHeads>)},
                                       job);
}

}  // namespace

void WgmmaScorer::Launch(Launcher& launcher, const LogitsJob& job) {
  if (PaddedHeads(job.heads()) == 32) {
    LaunchFor<32>(launcher, job);
  } else {
    LaunchFor<64>(launcher, job);
  }
}

}  // namespace expertd::cuda
