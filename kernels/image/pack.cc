#include "kernels/image/pack.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/abi/base/fp8.h"

namespace expertd {
namespace {

constexpr int kHalfColumns = kStepColumns / 2;

// A smaller scale of sums counts as zero, so that the ratio of two is finite.
constexpr float kLeastScale = 0x1p-80f;

// What a source byte adds to a word as its pair p.
constexpr uint32_t PairBits(uint32_t byte, int p) {
  return (byte % 16 | byte / 16 << 16) << 4 * NibbleOfPair(p);
}

template <typename T>
const T* RowOf(const ExpertdTensor& tensor, int64_t row) {
  return static_cast<const T*>(tensor.data) + row * tensor.strides[0];
}

// One panel's parts of an image.
struct PanelImage {
  char* weights;
  char* scales;
};

// Puts one row of a source at its place, a member of a quad.
struct RowPacker {
  const ExpertdExpertsSpec& spec;
  const ImageMatrix& matrix;
  const ExpertdMatrixSource& source;
  int64_t row;
  int quad, member;
  PanelImage image;

  void Plain() const {
    const auto* from = RowOf<uint16_t>(source.values, row);
    const auto to = [&](int64_t column) {
      return &image.weights[column / kStepColumns * StepBytes(matrix.layout) +
                            SwizzledOffset(QuadRow(quad, member), column % kStepColumns / 8)];
    };
    int column = 0;
    for (; column + 8 <= matrix.columns; column += 8) std::memcpy(to(column), from + column, 16);
    if (column < matrix.columns)
      std::memcpy(to(column), from + column, (matrix.columns - column) * 2);
  }

  // The half of a step that starts at `column`, of 8-bit values.
  void Bytes(int column) const {
    uint16_t pairs[kHalfColumns / 2] = {};
    std::memcpy(pairs, RowOf<uint8_t>(source.values, row) + column,
                std::min(kHalfColumns, matrix.columns - column));
    char* const step = &image.weights[int64_t{column / kStepColumns} * StepBytes(matrix.layout)];
    for (int pair = 0; pair < kHalfColumns / 2; ++pair) {
      const int piece = column % kStepColumns / 16 + pair / 8;
      std::memcpy(step + PieceOffset(QuadRow(quad, member), piece) + PairOffset(pair % 8),
                  &pairs[pair], 2);
    }
  }

  // `half` counts through all of the panel's steps.
  const uint8_t* NibblesOf(int64_t half) const {
    return RowOf<uint8_t>(source.values, row) + half * (kHalfColumns / 2);
  }

  // Half a step of 4-bit values. Of each lane's word, the bits outside `kept` are those of
  // `others`.
  void Nibbles(int64_t half, uint32_t kept = ~0u, uint32_t others = 0) const {
    const uint8_t* const from = NibblesOf(half);
    char* const step = &image.weights[half / 2 * StepBytes(matrix.layout)];
    for (int t = 0; t < 4; ++t) {
      uint32_t word = 0;
      for (int p = 0; p < 4; ++p) word |= PairBits(from[4 * p + t], p);
      word = (word & kept) | (others & ~kept);
      std::memcpy(step + UnitOffset(matrix.layout, half % 2, 0, 4 * quad + t) + 4 * member, &word,
                  4);
    }
  }

  // Scales and zero points that a record holds as they are given.
  void RowScales() const {
    const int place = 4 * quad + member, scale_bytes = ElementBytes(ScaleDType(spec));
    const char* scales =
        static_cast<const char*>(source.scales.data) + row * source.scales.strides[0] * scale_bytes;
    for (int64_t group = 0; group < source.scales.shape[1]; ++group) {
      char* record = &image.scales[group * matrix.record_bytes];
      std::copy_n(scales + group * scale_bytes, scale_bytes, record + place * scale_bytes);
      if (matrix.zero_points)
        record[scale_bytes * kPanelRows + place] = RowOf<char>(source.zeros, row)[group];
    }
  }

  void Fp8() const {
    const auto* scales = RowOf<float>(source.scales, row / spec.group_rows);
    const int64_t entry = matrix.record_bytes == kMaxRecordBytes ? 4 * quad + member : member;
    for (int column = 0; column < matrix.columns; column += kHalfColumns) {
      const int64_t group = spec.group_columns > 0 ? column / spec.group_columns : 0;
      if (std::abs(scales[group]) < kLeastScale) continue;
      std::memcpy(&image.scales[group * matrix.record_bytes + entry * 4], scales + group, 4);
      Bytes(column);
    }
  }

  // A group whose scale counts as zero is stored as weights of zero, under a scale of 1.
  void Int4() const {
    RowScales();
    const uint16_t one = spec.dtype == EXPERTD_BF16 ? 0x3f80 : 0x3c00;
    const uint16_t least =
        spec.dtype == EXPERTD_BF16 ? std::bit_cast<uint32_t>(kLeastScale) >> 16 : 1;
    for (int half = 0; half < matrix.columns / kHalfColumns; ++half) {
      const int64_t group = matrix.GroupOf(half);
      if ((RowOf<uint16_t>(source.scales, row)[group] & 0x7fff) >= least) {
        Nibbles(half);
        continue;
      }
      const uint32_t zero = matrix.zero_points ? RowOf<uint8_t>(source.zeros, row)[group]
                                               : FormatTraitsOf(spec.format).default_zero;
      Nibbles(half, /*kept=*/0, /*others=*/zero * 0x11111111);
      std::memcpy(&image.scales[group * matrix.record_bytes + (4 * quad + member) * sizeof one],
                  &one, sizeof one);
    }
  }

  // Returns the row's top scale.
  uint8_t Mxfp4() const {
    const auto* scales = RowOf<uint8_t>(source.scales, row);
    const int64_t halves = matrix.columns / kHalfColumns;
    uint8_t top = 0;
    for (int64_t half = 0; half < halves; ++half) {
      Nibbles(half);
      if (scales[half] > top && std::any_of(NibblesOf(half), NibblesOf(half + 1),
                                            [](uint8_t pair) { return (pair & 0x77) != 0; }))
        top = scales[half];
    }
    for (int64_t half = 0; half < halves; ++half) {
      image.scales[half * matrix.record_bytes + 4 * quad + member] =
          static_cast<char>(std::min(scales[half], top));
    }
    return top;
  }

  // The decoder has no scale of zero, so the values under one are left as zeros.
  void Nvfp4() const {
    if (std::abs(source.global_scale) < kLeastScale) return;
    const auto* scales = RowOf<uint8_t>(source.scales, row);
    for (int64_t half = 0; half < matrix.columns / kHalfColumns; ++half) {
      uint32_t kept = 0;
      for (int64_t i = 0; i < 2; ++i) {
        const uint8_t scale = E4m3ToE5m3(scales[2 * half + i]);
        image.scales[half * matrix.record_bytes + 4 * (2 * quad + i) + member] =
            static_cast<char>(scale);
        if (scale != 0) kept |= 0x0f0f0f0fu << 4 * i;
      }
      Nibbles(half, kept);
    }
  }
};

// GEMMs divide by it, so a matrix of zeros gets 1.
float StoredGlobalScale(const ExpertdMatrixSource& source) {
  return std::abs(source.global_scale) < kLeastScale ? 1 : source.global_scale * kNvfp4Shrink;
}

// `sources` is the gate and up matrices, or one matrix twice.
void PackPanel(const ExpertdExpertsSpec& spec, const ImageMatrix& matrix,
               const ExpertdMatrixSource (&sources)[2], int panel) {
  const PanelImage image = {matrix.Panel(0, panel),
                            matrix.scales == nullptr ? nullptr : matrix.Record(0, panel, 0)};
  const int64_t scale_bytes = int64_t{matrix.groups} * matrix.record_bytes;
  if (ScaleDType(spec) == EXPERTD_F32) {
    // GEMMs divide by these scales, so padding and groups of zeros get 1.
    constexpr float kOne = 1;
    for (int64_t at = 0; at < scale_bytes; at += 4) std::memcpy(&image.scales[at], &kOne, 4);
  }
  if (spec.format == EXPERTD_WEIGHTS_NVFP4) {
    const float globals[] = {StoredGlobalScale(sources[0]), StoredGlobalScale(sources[1])};
    for (int64_t at = kNvfp4GlobalsAt; at < scale_bytes; at += matrix.record_bytes) {
      std::memcpy(&image.scales[at], globals, sizeof globals);
    }
  }
  for (int place = 0; place < kPanelRows; ++place) {
    const ExpertdMatrixSource& source = sources[place % 2];
    const int64_t row = (int64_t{panel} * kPanelRows + place) / (matrix.gated ? 2 : 1);
    if (row >= source.values.shape[0]) break;
    if (Present(source.bias))
      matrix.Bias(0, panel)[place] = static_cast<const float*>(source.bias.data)[row];
    const RowPacker packer{spec, matrix, source, row, place / 4, place % 4, image};
    switch (spec.format) {
      case EXPERTD_WEIGHTS_PLAIN:
        packer.Plain();
        break;
      case EXPERTD_WEIGHTS_FP8:
        packer.Fp8();
        break;
      case EXPERTD_WEIGHTS_MXFP4:
        matrix.TopScales(0, panel)[place] = packer.Mxfp4();
        break;
      case EXPERTD_WEIGHTS_INT4:
        packer.Int4();
        break;
      case EXPERTD_WEIGHTS_NVFP4:
        packer.Nvfp4();
        break;
      case EXPERTD_WEIGHTS_MXFP8:
      case EXPERTD_WEIGHTS_INT8:
        for (int column = 0; column < matrix.columns; column += kHalfColumns) packer.Bytes(column);
        packer.RowScales();
        break;
    }
  }
}

}  // namespace

void PackImage(const ExpertdExpertsSpec& spec, const ExpertdExpertSource& source, char* image) {
  const auto [gate_up, down] = LayOutImages(spec, image);
  std::memset(image, 0, down.image_bytes);
  for (int panel = 0; panel < gate_up.panels; ++panel)
    PackPanel(spec, gate_up, {spec.gated ? source.gate : source.up, source.up}, panel);
  for (int panel = 0; panel < down.panels; ++panel)
    PackPanel(spec, down, {source.down, source.down}, panel);
  if (spec.act_order)
    std::memcpy(gate_up.ColumnOrder(0), source.column_order.data, spec.hidden * sizeof(int32_t));
}

}  // namespace expertd
