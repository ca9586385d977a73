// For each chunk of the tokens, whose slots are sorted into rows (batch.h):
//   1. Convert x to operands, once per token, or once per row if the kernel cannot gather or the
//      experts have activation order.
//   2. h = activation(x * gate, x * up), for all experts in one parallel loop.
//   3. y = h * down, likewise. A kernel with integer products first splits h, as it did x.
// Every value is summed by one thread in one order, so its bits depend neither on
// the threads nor on the other tokens.

#include <algorithm>
#include <optional>
#include <span>

#include "kernels/cpu/moe/batch.h"
#include "kernels/cpu/moe/experts.h"
#include "kernels/cpu/moe/input_order.h"
#include "kernels/cpu/moe/panel_queue.h"
#include "kernels/cpu/runtime/ops.h"

namespace expertd::cpu {
namespace {

constexpr int64_t kManyRows = 32;  // For an expert, on average.

class PanelMoe {
 public:
  PanelMoe(BumpAllocator& scratch, const Device& device, const FusedMoeCall& call)
      : isa_(device.isa),
        experts_(Unwrap(call.args.experts)),
        spec_(experts_.spec()),
        kernel_(*call.kernel),
        h_(experts_.gate_up().padded_outputs(), kernel_.operand),
        batch_(scratch, device, call,
               {kernel_.operand, kernel_.evenly_spaced_rows, h_.pitch, kernel_.result}),
        queue_(scratch, device.pool, spec_.experts, batch_.max_rows()),
        workspace_bytes_(WorkspaceBytes()) {
    h_.Take(scratch, batch_.max_rows() + kRowSlack);
    workspaces_ = scratch.Take<char>(device.pool.threads() * workspace_bytes_);
    if (!experts_.images()) return;
    const FormatTraits& format = FormatTraitsOf(spec_.format);
    if (format.quantised()) order_ = InputOrderFor(format, kernel_.layout);
  }

  void Run(ThreadPool& pool) {
    batch_.ForEachChunk(pool, [&] {
      queue_.Fill(batch_.sort());
      pool.ForEachRow(batch_.input_count(), RowCost(batch_.input_pitch()),
                      [this](int64_t input) { ConvertInput(input); });
      Multiply(pool, experts_.gate_up(), &Images::gate_up, &PanelMoe::GateUp);
      if (kernel_.split != nullptr) {
        pool.ForEachRow(batch_.sort().first_row[spec_.experts], RowCost(h_.pitch),
                        [this](int64_t row) { Split(h_.Row(row), experts_.down()); });
      }
      Multiply(pool, experts_.down(), &Images::down, &PanelMoe::Down);
    });
  }

 private:
  int64_t WorkspaceBytes() const {
    if (experts_.images()) return ImageProduct::kWorkspaceBytes;
    if (kernel_.workspace_bytes == nullptr) return 0;
    return kernel_.workspace_bytes(std::max(experts_.gate_up().depth, experts_.down().depth));
  }

  // Splitting a row takes about as long as moving eight times its bytes.
  int64_t RowCost(int64_t bytes) const { return kernel_.split == nullptr ? bytes : 8 * bytes; }

  void ConvertInput(int64_t input) const {
    char* const operands = batch_.ReadInput(input);
    if (operands == nullptr) return;
    const int64_t depth = experts_.gate_up().depth;
    if (order_ && kernel_.operand == EXPERTD_F32) {
      Reorder(*order_, reinterpret_cast<float*>(operands), depth);
    } else if (order_) {
      Reorder(*order_, reinterpret_cast<uint16_t*>(operands), depth);
    }
    if (kernel_.split != nullptr) Split(operands, experts_.gate_up());
  }

  void Split(char* row, const PackedMatrix& matrix) const {
    kernel_.split(reinterpret_cast<float*>(row), matrix.depth, matrix.block_depth);
  }

  using Rows = const void* [kMaxPanelRows];

  // Multiplies every block by every run of the matrix's panels. `describe` adds the product's rows
  // and results.
  void Multiply(ThreadPool& pool, const PackedMatrix& matrix, const ImageMatrix Images::* in_images,
                void (PanelMoe::*describe)(const Block&, int64_t, Rows&, PanelProduct&) const) {
    queue_.ForEachRun(pool, matrix, [&](const Block& block, Range panels, int thread) {
      char* const workspace = workspaces_ + thread * workspace_bytes_;
      Rows rows;
      PanelProduct product = {.rows = std::span(rows, block.rows),
                              .panel_count = panels.size(),
                              .depth = matrix.depth,
                              .block_depth = matrix.block_depth,
                              .dtype = spec_.dtype};
      (this->*describe)(block, panels.begin * matrix.outputs, rows, product);
      if (const std::optional<Images>& images = experts_.images()) {
        return isa_.multiply_image(
            {product, kernel_, experts_.isa().panel_columns, FormatTraitsOf(spec_.format),
             *images.*in_images, batch_.ImageOf(block.expert), static_cast<int32_t>(panels.begin),
             order_ ? &*order_ : nullptr, workspace});
      }
      product.panels = matrix.Panel(block.expert, panels.begin);
      product.bias = matrix.Bias(block.expert, panels.begin);
      product.global_scales = matrix.GlobalScales(block.expert, panels.begin);
      product.workspace = workspace;
      kernel_.multiply(product);
    });
  }

  void GateUp(const Block& block, int64_t first_output, Rows& rows, PanelProduct& product) const {
    for (int i = 0; i < block.rows; ++i) rows[i] = batch_.InputOf(block.first_row + i);
    product.row_pitch = batch_.input_pitch();
    product.activation = &spec_.activation;
    product.gated = spec_.gated != 0;
    product.out = h_.Row(block.first_row) + first_output * ElementBytes(kernel_.operand);
    product.out_pitch = h_.pitch;
  }

  void Down(const Block& block, int64_t first_output, Rows& rows, PanelProduct& product) const {
    for (int i = 0; i < block.rows; ++i) rows[i] = h_.Row(block.first_row + i);
    product.row_pitch = h_.pitch;
    product.out = batch_.y().Row(block.first_row) + first_output * ElementBytes(kernel_.result);
    product.out_pitch = batch_.y().pitch;
  }

  const Isa& isa_;
  const Experts& experts_;
  const ExpertdExpertsSpec& spec_;
  const PanelKernel& kernel_;
  RowBuffer h_;  // [rows, I] operands
  Batch batch_;
  PanelQueue queue_;
  const int64_t workspace_bytes_;
  char* workspaces_ = nullptr;       // One for each thread.
  std::optional<InputOrder> order_;  // For images.
};

}  // namespace

FusedMoeCall::FusedMoeCall(const ExpertdFusedMoeArgs& borrowed, const Isa& isa)
    : kernel(FindKernel(isa, Unwrap(borrowed.experts).spec())), args(borrowed) {
  for (int64_t i = 0; i < args.segment_count; ++i) segments[i] = *borrowed.segments[i];
  args.segments = nullptr;
  if (kernel->for_many_rows != nullptr && !HasFewerRows(borrowed, kManyRows))
    kernel = kernel->for_many_rows;
}

uint64_t ScratchBytes(const Device& device, const FusedMoeCall& call) {
  BumpAllocator allocator(nullptr);
  const PanelMoe counted(allocator, device, call);
  return allocator.bytes();
}

void Run(Device& device, const FusedMoeCall& call, void* scratch) {
  BumpAllocator allocator(scratch);
  PanelMoe(allocator, device, call).Run(device.pool);
}

}  // namespace expertd::cpu
