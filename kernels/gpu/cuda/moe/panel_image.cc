#include "kernels/gpu/cuda/moe/panel_image.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace expertd::cuda {
namespace {

constexpr int kHalfColumns = kStepColumns / 2;

// A smaller FP8 scale counts as zero, so that the ratio of two is finite.
constexpr float kLeastScale = 0x1p-80f;

// Where the 16 bits that hold four MXFP4 values have the sign of value p, and its other
// bits from the lowest up. One shift and a mask turn most into a bf16.
constexpr int kMxfp4Bits[4][4] = {{15, 6, 7, 8}, {12, 3, 4, 5}, {9, 0, 1, 2}, {14, 10, 11, 13}};

// What a source byte adds to a word as its pair p.
using PairTable = std::array<std::array<uint32_t, 256>, 4>;

// place(p, bit) is where, in 16 bits that hold four values, that bit of value p goes.
template <typename Place>
constexpr PairTable MakePairTable(Place place) {
  PairTable table = {};
  for (int p = 0; p < 4; ++p) {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      for (int bit = 0; bit < 8; ++bit) {
        table[p][byte] |= (byte >> bit & 1) << (bit / 4 * 16 + place(p, bit % 4));
      }
    }
  }
  return table;
}

constexpr PairTable kInt4Pairs = MakePairTable([](int p, int bit) { return 4 * p + bit; });
constexpr PairTable kMxfp4Pairs =
    MakePairTable([](int p, int bit) { return kMxfp4Bits[p][(bit + 1) % 4]; });

template <typename T>
const T* RowOf(const ExpertdTensor& tensor, int64_t row) {
  return static_cast<const T*>(tensor.data) + row * tensor.strides[0];
}

// Puts one row of a source at its place, a member of a quad.
struct RowPacker {
  const ExpertdExpertsSpec& spec;
  const PackedMatrix& matrix;
  const MatrixSource& source;
  int64_t row;
  int quad, member;
  PanelImage& image;

  void Plain() const {
    const auto* from = RowOf<uint16_t>(source.weight, row);
    const auto to = [&](int64_t column) {
      return &image.weights[column / kStepColumns * StepBytes(matrix.layout) +
                            SwizzledOffset(QuadRow(quad, member), column % kStepColumns / 8)];
    };
    int column = 0;
    for (; column + 8 <= matrix.columns; column += 8) std::memcpy(to(column), from + column, 16);
    if (column < matrix.columns)
      std::memcpy(to(column), from + column, (matrix.columns - column) * 2);
  }

  // Lane 4g + t's unit of 4-bit values. `half` counts through all of the panel's steps.
  char* Unit(int64_t half, int t) const {
    return &image.weights[half / 2 * StepBytes(matrix.layout) +
                          UnitOffset(matrix.layout, half % 2, 0, 4 * quad + t)];
  }

  void Fp8() const {
    const auto* from = RowOf<uint8_t>(source.weight, row);
    const auto* scales = RowOf<float>(source.scales, row / spec.group_rows);
    const int64_t entry = matrix.record_bytes == kMaxRecordBytes ? 4 * quad + member : member;
    for (int column = 0; column < matrix.columns; column += kHalfColumns) {
      const int64_t group = spec.group_columns > 0 ? column / spec.group_columns : 0;
      if (std::abs(scales[group]) < kLeastScale) continue;
      std::memcpy(&image.scales[group * matrix.record_bytes + entry * 4], scales + group, 4);
      uint16_t pairs[kHalfColumns / 2] = {};
      std::memcpy(pairs, from + column, std::min(kHalfColumns, matrix.columns - column));
      char* const step = &image.weights[int64_t{column / kStepColumns} * StepBytes(matrix.layout)];
      for (int pair = 0; pair < kHalfColumns / 2; ++pair) {
        const int piece = column % kStepColumns / 16 + pair / 8;
        std::memcpy(step + PieceOffset(QuadRow(quad, member), piece) + PairOffset(pair % 8),
                    &pairs[pair], 2);
      }
    }
  }

  void FourBits(const PairTable& table) const {
    const auto* from = RowOf<uint8_t>(source.weight, row);
    for (int half = 0; half < matrix.columns / kHalfColumns; ++half, from += kHalfColumns / 2) {
      for (int t = 0; t < 4; ++t) {
        const uint32_t word = table[0][from[t]] | table[1][from[4 + t]] | table[2][from[8 + t]] |
                              table[3][from[12 + t]];
        std::memcpy(Unit(half, t) + 4 * member, &word, 4);
      }
    }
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
};

}  // namespace

void PackPanel(const ExpertdExpertsSpec& spec, const PackedMatrix& matrix,
               const MatrixSource (&sources)[2], int panel, PanelImage& image) {
  image.weights.assign(int64_t{matrix.steps} * StepBytes(matrix.layout), 0);
  image.scales.assign(int64_t{matrix.groups} * matrix.record_bytes, 0);
  image.bias.fill(0);
  if (ScaleDType(spec) == EXPERTD_F32) {
    // GEMMs divide by these scales, so padding and groups of zeros get 1.
    constexpr float kOne = 1;
    for (size_t at = 0; at < image.scales.size(); at += 4) std::memcpy(&image.scales[at], &kOne, 4);
  }
  for (int place = 0; place < kPanelRows; ++place) {
    const MatrixSource& source = sources[place % 2];
    const int64_t row = (int64_t{panel} * kPanelRows + place) / (matrix.gated ? 2 : 1);
    if (row >= source.weight.shape[0]) break;
    if (Present(source.bias)) image.bias[place] = static_cast<const float*>(source.bias.data)[row];
    const RowPacker packer{spec, matrix, source, row, place / 4, place % 4, image};
    switch (spec.format) {
      case EXPERTD_WEIGHTS_PLAIN:
        packer.Plain();
        break;
      case EXPERTD_WEIGHTS_FP8:
        packer.Fp8();
        break;
      case EXPERTD_WEIGHTS_MXFP4:
        packer.FourBits(kMxfp4Pairs);
        break;
      case EXPERTD_WEIGHTS_INT4:
        packer.FourBits(kInt4Pairs);
        break;
    }
  }
}

}  // namespace expertd::cuda
