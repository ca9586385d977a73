// IndexerKQuantAndCache. A token stores its key unless a later one has the same slot.
// With few tokens each block looks through the later slots itself, in one launch;
// with many, they first claim their slots in a hash table.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_

#include <bit>
#include <cstdint>

#include "kernels/abi/base/key_cache.h"
#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/indexer.h"
#include "kernels/gpu/portable/base/fp8.h"
#include "kernels/gpu/portable/base/mxfp4.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/base/words.h"

namespace expertd::portable {

// What the bodies below share.
struct KeyStore {
  static constexpr int kThreads = 256;

  ExpertdIndexerKQuantAndCacheArgs args;
  KeyCache cache;

  EXPERTD_DEVICE int64_t tokens() const { return args.k.shape[0]; }

  // The token's slot, which is negative if the token is skipped.
  template <typename Wave>
  EXPERTD_DEVICE int64_t CheckedSlot(const Wave& wave, int64_t token) const {
    const int64_t slot = LoadIndex(args.slot_mapping.data, args.slot_mapping.dtype, token);
    if (slot < cache.slots() && (slot >= -1 || args.skip_negative_slots)) return slot;
    Report(wave, args.status, {EXPERTD_INDEX_SLOT_MAPPING, token, slot});
    return -1;
  }

  template <typename Wave>
  EXPERTD_DEVICE FloatRun Load(const GroupLane& at) const {
    if (at.row >= tokens()) return {};
    return LoadRun<Wave>(args.k.data, args.k.dtype,
                         at.row * args.k.strides[0] + at.run() * kKeyRun);
  }

  // The whole wave calls it; a negative slot stores nothing.
  template <typename Wave>
  EXPERTD_DEVICE void Store(const Wave& wave, const GroupLane& at, const FloatRun& values,
                            int64_t slot) const {
    if (IsUnquantised(cache.format)) {
      if (slot >= 0) CopyRun(at, cache.Place(slot));
      return;
    }
    if (cache.format == kMxfp4Keys) {
      const auto run = Mxfp4Run::Quantise(wave, values);
      if (slot < 0) return;
      const KeyPlace key = cache.Place(slot);
      StoreWords(cache.Values(key) + at.run() * sizeof run.nibbles, run.nibbles);
      if (at.lane % 2 == 0) cache.Scale(key, at.group)[at.lane / 2] = run.scale;
      return;
    }
    const QuantisedRun run =
        QuantiseGroup(wave, values, {args.cache.format, kKeyEpsilon, args.ue8m0 != 0});
    if (slot < 0) return;
    const KeyPlace key = cache.Place(slot);
    StoreWords(cache.Run(key, at.run()), run.values);
    if (at.lane == 0) StoreWords<1>(cache.Scale(key, at.group), {{FloatBits(run.scale)}});
  }

  EXPERTD_DEVICE void CopyRun(const GroupLane& at, const KeyPlace& key) const {
    const int element = ElementBytes(cache.format), bytes = kKeyRun * element;
    const auto* from =
        static_cast<const uint8_t*>(args.k.data) + at.row * args.k.strides[0] * element;
    for (int i = at.run() * bytes; i < (at.run() + 1) * bytes; i += 16) {
      StoreWords(cache.Values(key) + i, LoadWords<4>(from + i));
    }
  }
};

struct StoreFewKeys : KeyStore {
  static constexpr int kMaxTokens = 1024;
  struct Local {
    int64_t slots[kMaxTokens];
  };

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const GroupLane at = GroupLaneOf<kThreads>(wave, cache.groups);
    const FloatRun values = Load<Wave>(at);
    const int count = tokens();
    for (int token = wave.thread(); token < count; token += kThreads) {
      local.slots[token] = CheckedSlot(wave, token);
    }
    wave.Barrier();
    const int64_t slot = at.row < count ? local.slots[at.row] : -1;
    int later = 0;
    for (int token = at.row + 1 + at.lane; token < count; token += kGroupLanes) {
      later += local.slots[token] == slot;
    }
    Store(wave, at, values, SumAcross<kGroupLanes>(wave, later) == 0 ? slot : -1);
  }
};

// Open addressing, at most half full. An entry holds a slot above the complement of
// a token, so of the claims to one slot the least is the latest.
struct SlotClaims {
  static constexpr int kTokenBits = 24;
  static constexpr uint64_t kFree = UINT64_MAX;

  SlotClaims(BumpAllocator& scratch, int64_t tokens)
      : bits(std::bit_width(static_cast<uint64_t>(2 * tokens - 1))),
        entries(scratch.Take<uint64_t>(size())),
        entry_of_token(scratch.Take<int32_t>(tokens)) {}

  EXPERTD_HOST_DEVICE int32_t size() const { return 1 << bits; }

  EXPERTD_DEVICE static uint64_t Entry(uint64_t slot, uint64_t token) {
    return slot << kTokenBits | (~token & ((1 << kTokenBits) - 1));
  }

  // Returns the slot's entry.
  template <typename Wave>
  EXPERTD_DEVICE int32_t Claim(const Wave& wave, uint64_t slot, int64_t token) const {
    const uint64_t claim = Entry(slot, token);
    for (int32_t at = slot * 0x9e3779b97f4a7c15 >> (64 - bits);; at = (at + 1) & (size() - 1)) {
      const uint64_t found = wave.AtomicCompareExchange(&entries[at], kFree, claim);
      if (found == kFree) return at;
      if (found >> kTokenBits == slot) {
        wave.AtomicMin(&entries[at], claim);
        return at;
      }
    }
  }

  // Once all have claimed: the token's slot, or -1 if it has none or lost it.
  EXPERTD_DEVICE int64_t SlotWonBy(int64_t token) const {
    if (entry_of_token[token] < 0) return -1;
    const uint64_t entry = entries[entry_of_token[token]];
    const int64_t slot = entry >> kTokenBits;
    return entry == Entry(slot, token) ? slot : -1;
  }

  int bits;
  uint64_t* entries;        // [size()]
  int32_t* entry_of_token;  // [T], -1 for one that is skipped
};

struct FreeSlotClaims {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  SlotClaims claims;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    claims.entries[wave.block() * kThreads + wave.thread()] = SlotClaims::kFree;
  }
};

struct ClaimSlots : KeyStore {
  using Local = NoLocal;

  SlotClaims claims;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int token = wave.block() * kThreads + wave.thread();
    if (token >= tokens()) return;
    const int64_t slot = CheckedSlot(wave, token);
    claims.entry_of_token[token] = slot < 0 ? -1 : claims.Claim(wave, slot, token);
  }
};

struct StoreClaimedKeys : KeyStore {
  using Local = NoLocal;

  SlotClaims claims;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const GroupLane at = GroupLaneOf<kThreads>(wave, cache.groups);
    const FloatRun values = Load<Wave>(at);
    Store(wave, at, values, at.row < tokens() ? claims.SlotWonBy(at.row) : -1);
  }
};

struct IndexerKQuantAndCacheKernel {
  using Args = ExpertdIndexerKQuantAndCacheArgs;
  static constexpr char kName[] = "portable.indexer_k_quant_and_cache";

  static uint64_t ScratchBytes(const Args& args) {
    if (args.k.shape[0] <= StoreFewKeys::kMaxTokens) return 0;
    BumpAllocator allocator(nullptr);
    const SlotClaims claims(allocator, args.k.shape[0]);
    return allocator.bytes();
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    const KeyStore store{args, KeyCache(args.cache)};
    const int64_t tokens = args.k.shape[0];
    const int64_t blocks = BlocksForGroups<KeyStore::kThreads>(tokens * store.cache.groups);
    if (tokens <= StoreFewKeys::kMaxTokens) return launcher.Run(blocks, StoreFewKeys{store});
    BumpAllocator allocator(scratch);
    const SlotClaims claims(allocator, tokens);
    launcher.Run(claims.size() / FreeSlotClaims::kThreads, FreeSlotClaims{claims});
    launcher.Run(CeilDiv(tokens, KeyStore::kThreads), ClaimSlots{store, claims});
    launcher.Run(blocks, StoreClaimedKeys{store, claims});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_
