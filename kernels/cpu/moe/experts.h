// Expert weights, packed for the best instruction set that takes them.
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

#ifndef EXPERTD_KERNELS_CPU_MOE_EXPERTS_H_
#define EXPERTD_KERNELS_CPU_MOE_EXPERTS_H_

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/abi/experts.h"
#include "kernels/abi/ops/fused_moe.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/runtime/pages.h"

namespace expertd::cpu {

// One matrix of every expert.
struct PackedMatrix {
  // What one node holds.
  struct Share {
    Range panels;
    std::span<char> room;  // For the experts that are still to be stored.
  };

  int64_t PanelElements() const { return depth * columns; }
  char* Panel(int64_t expert, int64_t panel) const { return starts[expert * panels + panel]; }
  float* Bias(int64_t expert, int64_t panel) const {
    return bias == nullptr ? nullptr : bias + (expert * panels + panel) * columns;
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
  float* bias;    // Null for none.
};

class Experts {
 public:
  Experts(Device& device, const ExpertdExpertsSpec& spec);

  ExpertdCode Allocate(ExpertdError* error);
  bool IsStored(int64_t expert) const { return down_.Panel(expert, 0) != nullptr; }
  // Once for each.
  void Store(int64_t expert, const ExpertdExpertSource& source);

  const ExpertdExpertsSpec& spec() const { return spec_; }
  const Isa& isa() const { return isa_; }
  // Null, or another instruction set that reads these panels, and is faster for few rows.
  const Isa* isa_for_few_rows() const {
    return FormatTraitsOf(spec_.format).quantised() ? isa_.for_few_rows : nullptr;
  }
  const PanelKernel& kernel() const { return kernel_; }
  const PackedMatrix& gate_up() const { return gate_up_; }
  const PackedMatrix& down() const { return down_; }
  uint64_t bytes() const { return pages_.get_deleter().bytes; }

 private:
  PackedMatrix Shape(int64_t inputs, int64_t outputs, bool gated) const;
  // Points the matrices into `base`, and returns the bytes that they take.
  uint64_t Place(void* base);
  // Stores one expert's panels. `pack` fills one of them.
  void Append(PackedMatrix& matrix, int64_t expert, const std::function<void(int64_t)>& pack);

  ThreadPool& pool_;
  const ExpertdExpertsSpec spec_;
  const Isa& isa_;
  const PanelKernel& kernel_;
  PackedMatrix gate_up_;
  PackedMatrix down_;
  Pages pages_;
  int64_t stored_ = 0;
};

inline Experts& Unwrap(ExpertdExperts* experts) { return *reinterpret_cast<Experts*>(experts); }
inline const Experts& Unwrap(const ExpertdExperts* experts) {
  return *reinterpret_cast<const Experts*>(experts);
}

// Which of the instruction sets that can run this call is the fastest.
const Isa& PreferredIsa(const ExpertdFusedMoeArgs& args);

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_MOE_EXPERTS_H_
