// The frame of Hopper's grouped GEMMs.
//
// One persistent block an SM claims (tile, pair of panels) items, in order, from a counter. A
// loader warpgroup fills a ring, weights by bulk copy and tokens by a cp.async gather, and runs
// ahead into the next item during an epilogue. It tells two maths warpgroups of an item with the
// item's first stage, so they never wait for global memory.
//
// A *Maths* is a WgmmaShape with the two halves of an item:
//
//   static bool Takes(const GroupedGemm&, const Work&, int group);   // Whether it has a share.
//   void Multiply(const GroupedGemm&, const Work&, int group, Ring&);
//   void Store(const GroupedGemm&, const Work&, int group);

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_GEMM_HOPPER_GROUPED_GEMM_WGMMA_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_GEMM_HOPPER_GROUPED_GEMM_WGMMA_CUH_

#include "kernels/gpu/cuda/moe/grouped_gemm.cuh"
#include "kernels/gpu/cuda/ptx/ring.cuh"
#include "kernels/gpu/cuda/ptx/wgmma.cuh"

namespace expertd::cuda {

inline constexpr int kGroupThreads = 128;
inline constexpr int kMathsGroups = 2;
inline constexpr int kWgmmaThreads = (1 + kMathsGroups) * kGroupThreads;

// A stage has a row of 128 bytes for each token, and before those as many columns of each panel:
// one step, or two if the tokens are FP8. Their scales then come last.
template <typename Format, int kRows, int kUnit, int kRingStages, bool kFp8 = false>
struct WgmmaShape {
  using W = Format;
  static constexpr int kTileRows = kRows, kTileUnit = kUnit, kStages = kRingStages;
  static constexpr bool kFp8Tokens = kFp8;
  static constexpr int kSteps = kFp8Tokens ? 2 : 1;
  static constexpr int kWeightBytes = kSteps * W::kStepBytes;
  static constexpr int kPanelBytes = kWeightBytes + W::kStagedBytes - W::kStepBytes;
  static constexpr int kTokensOffset = kMathsGroups * kPanelBytes;
  static constexpr int kScalesOffset = kTokensOffset + kTileRows * kRowBytes;
  using Ring = StageRing<kStages, kScalesOffset + (kFp8Tokens ? 1024 : 0)>;

  // What follows the ring.
  struct Notes {
    portable::Work works[kStages];  // Of a stage that is its item's first. No rows ends them.
    int32_t claims[2];              // The loader's next item, in turns.
  };
  static constexpr int kSharedBytes = RoundUp(Ring::kBytes + sizeof(Notes), 16);
};

// One arrival for each maths warp.
EXPERTD_DEVICE void Release(uint32_t empty) {
  __syncwarp();
  if (Wave{}.lane() == 0) Arrive(empty);
}

// A Maths in which each warpgroup takes a panel as its row operand. A tile's height picks the
// wgmma's width, so an expert's last tile wastes little. `Loop` is the WgmmaShape, with
//
//   template <int kTokens>
//   static void Multiply(const ImageMatrix&, int group, Ring&, Sums& top, Sums& bottom);
template <typename Loop>
struct PanelEach : Loop {
  EXPERTD_DEVICE static bool Takes(const GroupedGemm& gemm, const portable::Work& work, int group) {
    return 2 * work.part + group < gemm.matrix.panels;
  }

  template <int kTokens = Loop::kTileUnit>
  EXPERTD_DEVICE void Multiply(const GroupedGemm& gemm, const portable::Work& work, int group,
                               typename Loop::Ring& ring) {
    if constexpr (kTokens < Loop::kTileRows) {
      if (work.rows > kTokens) return Multiply<kTokens + Loop::kTileUnit>(gemm, work, group, ring);
    }
    Loop::template Multiply<kTokens>(gemm.matrix, group, ring, top, bottom);
  }

  EXPERTD_DEVICE void Store(const GroupedGemm& gemm, const portable::Work& work, int group) {
    Settle(top);
    Settle(bottom);
    StoreQuads<Loop::W::kDType>(gemm, work, 2 * work.part + group, threadIdx.x / Wave::kWidth % 4,
                                0, top, bottom);
  }

  typename Loop::Sums top = {}, bottom = {};
};

EXPERTD_HOST_DEVICE inline int Pairs(const GroupedGemm& gemm) {
  return (gemm.matrix.panels + 1) / 2;
}

// Returns, in thread 0, the block's next item.
template <typename Maths>
EXPERTD_DEVICE int LoadItem(const GroupedGemm& gemm, const portable::Work& work,
                            typename Maths::Ring& ring, typename Maths::Notes& notes) {
  using W = typename Maths::W;
  constexpr int kBytes = Maths::kWeightBytes;
  const ImageMatrix& matrix = gemm.matrix;
  const TokenLoader<Maths::kTileRows> tokens(gemm, work, threadIdx.x);
  const uint64_t policy = CachePolicy(work.alone);
  const bool both = 2 * work.part + 1 < matrix.panels;
  const char* weights = matrix.Panel(work.expert, 2 * work.part);
  const char* const scales =
      reinterpret_cast<const char*>(RowOf(gemm, work, threadIdx.x)) + matrix.columns;
  const int stages = matrix.steps / Maths::kSteps;
  const int claims_at = max(0, stages - Maths::kStages);
  int claimed = 0;
  for (int i = 0; i < stages; ++i, weights += kBytes, ring.Advance()) {
    if (threadIdx.x == 0 && i == claims_at)
      claimed = atomicAdd(&gemm.counts->claimed[gemm.first], 1);
    ring.AwaitEmpty();
    if (threadIdx.x == 0) {
      if (i == 0) notes.works[ring.index()] = work;
      ArriveExpecting(ring.full(), both ? 2 * kBytes : kBytes);
      BulkCopy(ring.stage(), weights, kBytes, ring.full(), policy);
      if (both) {
        BulkCopy(ring.stage() + Maths::kPanelBytes, weights + int64_t{matrix.steps} * W::kStepBytes,
                 kBytes, ring.full(), policy);
      }
    }
    if (const int second = threadIdx.x / 64; both || !second) {
      const uint32_t last_step =
          ring.stage() + second * Maths::kPanelBytes + kBytes - W::kStepBytes;
      W::StageScales(matrix, work.expert, 2 * work.part + second, i * Maths::kSteps, last_step,
                     threadIdx.x % 64);
    }
    tokens.Load(i, ring.stage() + Maths::kTokensOffset);
    if (Maths::kFp8Tokens)
      CopyWordAsync(ring.stage() + Maths::kScalesOffset + 4 * threadIdx.x, scales + 4 * i);
    ArriveAfterCopies(ring.full());
  }
  return gridDim.x + claimed;
}

template <typename Maths>
EXPERTD_DEVICE void LoadItems(const GroupedGemm& gemm, typename Maths::Ring ring,
                              typename Maths::Notes& notes) {
  const int pairs = Pairs(gemm), tiles = gemm.counts->tiles, items = tiles * pairs;
  for (int item = blockIdx.x, turn = 0; item < items; turn ^= 1) {
    // An item can be over in less than a trip to the L2 cache, so the plan is read ahead.
    const int tile = item / pairs;
    PrefetchLine(gemm.tiles + min(tile + 1 + static_cast<int>(threadIdx.x) / 4, tiles - 1));
    const portable::Work work =
        portable::WorkOf<Maths::kTileUnit>(gemm.tiles[tile], item, pairs, Maths::kTileRows);
    const int next = LoadItem<Maths>(gemm, work, ring, notes);
    if (threadIdx.x == 0) notes.claims[turn] = next;
    SyncSome<kGroupThreads>();
    item = notes.claims[turn];
  }
  ring.AwaitEmpty();
  if (threadIdx.x == 0) {
    notes.works[ring.index()].rows = 0;
    Arrive(ring.full(), kGroupThreads + 1);
  }
  CommitCopies();
  AwaitCopies<0>();
}

template <typename Maths>
EXPERTD_DEVICE void MultiplyItems(const GroupedGemm& gemm, int group, typename Maths::Ring ring,
                                  const typename Maths::Notes& notes) {
  Maths maths;
  const int stages = gemm.matrix.steps / Maths::kSteps;
  while (true) {
    ring.AwaitFull();
    const portable::Work& noted = notes.works[ring.index()];
    const portable::Work work = {Uniform(noted.expert), Uniform(noted.part),
                                 Uniform(noted.first_row), Uniform(noted.rows)};
    if (work.rows == 0) break;
    if (!Maths::Takes(gemm, work, group)) {
      for (int i = 0; i < stages; ++i, ring.Advance()) {
        ring.AwaitFull();
        Release(ring.empty());
      }
      continue;
    }
    maths.Multiply(gemm, work, group, ring);
    maths.Store(gemm, work, group);
  }
}

template <typename Maths>
__global__ __launch_bounds__(kWgmmaThreads,
                             1) void GroupedGemmWgmma(const __grid_constant__ GroupedGemm gemm) {
  extern __shared__ __align__(1024) char memory[];
  const typename Maths::Ring ring(SharedAddress(memory));
  auto& notes = *reinterpret_cast<typename Maths::Notes*>(memory + Maths::Ring::kBytes);
  // The gathers and the bulk copies fill a stage, and the maths warps empty it.
  if (threadIdx.x == 0) ring.Init(kGroupThreads + 1, kMathsGroups * kGroupThreads / Wave::kWidth);
  const int group = Uniform(threadIdx.x / kGroupThreads);
  __syncthreads();
  AwaitPredecessor();

  if (group == 0) {
    GiveUpRegisters<Maths::kFp8Tokens ? 40 : 56>();
    LoadItems<Maths>(gemm, ring, notes);
  } else {
    ClaimRegisters<Maths::kFp8Tokens ? 232 : 224>();
    MultiplyItems<Maths>(gemm, group - 1, ring, notes);
  }
}

template <typename Maths>
void LaunchPersistent(Launcher& launcher, const GroupedGemm& gemm) {
  const int64_t blocks = std::min<int64_t>(launcher.compute_units(), gemm.max_tiles * Pairs(gemm));
  launcher.Launch<GroupedGemmWgmma<Maths>>({blocks, kWgmmaThreads, Maths::kSharedBytes}, gemm);
}

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_GEMM_HOPPER_GROUPED_GEMM_WGMMA_CUH_
