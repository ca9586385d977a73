// Loading e4m3fn keys in the layout of NVIDIA's m16n8k16 instruction, and widening them to f16. A
// dot product may take its terms in any order, so a lane's share of a key is two whole runs.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_TILES_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_TILES_H_

#include <cstdint>

#include "kernels/gpu/portable/indexer/logits_job.h"

namespace expertd::portable {

// What lane 4g + t holds of a key or a head: its runs t and t + 4. A word is one step of a product.
struct Fp8Share {
  static constexpr int kSteps = 8;

  KeyRun runs[2];

  EXPERTD_DEVICE uint32_t Word(int step) const { return runs[step / 4].values[step % 4]; }

  template <typename Mma>
  static constexpr bool kHasInstruction = requires { &Mma::E4m3fnsToF16s; };
  // By how much a product of two widened values is too small.
  template <typename Mma>
  static constexpr float kProductScale = kHasInstruction<Mma> ? 1 : 1 << 16;

  // A step's four values as f16. Without an instruction for it, an e4m3 is moved down one bit under
  // its sign, which makes an f16 of 2^-8 times its value, subnormals included. Only a NaN is lost
  // that way, so the last step restores it.
  template <typename Mma>
  EXPERTD_DEVICE Words<2> Widen(int step) const {
    if constexpr (kHasInstruction<Mma>) {
      return {{Mma::E4m3fnsToF16s(Word(step)), Mma::E4m3fnsToF16s(Word(step) >> 16)}};
    } else {
      const auto high_bytes = [](uint32_t word) {
        return (word >> 1 & 0x3f803f80) | (word & 0x80008000);
      };
      Words<2> halves = {{high_bytes(Word(step) << 8), high_bytes(Word(step))}};
      if (step == kSteps - 1 && HasNan()) halves.values[0] = UINT32_MAX;
      return halves;
    }
  }

  EXPERTD_DEVICE bool HasNan() const {
    uint32_t carries = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) carries |= (Word(step) & 0x7f7f7f7f) + 0x01010101;
    return (carries & 0x80808080) != 0;
  }
};

// 16 keys from a multiple of 16 on, of which lane 4g + t holds its share of keys g and g + 8.
struct Fp8Tile {
  static constexpr int kKeys = 16;

  Fp8Share keys[2];
  float scale;  // Of key g + 8 (t % 2).
};

// The same in local memory, as the instruction takes it.
struct WidenedTile {
  Words<4> steps[Fp8Share::kSteps][32];
  float scales[32];

  template <typename Mma>
  EXPERTD_DEVICE void Set(const Fp8Tile& tile, int lane) {
#pragma unroll
    for (int step = 0; step < Fp8Share::kSteps; ++step) {
      const Words<2> low = tile.keys[0].Widen<Mma>(step), high = tile.keys[1].Widen<Mma>(step);
      steps[step][lane] = {{low.values[0], high.values[0], low.values[1], high.values[1]}};
    }
    scales[lane] = tile.scale;
  }
};

// The two kinds of loader take the slot of a tile's `first` key. Its keys after number `last`,
// which counts from that one, repeat that key.

// For a `regular` source. Every instruction here delays the tensor cores, so dense and paged keys
// have one formula, of mostly 32-bit terms.
struct RegularTileLoader {
  static bool Takes(const KeySource& source) {
    return source.regular && source.key_pitch <= UINT32_MAX / (2 * Fp8Tile::kKeys);
  }

  explicit RegularTileLoader(const KeySource& source)
      : values(source.cache.data),
        scales(source.dense_scales != nullptr
                   ? reinterpret_cast<const uint8_t*>(source.dense_scales)
                   : values + source.cache.block_size * EXPERTD_KEY_GROUP),
        pitch(source.cache.pitch),
        scale_pitch(source.dense_scales != nullptr ? sizeof(float) : pitch),
        key_pitch(source.key_pitch),
        run_pitch(source.cache.preshuffled ? Fp8Tile::kKeys * kKeyRun : kKeyRun) {}

  EXPERTD_DEVICE Fp8Tile Load(const KeySource& /*source*/, int32_t /*request*/, int32_t /*first*/,
                              KeySource::Slot slot, int32_t last, int lane) const {
    const int g = lane / 4, t = lane % 4;
    const uint32_t block = slot.block, low = g < last ? g : last,
                   high = g + 8 < last ? g + 8 : last;
    const uint8_t* const base = values + block * pitch;
    const auto load = [&](uint32_t key) {
      const uint32_t at = slot.offset * EXPERTD_KEY_GROUP + key * key_pitch + t * run_pitch;
      return Fp8Share{{*reinterpret_cast<const KeyRun*>(base + at),
                       *reinterpret_cast<const KeyRun*>(base + (at + 4 * run_pitch))}};
    };
    const auto* const own = reinterpret_cast<const float*>(scales + block * scale_pitch);
    return {{load(low), load(high)}, own[slot.offset + (t % 2 ? high : low)]};
  }

  const uint8_t* values;
  const uint8_t* scales;
  uint64_t pitch, scale_pitch;  // Between blocks.
  uint32_t key_pitch, run_pitch;
};

// For keys of any alignment, in blocks of any size.
struct GeneralTileLoader {
  explicit GeneralTileLoader(const KeySource& /*source*/) {}

  EXPERTD_DEVICE Fp8Tile Load(const KeySource& source, int32_t request, int32_t first,
                              KeySource::Slot /*slot*/, int32_t last, int lane) const {
    const int g = lane / 4, t = lane % 4;
    const KeySource::Slot low = source.Find(request, first + (g < last ? g : last));
    const KeySource::Slot high = source.Find(request, first + (g + 8 < last ? g + 8 : last));
    const auto load = [&](KeySource::Slot key) {
      return Fp8Share{{LoadWords<4>(source.RunOf(key, t)), LoadWords<4>(source.RunOf(key, t + 4))}};
    };
    const Words<1> scale = LoadWords<1>(source.ScaleOf(t % 2 ? high : low));
    return {{load(low), load(high)}, FloatOfBits(scale.values[0])};
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_TILES_H_
