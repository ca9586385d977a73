#include "conformance/indexer_inputs.h"

#include <algorithm>
#include <cstring>

#include "kernels/ops/indexer.h"
#include "kernels/reference/indexer/indexer_cache.h"

namespace expertd::conformance {
namespace {

// Draws FP8 bytes, each as likely as it is among quantised values.
class Bytes {
 public:
  Bytes(Arena& arena, ExpertdDType format, Values values) : arena_(arena) {
    const int most = values == Values::kSmall ? 2 : format == kFn ? 448 : 224;
    for (int value = -most; value <= most; ++value) {
      choices_.push_back(ops::EncodeFp8(format, static_cast<float>(value)));
    }
  }

  uint8_t Next() { return choices_[arena_.RandomBelow(std::ssize(choices_))]; }

 private:
  Arena& arena_;
  std::vector<uint8_t> choices_;
};

void StoreRandomKey(Arena& arena, Bytes& bytes, const ExpertdIndexerCache& cache, int64_t slot,
                    Values values) {
  const int64_t size = ops::KeySize(cache);
  if (IsUnquantised(cache.format)) {
    std::vector<float> room(size);
    const ExpertdTensor key = ops::DenseView(room.data(), cache.format, {size});
    for (int64_t d = 0; d < size; ++d)
      ops::StoreFloat(key, {d}, arena.RandomBelow(20001) / 5e3 - 2);
    std::memcpy(ops::ValueAddress(cache, slot, 0), key.data, size * ElementBytes(key.dtype));
    return;
  }
  if (cache.format == kMxfp4Keys) {
    for (int64_t d = 0; d < size / 2; ++d)
      *ops::ValueAddress(cache, slot, d) = arena.RandomBelow(256);
    for (int64_t g = 0; g < size / 32; ++g)
      ops::ScalesAddress(cache, slot)[g] = 124 + arena.RandomBelow(4);
    return;
  }
  for (int64_t d = 0; d < size; ++d) *ops::ValueAddress(cache, slot, d) = bytes.Next();
  for (int64_t g = 0; g < size / EXPERTD_KEY_GROUP; ++g) {
    const float scale = values == Values::kSmall ? 1 << arena.RandomBelow(2)
                                                 : (500 + arena.RandomBelow(1000)) * 4e-6F;
    std::memcpy(ops::ScalesAddress(cache, slot) + g * sizeof scale, &scale, sizeof scale);
  }
}

}  // namespace

ExpertdTensor List(Arena& arena, const Lengths& values, ops::Dims shape) {
  const int64_t size = std::ssize(values);
  return arena.Ints(EXPERTD_I32, shape.empty() ? ops::Dims(&size, 1) : shape,
                    [&](int64_t i) { return values[i]; });
}

Lengths PrefixSums(const Lengths& lengths) {
  Lengths sums = {0};
  for (const int64_t length : lengths) sums.push_back(sums.back() + length);
  return sums;
}

ExpertdTensor Pitched(Arena& arena, int64_t rows, int64_t columns, int64_t pitch) {
  ExpertdTensor matrix = arena.Blank(EXPERTD_F32, {rows, pitch > 0 ? pitch / 4 : columns});
  matrix.shape[1] = columns;
  return matrix;
}

ExpertdTensor Fp8(Arena& arena, ExpertdDType format, ops::Dims shape, Values values) {
  Bytes bytes(arena, format, values);
  return arena.Ints(format, shape, [&](int64_t) { return bytes.Next(); });
}

ExpertdTensor HeadWeights(Arena& arena, int64_t tokens, int64_t heads, Values values) {
  if (values == Values::kFull) return arena.Uniform(EXPERTD_F32, {tokens, heads}, -5e-4, 1e-3);
  const ExpertdTensor weights = arena.Blank(EXPERTD_F32, {tokens, heads});
  std::vector<float> integers(tokens * heads);
  for (float& weight : integers) weight = arena.RandomBelow(4) - 1;
  Fill(weights, integers);
  return weights;
}

ExpertdIndexerCache BlankCache(Arena& arena, const CacheRecipe& recipe, int64_t blocks) {
  const int64_t key_bytes = recipe.key_size / EXPERTD_KEY_GROUP * GroupBytes(recipe.format);
  const ExpertdTensor rows =
      arena.Blank(EXPERTD_U8, {blocks, recipe.block_size * key_bytes + recipe.gap});
  ExpertdTensor view =
      ops::DenseView(rows.data, EXPERTD_U8, {blocks, recipe.block_size, key_bytes});
  view.strides[0] = rows.strides[0];
  return {view, recipe.format, recipe.preshuffled};
}

int64_t Paged::Slot(int64_t request, int64_t key) const {
  return ops::Paging::Of(cache, block_table, nullptr).Slot(request, key).value_or(-1);
}

Paged RandomPages(Arena& arena, const CacheRecipe& recipe, const Lengths& lengths, Values values) {
  Lengths counts;
  for (const int64_t length : lengths) {
    counts.push_back(CeilDiv(std::max<int64_t>(length, 0), recipe.block_size));
  }
  const Lengths firsts = PrefixSums(counts);
  const std::vector<int64_t> order = Shuffled(arena, firsts.back() + 2);
  const int64_t width = counts.empty() ? 1 : std::ranges::max(counts) + 1;
  const Paged paged = {BlankCache(arena, recipe, std::ssize(order)),
                       arena.Blank(EXPERTD_I32, {std::ssize(lengths), width})};
  Bytes bytes(arena, recipe.format, values);
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    for (int64_t i = 0; i < counts[b]; ++i) {
      ops::StoreInt(paged.block_table, {b, i}, order[firsts[b] + i]);
    }
    for (int64_t j = 0; j < lengths[b]; ++j) {
      StoreRandomKey(arena, bytes, paged.cache, paged.Slot(b, j), values);
    }
  }
  return paged;
}

CacheRecipe AnyCache(Dice& dice) {
  const int64_t block_size = dice.OneOf({1, 7, 16, 32, 48, 64, 64, 64, 256});
  return {.format = dice.OneOf({kFn, kFn, kFnuz}),
          .block_size = block_size,
          .gap = dice.OneOf({0, 0, 1, 4, 48}),
          .preshuffled = block_size % 16 == 0 && dice.OneIn(4)};
}

Lengths AnyLengths(Dice& dice, int64_t count, int64_t most) {
  Lengths lengths(count);
  for (int64_t& length : lengths) length = dice.OneIn(6) ? 0 : dice.Between(1, most);
  return lengths;
}

}  // namespace expertd::conformance
