// Turns a slice of an image's panel (kernels/abi/base/image.h) into panels for the CPU's kernels.
//
// Both keep a row's weights in words of 32 bits, and an image has 16 bytes of words together. So
// this is a gather of 16-byte units and at most a 4 x 4 transposition, which hide behind the wait
// for memory. Words are not taken apart: the activations are reordered instead, as
// moe/input_order.h says.

#ifndef EXPERTD_KERNELS_CPU_SIMD_MOE_IMAGE_SLICES_H_
#define EXPERTD_KERNELS_CPU_SIMD_MOE_IMAGE_SLICES_H_

#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

// Two words of e2m1 nibbles each have values of both groups of 16 columns. Then `a` has the first
// group's, and `b` the second's.
[[gnu::always_inline]] inline void SeparateGroups(U32& a, U32& b) {
  const U32 first = (a & 0x0f0f0f0f) | (b << 4 & 0xf0f0f0f0);
  b = (a >> 4 & 0x0f0f0f0f) | (b & 0xf0f0f0f0);
  a = first;
}

class ImageSlicer {
 public:
  // Slices have up to `depth` inputs, and go to the start of the workspace.
  ImageSlicer(const ImageProduct& work, int64_t depth)
      : work_(work),
        matrix_(work.matrix),
        block_(work.format.quantised() ? work.kernel.block
                                       : BlockLayout{.word_inputs = 1, .word_bytes = 2}),
        columns_(work.panel_columns),
        ahead_(depth / kStepColumns * StepBytes(matrix_.layout)) {
    if (matrix_.layout == StepLayout::kNibbles) return;
    for (int place = 0; place < kPanelRows; ++place) {
      const int row = QuadRow(place / 4, place % 4), column = place & (columns_ - 1);
      rows_[place - column + WordPlace(work.kernel, column, columns_)] =
          matrix_.layout == StepLayout::kPieces ? PieceOffset(row, 0) : SwizzledOffset(row, 0);
    }
  }

  void Cut(int panel, Range inputs) {
    const PanelKernel& kernel = work_.kernel;
    const int64_t header = kernel.header_bytes == nullptr ? 0 : kernel.header_bytes(inputs.size());
    const int64_t panel_bytes =
        header + block_.Bytes(inputs.size(), work_.product.block_depth, columns_);
    for (int i = 0; i < kPanelRows / columns_; ++i) {
      panels_[i] = work_.workspace + i * panel_bytes + header;
      std::memset(panels_[i] - header, 0xff, header);
    }
    if (work_.format.quantised()) CopyScales(panel, inputs);
    const bool whole_words = block_.word_bytes == 4 || (!work_.format.quantised() &&
                                                        kernel.layout == PanelLayout::kInputPairs);
    for (int64_t input = inputs.begin; input < inputs.end; input += kStepColumns) {
      const char* const step =
          matrix_.Panel(work_.image, panel) + input / kStepColumns * StepBytes(matrix_.layout);
      const int64_t at = input - inputs.begin;
      if (matrix_.layout == StepLayout::kSwizzled) {
        whole_words ? CopyRows<8, true>(step, at) : CopyRows<8, false>(step, at);
      } else if (matrix_.layout == StepLayout::kPieces) {
        whole_words ? CopyRows<4, true>(step, at) : CopyRows<4, false>(step, at);
      } else if (work_.format.groups.columns == 16) {
        CopyNibbles</*kTwoGroups=*/true>(step, at);
      } else {
        CopyNibbles</*kTwoGroups=*/false>(step, at);
      }
    }
  }

 private:
  // In each of the CPU's panels: where the words of an input of the slice begin.
  int64_t WordsAt(int64_t input) const {
    const int64_t blocks = (input >> std::countr_zero(uint64_t(work_.product.block_depth))) + 1;
    return (blocks * (block_.scale_bytes + block_.zero_bytes) + input * Bits() / 8) * columns_;
  }
  int Bits() const { return work_.format.ValueBits(EXPERTD_BF16); }

  // Where the word of one of the image's places lies, from where an input's words begin.
  char* WordOf(int place, int word_bytes) const {
    return panels_[place >> std::countr_zero(uint64_t(columns_))] +
           (place & (columns_ - 1)) * word_bytes;
  }

  [[gnu::always_inline]] static void PrefetchVectors(const char*& next) {
    for (int i = 0; i < 4 * kLanes / 16; ++i, next += 64) __builtin_prefetch(next, 0, 2);
  }

  // A row has kUnits in a step. Unless kWholeWords, the kernel's words have 16 bits.
  template <int kUnits, bool kWholeWords>
  void CopyRows(const char* step, int64_t input) const {
    const char* next = step + ahead_;
    const int64_t pitch = 4 * columns_;
    int64_t starts[kUnits];
    for (int unit = 0; unit < kUnits; ++unit) starts[unit] = WordsAt(input + 64 / kUnits * unit);
    for (int first = 0; first < kPanelRows; first += kLanes) {
      char* const words = WordOf(first, kWholeWords ? 4 : 2);
      for (int unit = 0; unit < kUnits; ++unit) {
        PrefetchVectors(next);
        // These bits and a row's are apart, or else are the swizzle's.
        const uint32_t column = kUnits == 8 ? 16 * unit : PieceOffset(0, unit);
        F32 v[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
          v[i] =
              F32(GatherUnits([&](int n) { return step + (rows_[first + 4 * n + i] ^ column); }));
        TransposeUnits(v);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          char* const to = words + starts[unit] + i * pitch;
          if constexpr (kWholeWords) {
            std::memcpy(to, &v[i], sizeof v[i]);
          } else {
            const U16 low = __builtin_convertvector(U32(v[i]), U16);
            const U16 high = __builtin_convertvector(U32(v[i]) >> 16, U16);
            std::memcpy(to, &low, sizeof low);
            std::memcpy(to + pitch / 2, &high, sizeof high);
          }
        }
      }
    }
  }

  template <bool kTwoGroups>
  void CopyNibbles(const char* step, int64_t input) const {
    const char* next = step + ahead_;
    const int64_t pitch = 4 * columns_;
    for (int half = 0; half < 2; ++half, input += kHalfColumns) {
      const int64_t starts[] = {WordsAt(input), WordsAt(input + 16)};
      for (int first = 0; first < kPanelRows; first += kLanes) {
        PrefetchVectors(next);
        const char* const units = step + UnitOffset(StepLayout::kNibbles, half, 0, first);
        U32 v[4];
#pragma GCC unroll 4
        for (int t = 0; t < 4; ++t)
          v[t] = GatherUnits([&](int quad) { return units + 16 * (4 * quad + t); });
        if constexpr (kTwoGroups) {
          SeparateGroups(v[0], v[1]);
          SeparateGroups(v[2], v[3]);
          std::swap(v[1], v[2]);
        }
        char* const words = WordOf(first, 4);
#pragma GCC unroll 4
        for (int t = 0; t < 4; ++t)
          std::memcpy(words + starts[t / 2] + t % 2 * pitch, &v[t], sizeof v[t]);
      }
    }
  }

  // `bytes` is a multiple of 8. Such short copies are quicker without a call.
  static void CopyShort(char* to, const char* from, int64_t bytes) {
    int64_t i = 0;
    for (; i + int64_t{sizeof(U32)} <= bytes; i += sizeof(U32))
      std::memcpy(to + i, from + i, sizeof(U32));
    for (; i < bytes; i += 8) std::memcpy(to + i, from + i, 8);
  }

  void CopyScales(int panel, Range inputs) const {
    constexpr int64_t kRecordsAhead = 4096;  // In bytes.
    const int64_t depth = work_.product.block_depth, bytes = block_.scale_bytes * columns_;
    for (int64_t input = inputs.begin; input < inputs.end; input += depth) {
      const char* const record = matrix_.Record(work_.image, panel, input / kHalfColumns);
      for (int i = 0; i < matrix_.record_bytes; i += 64)
        __builtin_prefetch(record + kRecordsAhead + i, 0, 2);
      const int64_t at = WordsAt(input - inputs.begin) - block_.HeaderBytes(columns_);
      for (int i = 0; i < kPanelRows / columns_; ++i) {
        char* const to = panels_[i] + at;
        if (depth == 16) {  // A quad's entry has the scales of two groups.
          for (int64_t quad = 0; quad < columns_ / 4; ++quad)
            std::memcpy(to + 4 * quad, record + 2 * i * bytes + 8 * quad + input % 32 / 4, 4);
        } else if (matrix_.record_bytes == 16) {  // All quads have this one entry.
          for (int64_t quad = 0; quad < columns_ / 4; ++quad)
            std::memcpy(to + 16 * quad, record, 16);
        } else {
          CopyShort(to, record + i * bytes, bytes);
        }
        if (matrix_.zero_points)
          CopyShort(to + bytes, record + 2 * kPanelRows + i * columns_, columns_);
      }
    }
  }

  const ImageProduct& work_;
  const ImageMatrix& matrix_;
  const BlockLayout block_;
  const int64_t columns_;      // Of the CPU's panels: a power of two.
  const int64_t ahead_;        // How many bytes ahead the image is prefetched.
  uint32_t rows_[kPanelRows];  // In a step: where the row of each word of the CPU's panels begins.
  char* panels_[kPanelRows / 8];  // After their headers.
};

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_MOE_IMAGE_SLICES_H_
