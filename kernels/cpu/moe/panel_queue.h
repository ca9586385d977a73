// Shares the products of all a call's experts with one matrix among the threads.
//
// The unit of work is one block of rows times one panel. A thread takes a run of panels from
// those on its own NUMA node, and turns to the other nodes when none is left. A run is a
// fraction of the work that remains, so the first are long streams of weights, and the last
// so short that the threads end together.

#ifndef EXPERTD_KERNELS_CPU_MOE_PANEL_QUEUE_H_
#define EXPERTD_KERNELS_CPU_MOE_PANEL_QUEUE_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/abi/base/support.h"
#include "kernels/cpu/moe/experts.h"
#include "kernels/cpu/moe/sort.h"
#include "kernels/cpu/runtime/thread_pool.h"

namespace expertd::cpu {

// Up to kMaxPanelRows consecutive rows of one expert.
struct Block {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
  int64_t later_cost;  // Of one panel, for all the blocks after this one.
};

// Lives in scratch.
class PanelQueue {
 public:
  PanelQueue(BumpAllocator& allocator, const ThreadPool& pool, int64_t experts, int64_t max_rows);

  // Cuts the sorted rows into blocks.
  void Fill(const SlotSort& sort);

  // Calls body(block, panels, thread) until each block has met each panel once. The panels of a
  // call are consecutive in memory. There may be two loops for each Fill.
  template <typename Body>
  void ForEachRun(ThreadPool& pool, const PackedMatrix& matrix, const Body& body) {
    pool.Drain(std::min<int64_t>(Workers(matrix), pool.threads()), [&](int thread) {
      const std::optional<Run> run = Claim(matrix);
      if (run) body(*run->block, run->panels, thread);
      return run.has_value();
    });
    ++loop_;
  }

 private:
  struct Run {
    const Block* block;
    Range panels;
  };

  struct alignas(64) Cursor {
    int64_t taken[2];  // In each loop: the units of one node, counted block by block.
  };

  // How many threads the work is worth.
  int64_t Workers(const PackedMatrix& matrix) const;
  std::optional<Run> Claim(const PackedMatrix& matrix);
  std::optional<Run> ClaimOnNode(const PackedMatrix& matrix, int node);

  const std::span<const Node> nodes_;
  Cursor* const cursors_;  // [nodes]
  Block* const blocks_;
  int64_t block_count_ = 0;
  int64_t cost_ = 0;  // Of one panel, for all the blocks.
  int loop_ = 0;
};

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_MOE_PANEL_QUEUE_H_
