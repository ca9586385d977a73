#include "kernels/cpu/moe/pack.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "kernels/abi/base/support.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

// Inputs that are transposed at a time, so that their part of a panel stays in L1.
constexpr int64_t kPackDepth = 128;

// Copies `inputs` of a row to their places in a column, kGroup at a time.
template <int kGroup, typename Weight>
void Scatter(const Weight* row, Range inputs, int64_t columns, Weight* column) {
  int64_t i = inputs.begin;
  for (; i + kGroup <= inputs.end; i += kGroup) {
    std::memcpy(column + i * columns, row + i, kGroup * sizeof *row);
  }
  if (i < inputs.end) column[i * columns] = row[i];
}

template <typename Weight>
void PackPlain(const PanelKernel& kernel, const ExpertdTensor& weights, Range rows,
               const PanelPart& part) {
  const int64_t columns = part.matrix.columns;
  auto* const panel = reinterpret_cast<Weight*>(part.matrix.Panel(part.expert, part.panel) +
                                                part.matrix.header_bytes);
  const bool pairs = kernel.layout == PanelLayout::kInputPairs;
  const auto scatter = pairs ? Scatter<2, Weight> : Scatter<1, Weight>;
  for (int64_t input = 0; input < weights.shape[1]; input += kPackDepth) {
    const Range inputs = {input, std::min(weights.shape[1], input + kPackDepth)};
    for (int64_t i = 0; i < rows.size(); ++i) {
      scatter(Row<Weight>(weights, rows.begin + i), inputs, columns,
              panel + (pairs ? 2 : 1) * WordPlace(kernel, part.first_column + i, columns));
    }
  }
}

// Exchanges the bits of `mask` with those `distance` above them.
uint32_t SwapBits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t differing = (word ^ word >> distance) & mask;
  return word ^ differing ^ differing << distance;
}

uint32_t EvenNibblesFirst(uint32_t word) {
  return SwapBits(SwapBits(word, 0x00f000f0, 4), 0xff00, 8);
}
// The inverse of that.
uint32_t FirstNibblesLow(uint32_t word) {
  return SwapBits(SwapBits(word, 0xff00, 8), 0x00f000f0, 4);
}

// Copies `bytes` of a row to a column, a word at a time.
template <typename Word, auto kReorder = std::identity()>
void ScatterWords(const char* row, int64_t bytes, int64_t columns, char* column) {
  constexpr int64_t kWordBytes = sizeof(Word);
  int64_t i = 0;
  for (; i + kWordBytes <= bytes; i += kWordBytes) {
    Word word;
    std::memcpy(&word, row + i, sizeof word);
    word = kReorder(word);
    std::memcpy(column + i * columns, &word, sizeof word);
  }
  if (i < bytes) column[i * columns] = row[i];  // An odd number of FP8 values.
}

// How a row's quantised values become the words of its column.
using ScatterRow = void (*)(const char* row, int64_t bytes, int64_t columns, char* column);

void PackQuantised(const ExpertdExpertsSpec& spec, const PanelKernel& kernel, ScatterRow scatter,
                   const ExpertdMatrixSource& source, Range rows, const PanelPart& part) {
  const BlockLayout& layout = kernel.block;
  const int64_t columns = part.matrix.columns;
  const int64_t block_depth = part.matrix.block_depth;
  const int64_t block_row_bytes = block_depth / layout.word_inputs * layout.word_bytes;
  char* block = part.matrix.Panel(part.expert, part.panel);
  for (int64_t input = 0, byte = 0; input < part.matrix.depth;
       input += block_depth, byte += block_row_bytes) {
    const int64_t group = spec.group_columns == 0 ? 0 : input / spec.group_columns;
    const int64_t bytes = std::min(block_row_bytes, source.values.shape[1] - byte);
    char* const zeros = block + columns * layout.scale_bytes;
    char* const words = block + layout.HeaderBytes(columns);
    for (int64_t row = rows.begin, column = part.first_column; row < rows.end; ++row, ++column) {
      const int64_t group_row = row / spec.group_rows;
      char* const scale = block + column * layout.scale_bytes;
      std::memcpy(scale, Row(source.scales, group_row) + group * layout.scale_bytes,
                  layout.scale_bytes);
      if (source.scales.dtype == EXPERTD_F8_E4M3FN) *scale = static_cast<char>(E4m3ToE5m3(*scale));
      if (layout.zero_bytes > 0) zeros[column] = Row(source.zeros, group_row)[group];
      scatter(Row(source.values, row) + byte, bytes, columns,
              words + WordPlace(kernel, column, columns) * layout.word_bytes);
    }
    block = words + block_row_bytes * columns;
  }
}

}  // namespace

void Pack(const ExpertdExpertsSpec& spec, const PanelKernel& kernel,
          const ExpertdMatrixSource& source, const PanelPart& part) {
  const int64_t first_row = part.panel * part.matrix.outputs;
  const Range rows = {first_row, std::min(source.values.shape[0], first_row + part.matrix.outputs)};
  const PanelLayout layout = kernel.layout;
  const bool pairs = layout == PanelLayout::kInputPairs, quads = layout == PanelLayout::kInputQuads;
  switch (FormatTraitsOf(spec.format).values) {
    case ValueEncoding::kActivation:
      if (source.values.dtype == EXPERTD_F32) {
        PackPlain<float>(kernel, source.values, rows, part);
      } else {
        PackPlain<uint16_t>(kernel, source.values, rows, part);
      }
      break;
    case ValueEncoding::kE4m3:
    case ValueEncoding::kInt8:
      PackQuantised(spec, kernel, quads ? ScatterWords<uint32_t> : ScatterWords<uint16_t>, source,
                    rows, part);
      break;
    case ValueEncoding::kE2m1:
    case ValueEncoding::kUint4:
      PackQuantised(spec, kernel,
                    pairs   ? ScatterWords<uint32_t, EvenNibblesFirst>
                    : quads ? ScatterWords<uint32_t, FirstNibblesLow>
                            : ScatterWords<uint32_t>,
                    source, rows, part);
      break;
  }
  if (float* const scales = part.matrix.GlobalScales(part.expert, part.panel)) {
    std::fill_n(scales + part.first_column, rows.size(), source.global_scale);
  }
  if (Present(source.bias)) {
    std::copy_n(Data<float>(source.bias) + rows.begin, rows.size(),
                part.matrix.Bias(part.expert, part.panel) + part.first_column);
  }
}

}  // namespace expertd::cpu
