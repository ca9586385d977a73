// The products of 4-bit and INT8 experts on AMX, as bytes.
//
// Tiles multiply bytes twice as fast as bf16, but stall whenever their sums leave them to be
// scaled. So a slice of 256 inputs of a row has one scale, under which each input is some signed
// bytes, its *terms*. Each term takes a pass through the tiles.
//
// amx_int8 has one term, and folds the scales of a column's blocks into its bytes, so a slice is a
// single pass. docs/ops.md has the arithmetic.
//
// amx_terms has two terms, which keep 16 bits, and a third beside an outlier. It rounds no weight,
// so blocks with different scales take passes of their own.
//
// The panels are those that other kernels read. A thread splits its rows once for a run of panels,
// and decodes a slice of a panel once for all the rows. The registers are used as in amx.cc.

#include <immintrin.h>

#include "kernels/cpu/moe/input_order.h"
#include "kernels/cpu/simd/base/baseline.h"

EXPERTD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")

#include "kernels/cpu/simd/base/bf16_pairs.h"
#include "kernels/cpu/simd/base/tiles.h"
#include "kernels/cpu/simd/moe/quantised_panels.h"

namespace expertd::cpu {
namespace {

constexpr int kSliceDepth = kBlockSliceDepth;
constexpr int kSliceSteps = kSliceDepth / kAmxRowBytes;
constexpr int kGroupRows = 2 * kAmxRows;

using Bytes = int8_t __attribute__((vector_size(sizeof(F32))));
using Words = int16_t __attribute__((vector_size(sizeof(F32))));

// Experts are packed for `amx` if they are bf16, and for `avx512_vnni` if they are f16.
constexpr PanelLayout LayoutFor(ExpertdDType dtype) {
  return dtype == EXPERTD_BF16 ? PanelLayout::kInputPairs : PanelLayout::kInputQuads;
}

// How a kernel treats its operands.
template <ExpertdDType kExpertsDType, bool kQuantisesToInt8>
struct Mode {
  static constexpr ExpertdDType kDType = kExpertsDType;
  static constexpr bool kQuantises = kQuantisesToInt8;
  static constexpr ExpertdDType kOperand =
      kQuantises || kDType == EXPERTD_BF16 ? kDType : EXPERTD_F32;
  static constexpr ExpertdDType kResult = kQuantises ? EXPERTD_BF16 : EXPERTD_F32;
  static constexpr int kMostTerms = kQuantises ? 1 : 3;
};

// One term of one slice of all the rows, as tiles.
struct TermSlice {
  const int8_t* Tile(int64_t row, int step) const { return bytes[row / kAmxRows][step][0]; }
  bool IsUsedBy(Range rows) const {
    return std::any_of(scales + rows.begin, scales + rows.end, [](float v) { return v != 0; });
  }

  alignas(64) int8_t bytes[kMaxPanelRows / kAmxRows][kSliceSteps][kAmxRows][kAmxRowBytes];
  float scales[kMaxPanelRows];  // 0 if the row lacks this term, and NaN if an input is not finite.
};

// One slice of a panel, as tiles.
struct WeightSlice {
  const Bytes* Tile(int vector, int step) const { return &quads[vector][step * kAmxRows]; }

  Bytes quads[kPanelVectors][kSliceDepth / 4];    // A lane has four inputs of one column.
  PanelRow scales[kSliceDepth / kMaxBlockDepth];  // Of each pass.
  int pass_steps;
};

// For each byte of a tile's row, where its input lies once four vectors have been packed into one.
template <int kBits, PanelLayout kLayout>
constexpr std::array<uint8_t, kAmxRowBytes> kPlacesOfInputs = [] {
  std::array<uint8_t, kAmxRowBytes> places = {};
  for (int i = 0; i < kAmxRowBytes; ++i) {
    const int input = kBits == 8 ? i : i / 8 * 8 + InputOfNibble(kLayout, i % 4 * 2 + i % 8 / 4);
    places[i] = input % kLanes / 4 * 16 + input / kLanes * 4 + input % 4;
  }
  return places;
}();

using SliceInputs = F32[kSliceDepth / kLanes];

// Whether most inputs that are not zero would keep under 7 bits of two terms. Trained models have a
// few inputs that are thousands of times the rest, and may carry no weight.
[[gnu::always_inline]] inline bool HasOutlier(const SliceInputs& values, float largest) {
  int surplus = 0;  // Of small ones over the others.
#pragma GCC unroll 16
  for (const F32& value : values) {
    surplus += std::popcount(LaneBits(value != 0)) -
               2 * std::popcount(LaneBits(Abs(value) >= largest / 512));
  }
  return surplus > 0;
}

// Whether a block's inputs are all far below the slice's largest. Its weights have scales of their
// own, which may make up for that.
[[gnu::always_inline]] inline bool HasFaintBlock(const SliceInputs& values, float largest) {
  constexpr int kBlockVectors = kMaxBlockDepth / kLanes;
  bool faint = false;
#pragma GCC unroll 2
  for (int first = 0; first < kSliceDepth / kLanes; first += kBlockVectors) {
    F32 sizes = {};
#pragma GCC unroll 8
    for (int v = 0; v < kBlockVectors; ++v) sizes = Max(sizes, Abs(values[first + v]));
    faint |= LaneBits(sizes != 0) != 0 && LaneBits(sizes >= largest / 128) == 0;
  }
  return faint;
}

// Inputs past the last are zero.
template <typename Mode>
void SplitRow(const void* row, Range inputs, __m512i places, int64_t r, TermSlice* terms) {
  constexpr float kLeastLargest = 0x1p-100f, kTermRatio = 254;
  SliceInputs values;
  I32 sizes = SplatInt(FloatBits(kLeastLargest));
#pragma GCC unroll 16
  for (int v = 0; v < kSliceDepth / kLanes; ++v) {
    const int64_t input = inputs.begin + v * kLanes;
    values[v] = input < inputs.end ? Load(row, Mode::kOperand, input) : F32{};
    sizes = Max(sizes, I32(Abs(values[v])));
  }
  const float largest = MaxLanes(F32(Min(sizes, SplatInt(FloatBits(INFINITY)))));
  int count = 1;
  if (!Mode::kQuantises)
    count = HasOutlier(values, largest) || HasFaintBlock(values, largest) ? 3 : 2;
  terms[Mode::kMostTerms - 1].scales[r] = 0;
  float scale = std::isinf(largest) ? NAN : largest / 127, factor = 127 / largest;
  for (int term = 0; term < count; ++term, scale /= kTermRatio, factor = kTermRatio) {
    terms[term].scales[r] = scale;
    // Leaves the rest for the next term.
    const auto take = [&](int v) __attribute__((always_inline)) {
      const __m512i whole = _mm512_maskz_cvtps_epi32(kAll, values[v] *= factor);
      values[v] -= __builtin_convertvector(I32(whole), F32);
      return whole;
    };
#pragma GCC unroll 4
    for (int step = 0; step < kSliceSteps; ++step) {
      const __m512i packed =
          _mm512_packs_epi16(_mm512_packs_epi32(take(4 * step), take(4 * step + 1)),
                             _mm512_packs_epi32(take(4 * step + 2), take(4 * step + 3)));
      _mm512_store_si512(terms[term].bytes[r / kAmxRows][step][r % kAmxRows],
                         _mm512_maskz_permutexvar_epi8(~0ULL, places, packed));
    }
  }
}

template <int kBits, typename Mode>
void SplitRows(const PanelProduct& product) {
  constexpr int kOperandBytes = ElementBytes(Mode::kOperand);
  const __m512i places = _mm512_loadu_si512(kPlacesOfInputs<kBits, LayoutFor(Mode::kDType)>.data());
  const int64_t count = std::ssize(product.rows);
  for (int64_t r = 0; r < count; ++r) {
    auto* terms = static_cast<TermSlice*>(product.workspace);
    const char* next = static_cast<const char*>(product.rows[std::min(r + 1, count - 1)]);
    for (int64_t input = 0; input < product.depth; input += kSliceDepth) {
      const Range inputs = {input, std::min(product.depth, input + kSliceDepth)};
      Prefetch<kSliceDepth * kOperandBytes>(next, 64);
      SplitRow<Mode>(product.rows[r], inputs, places, r, terms);
      terms += Mode::kMostTerms;
    }
  }
}

// A format adds two things to a codec of codecs.h. Decode gives two vectors of quads from eight
// inputs of a vector of columns, and a byte of those is kGain times its weight's value.

inline Bytes LookUp(const Bytes& table, U32 nibbles) {
  return Bytes(_mm512_maskz_permutexvar_epi8(~0ULL, __m512i(nibbles), __m512i(table)));
}

template <typename Codec, int kGainOfValues, const auto& kValues>
struct NibbleFormat : Codec {
  static constexpr int kBits = 4, kGain = kGainOfValues;

  template <ExpertdDType kDType>
  static std::array<Bytes, 2> Decode(const char* words, int vector) {
    static constexpr auto kTable = [] {
      std::array<int8_t, sizeof(Bytes)> table = {};
      for (size_t i = 0; i < table.size(); ++i) table[i] = kValues[i % 16] * kGain / 2;
      return table;
    }();
    const Bytes table = LoadBits<Bytes>(kTable.data());
    const U32 codes = LoadBits<U32>(words + vector * sizeof(U32));
    return {LookUp(table, codes), LookUp(table, codes >> 4)};
  }
};

struct Int8Format : Int8Codec<Bf16PairDecoder, 2> {
  static constexpr int kBits = 8, kGain = 1;

  template <ExpertdDType kDType>
  static std::array<Bytes, 2> Decode(const char* words, int vector) {
    const auto quads = [vector](const char* four) {
      if (LayoutFor(kDType) == PanelLayout::kInputQuads)
        return LoadBits<Bytes>(four + vector * sizeof(Bytes));
      const __m512i first = _mm512_loadu_si512(four + vector / 2 * sizeof(Bytes));
      const __m512i second = _mm512_loadu_si512(four + (2 + vector / 2) * sizeof(Bytes));
      return Bytes(vector % 2 == 0 ? _mm512_unpacklo_epi16(first, second)
                                   : _mm512_unpackhi_epi16(first, second));
    };
    return {quads(words), quads(words + sizeof(PanelRow))};
  }
};

// Each byte times its lane's ratio, which both halves of the lane have in units of 2^-15.
template <typename Format>
Bytes Fold(Bytes bytes, __m512i ratios) {
  const auto scaled = [ratios](Words words) {
    const Words rounded = Words(_mm512_mulhrs_epi16(__m512i(words), ratios));
    if (Format::kBits == 4) return rounded;
    return rounded < 127 ? rounded : Words{} + 127;  // From -128 and a negative ratio.
  };
  const Words even = Words(_mm512_maddubs_epi16(_mm512_set1_epi16(1), __m512i(bytes)));
  return Bytes((scaled(even) & 0xff) | scaled(Words(bytes) >> 8) << 8);
}

template <typename Format, typename Mode>
void DecodeColumns(const BlockSlice& slice, int vector, WeightSlice& to) {
  constexpr ExpertdDType kDType = Mode::kDType;
  constexpr BlockLayout kBlock = Format::kBlock;
  const int64_t depth = slice.inputs.size(), block_depth = slice.block_depth;
  const int64_t block_bytes = kBlock.Bytes(block_depth, block_depth, kPanelColumns);
  F32 largest = {};
  const char* block = slice.blocks;
  for (int64_t input = 0; input < depth; input += block_depth, block += block_bytes) {
    const F32 scales = Format::Scales(block, vector, kDType);
    largest = Abs(scales) > Abs(largest) ? scales : largest;
  }
  to.scales[0][vector] = largest / Format::kGain;
  const F32 inverse = Abs(largest) >= 0x1p-127f ? 1 / largest : F32{};
  Bytes* quads = to.quads[vector];
  block = slice.blocks;
  for (int64_t input = 0; input < depth; input += block_depth, block += block_bytes) {
    const F32 scales = Format::Scales(block, vector, kDType);
    const bool differs = LaneBits(scales != largest) != 0, folds = Mode::kQuantises && differs;
    if constexpr (!Mode::kQuantises) {
      to.scales[input / kMaxBlockDepth][vector] = scales / Format::kGain;
      if (differs) to.pass_steps = kMaxBlockDepth / kAmxRowBytes;
    }
    const U32 ratio =
        U32(_mm512_maskz_cvtps_epi32(kAll, Min(scales * inverse * 0x1p15f, Splat(0x1p15f - 1))));
    const __m512i ratios = __m512i((ratio & 0xffff) | ratio << 16);
    Bytes zeros = {};
    if constexpr (kBlock.zero_bytes > 0) {
      const char* const points = block + kBlock.scale_bytes * kPanelColumns + vector * kLanes;
      zeros = (Bytes(LoadBytes(points) * 0x01010101) - 8) * Format::kGain;
    }
    const char* words = block + kBlock.HeaderBytes(kPanelColumns);
    for (int64_t left = std::min(block_depth, depth - input); left > 0; left -= 8) {
      for (const Bytes bytes : Format::template Decode<kDType>(words, vector))
        *quads++ = folds ? Fold<Format>(bytes - zeros, ratios) : bytes - zeros;
      words += Format::kBits * kPanelColumns;
    }
  }
}

// The integer sums of a pass: up to kGroupRows rows by half a panel. They are added to the rows'
// f32 sums a few at a time, while the tiles work on the next pass.
class Dots {
 public:
  explicit Dots(PanelRow* sums) : sums_(sums) {}

  // Those of the last pass must all have been added.
  void TakeFromTiles(Range rows, int vector, const float* row_scales, const PanelRow& scales) {
    Tile<0>::Store(&dots_[0][0], sizeof *dots_);
    Tile<1>::Store(&dots_[0][1], sizeof *dots_);
    if (rows.size() > kAmxRows) {
      Tile<2>::Store(&dots_[kAmxRows][0], sizeof *dots_);
      Tile<3>::Store(&dots_[kAmxRows][1], sizeof *dots_);
    }
    left_ = rows;
    vector_ = vector;
    row_scales_ = row_scales;
    std::copy_n(scales + vector, kHalfVectors, scales_);
  }

  [[gnu::always_inline]] void Add(int64_t rows) {
    // Copies, which the stores cannot be taken to change.
    const int64_t end = std::min(left_.end, left_.begin + rows), vector = vector_;
    const F32 scales[] = {scales_[0], scales_[1]};
    const float* const row_scales = row_scales_;
    PanelRow* const sums = sums_;
    for (uint64_t r = std::exchange(left_.begin, end); r < static_cast<uint64_t>(end); ++r) {
      const float row_scale = row_scales[r];
      for (int v = 0; v < kHalfVectors; ++v) {
        const F32 dots = __builtin_convertvector(dots_[r % kGroupRows][v], F32);
        sums[r][vector + v] = Fma(dots * row_scale, scales[v], sums[r][vector + v]);
      }
    }
  }

 private:
  I32 dots_[kGroupRows][kHalfVectors];
  F32 scales_[kHalfVectors] = {};
  PanelRow* const sums_;
  const float* row_scales_ = nullptr;
  Range left_ = {0, 0};
  int vector_ = 0;
};

// Leaves the sums of a pass in the tiles, and meanwhile adds all those of the last one.
[[gnu::always_inline]] inline void RunPass(const TermSlice& term, Range rows,
                                           const WeightSlice& weights, int vector, Range steps,
                                           Prefetcher& prefetcher, Dots& last) {
  const int step_rows = steps.size() > 2 ? kGroupRows / kSliceSteps : kGroupRows / 2;
  Tile<0>::Zero();
  Tile<1>::Zero();
  Tile<2>::Zero();
  Tile<3>::Zero();
  for (int step = steps.begin; step < steps.end; ++step) {
    Tile<4>::Stream(term.Tile(rows.begin, step), kAmxRowBytes);
    Tile<6>::Load(weights.Tile(vector, step), kAmxRowBytes);
    Tile<0>::AccumulateBytes<4, 6>();
    Tile<7>::Load(weights.Tile(vector + 1, step), kAmxRowBytes);
    Tile<1>::AccumulateBytes<4, 7>();
    if (rows.size() > kAmxRows) {
      Tile<5>::Stream(term.Tile(rows.begin + kAmxRows, step), kAmxRowBytes);
      Tile<2>::AccumulateBytes<5, 6>();
      Tile<3>::AccumulateBytes<5, 7>();
    }
    prefetcher.Step();
    last.Add(step_rows);
  }
  last.Add(kGroupRows);
}

template <typename Mode>
void MultiplySlices(const PanelProduct& product, int64_t panel, const BlockSlice& slice,
                    int64_t prefetch_bytes, const WeightSlice& weights, PanelRow* sums) {
  constexpr int kUsualTerms = std::min(Mode::kMostTerms, 2);
  const TermSlice* const terms = static_cast<const TermSlice*>(product.workspace) +
                                 slice.inputs.begin / kSliceDepth * Mode::kMostTerms;
  const int64_t count = std::ssize(product.rows);
  const int steps = CeilDiv(slice.inputs.size(), kAmxRowBytes);
  Prefetcher prefetcher(slice.prefetch, prefetch_bytes,
                        2 * CeilDiv(count, kGroupRows) * kUsualTerms * steps);
  Dots dots(sums);
  int64_t finished = 0;
  const auto finish_rows_before = [&](int64_t end) {
    if (slice.inputs.end < product.depth || finished == end) return;
    Finish<Mode::kOperand, Mode::kResult>(product, panel, {std::exchange(finished, end), end},
                                          sums);
  };
  for (int64_t row = 0; row < count; row += kGroupRows) {
    const Range rows = {row, std::min(count, row + kGroupRows)};
    if (slice.inputs.begin == 0) Start(product, panel, rows, sums);
    // A row that lacks the last term has zeros added.
    const int used =
        Mode::kQuantises || terms[kUsualTerms].IsUsedBy(rows) ? Mode::kMostTerms : kUsualTerms;
    for (int vector = 0; vector < kPanelVectors; vector += kHalfVectors) {
      for (int step = 0, pass = 0; step < steps; step += weights.pass_steps, ++pass) {
        for (const TermSlice& term : std::span(terms, used)) {
          RunPass(term, rows, weights, vector, {step, std::min(steps, step + weights.pass_steps)},
                  prefetcher, dots);
          finish_rows_before(row);
          dots.TakeFromTiles(rows, vector, term.scales, weights.scales[pass]);
        }
      }
    }
  }
  dots.Add(kGroupRows);
  finish_rows_before(count);
}

template <typename Format, typename Mode>
void Multiply(const PanelProduct& product) {
  SplitRows<Format::kBits, Mode>(product);
  const TileScope scope;
  WeightSlice weights;
  PanelRow sums[kMaxPanelRows];
  ForEachSlice<Format>(product, [&](int64_t panel, const BlockSlice& slice, int64_t prefetch) {
    weights.pass_steps = kSliceSteps;
    for (int v = 0; v < kPanelVectors; ++v) DecodeColumns<Format, Mode>(slice, v, weights);
    MultiplySlices<Mode>(product, panel, slice, prefetch, weights, sums);
  });
}

template <typename Mode>
int64_t WorkspaceBytes(int64_t depth) {
  return CeilDiv(depth, kSliceDepth) * Mode::kMostTerms * sizeof(TermSlice);
}

template <typename Format, typename Mode>
constexpr PanelKernel kKernel = {.operand = Mode::kOperand,
                                 .layout = LayoutFor(Mode::kDType),
                                 .multiply = Multiply<Format, Mode>,
                                 .result = Mode::kResult,
                                 .workspace_bytes = WorkspaceBytes<Mode>};

// The gains are the largest that fit a byte and keep every value exact. MXFP4's is a power of two,
// so that its weights also stay exact under scales down to an eighth of the largest.
template <typename Mode>
constexpr PanelKernels kKernels = [] {
  using Decoder = Bf16PairDecoder;
  PanelKernels kernels = {
      .int4 = kKernel<NibbleFormat<Int4Codec<Decoder, 2, false>, 15, kDoubledInt4>, Mode>,
      .int4_with_zeros = kKernel<NibbleFormat<Int4Codec<Decoder, 2, true>, 8, kDoubledInt4>, Mode>,
      .int8 = kKernel<Int8Format, Mode>};
  if constexpr (Mode::kQuantises) {
    kernels.mxfp4 = kKernel<NibbleFormat<Mxfp4Codec<Decoder>, 16, kDoubledFp4>, Mode>;
    kernels.nvfp4 = kKernel<NibbleFormat<Nvfp4Codec<Decoder>, 20, kDoubledFp4>, Mode>;
  }
  return kernels;
}();

template <bool kQuantises>
constexpr Isa MakeIsa(const char* name) {
  return {.name = name,
          .only_experts = true,
          .panel_columns = kPanelColumns,
          .bf16 = &kKernels<Mode<EXPERTD_BF16, kQuantises>>,
          .f16 = &kKernels<Mode<EXPERTD_F16, kQuantises>>};
}

}  // namespace
}  // namespace expertd::cpu

EXPERTD_END_TARGET()

namespace expertd::cpu {

constinit const Isa kAmxInt8 = MakeIsa</*kQuantises=*/true>("amx_int8");
constinit const Isa kAmxTerms = MakeIsa</*kQuantises=*/false>("amx_terms");

}  // namespace expertd::cpu
