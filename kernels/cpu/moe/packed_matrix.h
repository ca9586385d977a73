// The layout of experts' weights in the CPU's memory.
//
// A matrix is cut into panels, each holding all the inputs (the depth) of as many
// outputs (columns) as fit one register tile, in the order in which they are
// multiplied, so an expert is read as one sequential stream. A gated panel has gate
// columns as its first half and the matching up columns as its second. Padding is zero.
// Quantised weights keep their bits, and their scales lie among them: see BlockLayout.
// A kernel may compact its panels, and the memory that this saves goes back to the system.
//
// Each NUMA node holds some of the panels of every expert, so that even one token draws on
// the bandwidth of all.

#ifndef EXPERTD_KERNELS_CPU_MOE_PACKED_MATRIX_H_
#define EXPERTD_KERNELS_CPU_MOE_PACKED_MATRIX_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/runtime/isa.h"

namespace expertd::cpu {

// One matrix of every expert.
struct PackedMatrix {
  // What one node holds.
  struct Share {
    Range panels;
    std::span<char> room;  // For the experts that are still to be stored.
  };

  int64_t PanelElements() const { return depth * columns; }
  int64_t padded_outputs() const { return panels * outputs; }
  char* Panel(int64_t expert, int64_t panel) const { return starts[expert * panels + panel]; }
  float* Bias(int64_t expert, int64_t panel) const { return Columns(bias, expert, panel); }
  float* GlobalScales(int64_t expert, int64_t panel) const {
    return Columns(global_scales, expert, panel);
  }
  float* Columns(float* all, int64_t expert, int64_t panel) const {
    return all == nullptr ? nullptr : all + (expert * panels + panel) * columns;
  }

  int64_t depth;        // Padded for the kernel.
  int64_t block_depth;  // Of quantised weights.
  int64_t columns;      // Of one panel.
  int64_t outputs;      // Of one panel: its columns, or half of them if it is gated.
  int64_t panels;       // Of one expert.
  int64_t header_bytes;
  int64_t panel_bytes;  // With the header, and before any compaction.
  std::vector<Share> shares;
  char** starts;  // [experts, panels]
  // [experts, panels, columns] each, or null for none.
  float* bias;
  float* global_scales;
};

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_MOE_PACKED_MATRIX_H_
