// The order of inputs that goes with the panels which simd/moe/images.h makes of an image.

#ifndef EXPERTD_KERNELS_CPU_MOE_INPUT_ORDER_H_
#define EXPERTD_KERNELS_CPU_MOE_INPUT_ORDER_H_

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/runtime/isa.h"

namespace expertd::cpu {

// Which of its word's eight inputs a kernel takes a nibble for.
constexpr int InputOfNibble(PanelLayout layout, int nibble) {
  if (layout == PanelLayout::kInputPairs) return nibble % 4 * 2 + nibble / 4;
  return layout == PanelLayout::kInputQuads ? nibble % 2 * 4 + nibble / 2 : nibble;
}

// Which column of half a step a nibble of one of its four words has.
constexpr int ColumnOfNibble(const FormatTraits& format, int word, int nibble) {
  const int n = nibble % 4;
  int t = word, p = NibbleOfPair(n);
  if (format.groups.columns == 16) {  // See SeparateGroups.
    t = word % 2 * 2 + n % 2;
    p = word / 2 * 2 + n / 2;
  }
  return 8 * p + 2 * t + nibble / 4;
}

// For quantised weights.
constexpr InputOrder InputOrderFor(const FormatTraits& format, PanelLayout layout) {
  InputOrder order = {};
  for (int i = 0; i < 32; ++i) {
    if (format.bits == 4) {
      order[i / 8 * 8 + InputOfNibble(layout, i % 8)] = ColumnOfNibble(format, i / 8, i % 8);
    } else {
      order[i] = i / 16 * 16 + i % 16 / 4 * 2 + i % 2 + i % 4 / 2 * 8;
    }
  }
  return order;
}

// `count` is a multiple of 32.
template <typename Operand>
void Reorder(const InputOrder& order, Operand* row, int64_t count) {
  for (Operand* const end = row + count; row < end; row += order.size()) {
    Operand plain[32];
    std::copy_n(row, order.size(), plain);
    for (size_t i = 0; i < order.size(); ++i) row[i] = plain[order[i]];
  }
}

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_MOE_INPUT_ORDER_H_
