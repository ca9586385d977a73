#include "kernels/cpu/moe/panel_queue.h"

#include <algorithm>
#include <atomic>

namespace expertd::cpu {
namespace {

// Costs count multiplications. Fetching a weight takes about as long as this many.
constexpr int64_t kFetchCost = 8;
constexpr int64_t kMinWorkerCost = kFetchCost << 17;
constexpr int64_t kMinRunCost = kFetchCost << 15;
// A few milliseconds, so that a long call can pause between runs.
constexpr int64_t kMaxRunCost = int64_t{1} << 29;
// A run takes this part of a thread's share of what remains, so a thread that proves
// several times slower than the rest still holds nobody up.
constexpr int64_t kRunsPerShare = 4;

int64_t Cost(const Block& block) { return std::max<int64_t>(block.rows, kFetchCost); }

}  // namespace

PanelQueue::PanelQueue(BumpAllocator& allocator, const ThreadPool& pool, int64_t experts,
                       int64_t max_rows)
    : nodes_(pool.nodes()),
      cursors_(allocator.Take<Cursor>(std::ssize(nodes_))),
      blocks_(allocator.Take<Block>(experts + max_rows / kMaxPanelRows)) {}

// An expert's blocks are equal. The largest go first, so that the last runs can be short.
void PanelQueue::Fill(const SlotSort& sort) {
  block_count_ = cost_ = loop_ = 0;
  std::fill_n(cursors_, nodes_.size(), Cursor{});
  for (int32_t expert = 0; expert < sort.buckets; ++expert) {
    const int32_t end = sort.first_row[expert + 1];
    for (int32_t row = sort.first_row[expert]; row < end;) {
      const int32_t rows = CeilDiv(end - row, CeilDiv(end - row, kMaxPanelRows));
      blocks_[block_count_++] = {expert, row, rows};
      row += rows;
    }
  }
  std::sort(blocks_, blocks_ + block_count_,
            [](const Block& a, const Block& b) { return a.rows > b.rows; });
  for (int64_t i = block_count_ - 1; i >= 0; --i) {
    blocks_[i].later_cost = cost_;
    cost_ += Cost(blocks_[i]);
  }
}

int64_t PanelQueue::Workers(const PackedMatrix& matrix) const {
  const int64_t worth = CeilDiv(cost_ * matrix.panels * matrix.PanelElements(), kMinWorkerCost);
  return std::min(worth, block_count_ * matrix.panels);
}

std::optional<PanelQueue::Run> PanelQueue::Claim(const PackedMatrix& matrix) {
  const int nodes = std::ssize(nodes_), home = CurrentNode(nodes_);
  std::optional<Run> run;
  for (int i = 0; !run && i < nodes; ++i) run = ClaimOnNode(matrix, (home + i) % nodes);
  return run;
}

std::optional<PanelQueue::Run> PanelQueue::ClaimOnNode(const PackedMatrix& matrix, int node) {
  const Range panels = matrix.shares[node].panels;
  const int64_t parts = kRunsPerShare * nodes_[node].threads;
  const std::atomic_ref<int64_t> cursor(cursors_[node].taken[loop_]);
  for (int64_t taken = cursor.load(); taken < block_count_ * panels.size();) {
    const Block& block = blocks_[taken / panels.size()];
    const int64_t first = panels.begin + taken % panels.size();
    const int64_t left = panels.end - first;
    const int64_t remaining = left + block.later_cost * panels.size() / Cost(block);
    const int64_t panel_cost = Cost(block) * matrix.PanelElements();
    const int64_t count =
        std::min(left, std::clamp(remaining / parts, CeilDiv(kMinRunCost, panel_cost),
                                  CeilDiv(kMaxRunCost, panel_cost)));
    if (cursor.compare_exchange_weak(taken, taken + count)) {
      return Run{&block, {first, first + count}};
    }
  }
  return std::nullopt;
}

}  // namespace expertd::cpu
