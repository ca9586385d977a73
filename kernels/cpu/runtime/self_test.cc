#include "kernels/cpu/runtime/self_test.h"

#include <array>
#include <vector>

#include "kernels/abi/base/half.h"

namespace expertd::cpu {
namespace {

// Enough for every shape of tile, for several slices, and for a short last block.
constexpr int64_t kRows = 37;
constexpr int64_t kDepth = 608;

// From -8 to 7, without a pattern that a misplaced row or column could hide in.
std::vector<uint16_t> SmallIntegers(int64_t count, uint32_t seed) {
  std::vector<uint16_t> values(count);
  for (uint16_t& value : values) {
    seed = seed * 1664525 + 1013904223;
    value = FloatToBf16(static_cast<float>(seed >> 28) - 8);
  }
  return values;
}

// As INT4 blocks, these values are small scales and arbitrary codes.
std::vector<uint16_t> Panel(const PanelKernel& kernel, int64_t columns) {
  std::vector<uint16_t> panel = SmallIntegers(kDepth * columns, 2);
  if (kernel.compact != nullptr) {
    panel.insert(panel.begin(), kernel.header_bytes(kDepth) / sizeof(uint16_t), 0);
    kernel.compact(reinterpret_cast<char*>(panel.data()), kDepth);
  }
  return panel;
}

std::vector<float> Multiply(const PanelKernel& kernel, int64_t columns) {
  const std::vector<uint16_t> x = SmallIntegers((kRows + kRowSlack) * kDepth, 1);
  const std::vector<uint16_t> weights = Panel(kernel, columns);
  std::vector<float> bias(columns);
  for (size_t i = 0; i < bias.size(); ++i) bias[i] = i;
  std::array<const void*, kRows> rows;
  for (int64_t r = 0; r < kRows; ++r) rows[r] = &x[r * kDepth];
  std::vector<float> out(kRows * columns);
  kernel.multiply({.rows = rows,
                   .row_pitch = kDepth * sizeof(uint16_t),
                   .panels = reinterpret_cast<const char*>(weights.data()),
                   .bias = bias.data(),
                   .panel_count = 1,
                   .depth = kDepth,
                   .block_depth = kMaxBlockDepth,
                   .dtype = EXPERTD_BF16,
                   .out = reinterpret_cast<char*>(out.data()),
                   .out_pitch = columns * ElementBytes(EXPERTD_F32)});
  return out;
}

}  // namespace

bool MultiplyAlike(const Isa& tested, const Isa& trusted) {
  const auto alike = [&](const PanelKernel PanelKernels::* format) {
    return Multiply(tested.bf16->*format, tested.panel_columns) ==
           Multiply(trusted.bf16->*format, trusted.panel_columns);
  };
  return alike(&PanelKernels::plain) && alike(&PanelKernels::int4);
}

}  // namespace expertd::cpu
