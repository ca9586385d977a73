// Inputs that the cases of the indexer's ops share.

#ifndef EXPERTD_CONFORMANCE_INDEXER_INPUTS_H_
#define EXPERTD_CONFORMANCE_INDEXER_INPUTS_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "conformance/inputs.h"
#include "kernels/abi/base/key_cache.h"

namespace expertd::conformance {

using Lengths = std::vector<int64_t>;

inline constexpr ExpertdDType kFn = EXPERTD_F8_E4M3FN;
inline constexpr ExpertdDType kFnuz = EXPERTD_F8_E4M3FNUZ;

// The caches' formats besides FP8, with their names in cases.
inline constexpr std::pair<const char*, ExpertdDType> kOtherFormats[] = {
    {"bf16", EXPERTD_BF16}, {"f16", EXPERTD_F16}, {"f32", EXPERTD_F32}, {"mxfp4", kMxfp4Keys}};

// A pitch of which nine pass 2^31 bytes.
inline constexpr int64_t kLargePitch = (int64_t{1} << 28) + 64;

// i32, of rank 1 unless it is given a shape.
ExpertdTensor List(Arena& arena, const Lengths& values, ops::Dims shape = {});

// 0, and then the running sums.
Lengths PrefixSums(const Lengths& lengths);

// A blank f32 matrix whose rows are `pitch` bytes apart, or as the arena has it if that is 0.
ExpertdTensor Pitched(Arena& arena, int64_t rows, int64_t columns, int64_t pitch);

enum class Values {
  kFull,   // Up to the format's largest.
  kSmall,  // Integers whose scores any kernel sums exactly, and which often tie.
};

ExpertdTensor Fp8(Arena& arena, ExpertdDType format, ops::Dims shape, Values values);
// f32: the weights of heads, of either sign.
ExpertdTensor HeadWeights(Arena& arena, int64_t tokens, int64_t heads, Values values);

struct CacheRecipe {
  ExpertdDType format = kFn;
  int64_t block_size = 64;
  int64_t gap = 0;  // Bytes between blocks, besides the arena's.
  bool preshuffled = false;
  int64_t key_size = EXPERTD_KEY_GROUP;
};

ExpertdIndexerCache BlankCache(Arena& arena, const CacheRecipe& recipe, int64_t blocks);

// Slots that hold no request's key, and the table's unused entries, are poison.
struct Paged {
  ExpertdIndexerCache cache;
  ExpertdTensor block_table;  // One entry wider than the longest request needs.

  int64_t Slot(int64_t request, int64_t key) const;
};

// Random keys in shuffled blocks, with two blocks to spare.
Paged RandomPages(Arena& arena, const CacheRecipe& recipe, const Lengths& lengths, Values values);

CacheRecipe AnyCache(Dice& dice);
Lengths AnyLengths(Dice& dice, int64_t count, int64_t most);

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_INDEXER_INPUTS_H_
