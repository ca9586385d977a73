// The segments' tokens are taken in chunks that fit a bounded scratch. For each:
//   1. Range-check the ids, and sort the slots by expert into rows.
//   2. Convert x to operands, once per token, or once per row if the kernel cannot gather or the
//      experts have activation order.
//   3. h = activation(x * gate, x * up), for all experts in one parallel loop.
//   4. y = h * down, likewise. A kernel with integer products first splits h, as it did x.
//   5. Sum each token's rows of y in slot order.
// Every value is summed by one thread in one order, so its bits depend neither on
// the threads nor on the other tokens.

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include "kernels/abi/base/half.h"
#include "kernels/cpu/moe/experts.h"
#include "kernels/cpu/moe/input_order.h"
#include "kernels/cpu/moe/panel_queue.h"
#include "kernels/cpu/moe/sort.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

// Each chunk reads the weights again, so it should give an expert many rows.
constexpr int64_t kChunkBytes = 256 << 20;

struct Token {
  const ExpertdMoeSegment* segment;
  int64_t index;  // Within the segment.
};

struct Buffer {
  char* Row(int64_t row) const { return data + row * pitch; }

  char* data;
  int64_t pitch;  // In bytes.
};

int64_t TopK(const FusedMoeCall& call) { return call.segments[0].topk_ids.shape[1]; }

std::span<const ExpertdMoeSegment> Segments(const FusedMoeCall& call) {
  return std::span(call.segments).first(call.args.segment_count);
}

float Round(float value, ExpertdDType dtype) {
  if (dtype == EXPERTD_F32) return value;
  return dtype == EXPERTD_BF16 ? Bf16ToFloat(FloatToBf16(value)) : F16ToFloat(FloatToF16(value));
}

int64_t Pitch(int64_t width, ExpertdDType dtype) {
  return PaddedWidth(CeilDiv(width * ElementBytes(dtype), sizeof(float))) * sizeof(float);
}

// to[j] = from[order[j]], for elements of kBytes.
template <int64_t kBytes>
void Gather(std::span<const int32_t> order, const char* from, char* to) {
  for (const int32_t column : order) {
    std::memcpy(to, from + column * kBytes, kBytes);
    to += kBytes;
  }
}

struct Scratch {
  Scratch(BumpAllocator& allocator, const ThreadPool& pool, const FusedMoeCall& call,
          const Experts& experts)
      : x{.pitch = Pitch(experts.gate_up().depth, call.kernel->operand)},
        h{.pitch =
              Pitch(experts.gate_up().panels * experts.gate_up().outputs, call.kernel->operand)},
        y{.pitch = Pitch(experts.down().panels * experts.down().outputs, EXPERTD_F32)},
        x_by_row(call.kernel->evenly_spaced_rows || experts.spec().act_order),
        x_copies(x_by_row ? TopK(call) : 1),
        max_tokens(MaxTokens(call, x_copies * x.pitch + TopK(call) * (h.pitch + y.pitch))),
        sort(allocator, max_tokens * TopK(call), experts.spec().experts),
        queue(allocator, pool, experts.spec().experts, max_tokens * TopK(call)) {
    const int64_t rows = max_tokens * TopK(call);
    tokens = allocator.Take<Token>(max_tokens);
    token_of_row = allocator.Take<int32_t>(rows);
    x.data = allocator.Take<char>((max_tokens * x_copies + kRowSlack) * x.pitch);
    h.data = allocator.Take<char>((rows + kRowSlack) * h.pitch);
    y.data = allocator.Take<char>(rows * y.pitch);
    if (experts.images())
      workspaces = allocator.Take<char>(pool.threads() * ImageProduct::kWorkspaceBytes);
  }

  static int64_t MaxTokens(const FusedMoeCall& call, int64_t token_bytes) {
    int64_t total = 0;
    for (const ExpertdMoeSegment& segment : Segments(call)) total += segment.x.shape[0];
    return std::min(total, CeilDiv(kChunkBytes, token_bytes));
  }

  Buffer x;          // [tokens or rows, H] operands
  Buffer h;          // [rows, I] operands
  Buffer y;          // [rows, H] f32
  bool x_by_row;     // Otherwise by token.
  int64_t x_copies;  // Of a token, at most.
  int64_t max_tokens;
  SlotSort sort;
  PanelQueue queue;
  Token* tokens;
  int32_t* token_of_row;
  char* workspaces = nullptr;  // For images: one for each thread.
};

class Chunk {
 public:
  Chunk(Device& device, const FusedMoeCall& call, Scratch& scratch, int64_t tokens)
      : device_(device),
        args_(call.args),
        experts_(Unwrap(call.args.experts)),
        spec_(experts_.spec()),
        kernel_(*call.kernel),
        panel_columns_(experts_.isa().panel_columns),
        scratch_(scratch),
        tokens_(tokens),
        top_k_(TopK(call)) {
    const FormatTraits& format = FormatTraitsOf(spec_.format);
    if (experts_.images() && format.quantised()) order_ = InputOrderFor(format, kernel_.layout);
  }

  void Run() {
    SortSlots();
    scratch_.queue.Fill(scratch_.sort);
    ThreadPool& pool = device_.pool;
    pool.ForEachRow(tokens_ * scratch_.x_copies, scratch_.x.pitch,
                    [this](int64_t index) { ConvertInput(index); });
    const PanelQueue::Next down = {experts_.down(), [this](const Block& block, Range panels) {
                                     const ImageMatrix& matrix = experts_.images()->down;
                                     const int32_t image = ImageOf(block.expert);
                                     return std::span<const char>(matrix.Panel(image, panels.begin),
                                                                  matrix.Panel(image, panels.end));
                                   }};
    Multiply(experts_.gate_up(), &Images::gate_up, &Chunk::GateUp,
             experts_.images() ? &down : nullptr);
    if (kernel_.split != nullptr) {
      pool.ForEachRow(scratch_.sort.first_row[spec_.experts], scratch_.h.pitch,
                      [this](int64_t row) { Split(scratch_.h.Row(row), experts_.down()); });
    }
    Multiply(experts_.down(), &Images::down, &Chunk::Down);
    pool.ForEachRow(tokens_, top_k_ * scratch_.y.pitch, [this](int64_t token) { Sum(token); });
  }

 private:
  // The stored expert of a slot, or -1.
  int32_t ReadExpert(const Token& token, int64_t k) const {
    const ExpertdMoeSegment& segment = *token.segment;
    const bool mapped = Present(segment.expert_map);
    const int64_t id = IndexAt(segment.topk_ids, token.index, k);
    if (id == -1) return -1;
    if (id < 0 || id >= (mapped ? segment.expert_map.shape[0] : args_.global_experts)) {
      Report(segment.status, {EXPERTD_INDEX_TOPK_IDS, token.index * top_k_ + k, id});
      return -1;
    }
    if (mapped) return MapExpert(segment.expert_map, id, spec_.experts, segment.status);
    const int64_t stored = id - args_.first_expert;
    return stored >= 0 && stored < spec_.experts ? stored : -1;
  }

  int32_t ImageOf(int32_t expert) const {
    return Present(args_.images) ? Data<int32_t>(args_.images)[expert] : expert;
  }

  void SortSlots() const {
    const SlotSort& sort = scratch_.sort;
    for (int64_t token = 0; token < tokens_; ++token) {
      for (int64_t k = 0; k < top_k_; ++k) {
        const int32_t expert = ReadExpert(scratch_.tokens[token], k);
        sort.bucket[token * top_k_ + k] = expert >= 0 && ImageOf(expert) >= 0 ? expert : -1;
      }
    }
    sort.Sort(tokens_ * top_k_);
    for (int64_t slot = 0; slot < tokens_ * top_k_; ++slot) {
      if (sort.row[slot] >= 0) scratch_.token_of_row[sort.row[slot]] = slot / top_k_;
    }
  }

  void Convert(const void* from, float scale, void* to, ExpertdDType to_dtype) const {
    RowSum row;
    row.Add(from, scale);
    device_.isa.sum_rows(row, spec_.dtype, {to, to_dtype, spec_.hidden});
  }

  // Of a slot if x is by row, and otherwise of a token.
  void ConvertInput(int64_t index) const {
    const int64_t token = index / scratch_.x_copies;
    const std::span<const int32_t> rows(scratch_.sort.row + token * top_k_, top_k_);
    const int32_t row = scratch_.x_by_row ? scratch_.sort.row[index] : std::ranges::max(rows);
    if (row < 0) return;
    const auto [segment, in_segment] = scratch_.tokens[token];
    const char* x = Row(segment->x, in_segment);
    char* const staged = scratch_.y.Row(index);  // y is not in use yet.
    if (spec_.act_order) {
      const std::span order(experts_.ColumnOrder(ImageOf(scratch_.sort.bucket[index])),
                            spec_.hidden);
      spec_.dtype == EXPERTD_F32 ? Gather<4>(order, x, staged) : Gather<2>(order, x, staged);
      x = staged;
    }
    if (args_.weight_on_input) {
      const float rounded = Round(*Row<float>(segment->topk_weights, in_segment), spec_.dtype);
      Convert(x, rounded, staged, spec_.dtype);
      x = staged;
    }
    WriteOperands(x, scratch_.x.Row(scratch_.x_by_row ? row : token));
  }

  void WriteOperands(const char* x, char* operands) const {
    const ExpertdDType operand = kernel_.operand;
    Convert(x, 1, operands, operand);
    std::fill(operands + spec_.hidden * ElementBytes(operand),
              operands + experts_.gate_up().depth * ElementBytes(operand), 0);
    if (order_ && operand == EXPERTD_F32) {
      Reorder(*order_, reinterpret_cast<float*>(operands), experts_.gate_up().depth);
    } else if (order_) {
      Reorder(*order_, reinterpret_cast<uint16_t*>(operands), experts_.gate_up().depth);
    }
    if (kernel_.split != nullptr) Split(operands, experts_.gate_up());
  }

  void Split(char* row, const PackedMatrix& matrix) const {
    kernel_.split(reinterpret_cast<float*>(row), matrix.depth, matrix.block_depth);
  }

  using Rows = const void* [kMaxPanelRows];

  // Multiplies every block by every run of the matrix's panels. `describe` adds the product's rows
  // and results.
  void Multiply(const PackedMatrix& matrix, const ImageMatrix Images::* in_images,
                void (Chunk::*describe)(const Block&, int64_t, Rows&, PanelProduct&) const,
                const PanelQueue::Next* next = nullptr) const {
    const auto multiply = [&](const Block& block, Range panels, int thread) {
      Rows rows;
      PanelProduct product = {.rows = std::span(rows, block.rows),
                              .panel_count = panels.size(),
                              .depth = matrix.depth,
                              .block_depth = matrix.block_depth,
                              .dtype = spec_.dtype};
      (this->*describe)(block, panels.begin * matrix.outputs, rows, product);
      if (const std::optional<Images>& images = experts_.images()) {
        return device_.isa.multiply_image(
            {product, kernel_, panel_columns_, FormatTraitsOf(spec_.format), *images.*in_images,
             ImageOf(block.expert), static_cast<int32_t>(panels.begin), order_ ? &*order_ : nullptr,
             scratch_.workspaces + thread * ImageProduct::kWorkspaceBytes});
      }
      product.panels = matrix.Panel(block.expert, panels.begin);
      product.bias = matrix.Bias(block.expert, panels.begin);
      product.global_scales = matrix.GlobalScales(block.expert, panels.begin);
      kernel_.multiply(product);
    };
    scratch_.queue.ForEachRun(device_.pool, matrix, next, multiply);
  }

  void GateUp(const Block& block, int64_t first_output, Rows& rows, PanelProduct& product) const {
    for (int i = 0, row = block.first_row; i < block.rows; ++i, ++row) {
      rows[i] = scratch_.x.Row(scratch_.x_by_row ? row : scratch_.token_of_row[row]);
    }
    product.row_pitch = scratch_.x.pitch;
    product.activation = &spec_.activation;
    product.gated = spec_.gated != 0;
    product.out = scratch_.h.Row(block.first_row) + first_output * ElementBytes(kernel_.operand);
    product.out_pitch = scratch_.h.pitch;
  }

  void Down(const Block& block, int64_t first_output, Rows& rows, PanelProduct& product) const {
    for (int i = 0; i < block.rows; ++i) rows[i] = scratch_.h.Row(block.first_row + i);
    product.row_pitch = scratch_.h.pitch;
    product.out = scratch_.y.Row(block.first_row) + first_output * sizeof(float);
    product.out_pitch = scratch_.y.pitch;
  }

  void Sum(int64_t token) const {
    const auto [segment, index] = scratch_.tokens[token];
    const float* const weights = Row<float>(segment->topk_weights, index);
    RowSum sum;
    for (int64_t k = 0; k < top_k_; ++k) {
      const int32_t row = scratch_.sort.row[token * top_k_ + k];
      if (row >= 0) sum.Add(scratch_.y.Row(row), args_.weight_on_input ? 1 : weights[k]);
    }
    device_.isa.sum_rows(
        sum, EXPERTD_F32,
        {.data = Row(segment->out, index),
         .dtype = segment->out.dtype,
         .width = spec_.hidden,
         .addend = Present(segment->addend) ? Row<float>(segment->addend, index) : nullptr});
  }

  Device& device_;
  const ExpertdFusedMoeArgs& args_;
  const Experts& experts_;
  const ExpertdExpertsSpec& spec_;
  const PanelKernel& kernel_;
  const int64_t panel_columns_;  // Of the kernel.
  Scratch& scratch_;
  const int64_t tokens_;
  const int64_t top_k_;
  std::optional<InputOrder> order_;
};

}  // namespace

FusedMoeCall::FusedMoeCall(const ExpertdFusedMoeArgs& borrowed, const Isa& isa)
    : kernel(FindKernel(isa, Unwrap(borrowed.experts).spec())), args(borrowed) {
  for (int64_t i = 0; i < args.segment_count; ++i) segments[i] = *borrowed.segments[i];
  args.segments = nullptr;
}

uint64_t ScratchBytes(const Device& device, const FusedMoeCall& call) {
  BumpAllocator allocator(nullptr);
  const Scratch counted(allocator, device.pool, call, Unwrap(call.args.experts));
  return allocator.bytes();
}

void Run(Device& device, const FusedMoeCall& call, void* scratch) {
  BumpAllocator allocator(scratch);
  Scratch placed(allocator, device.pool, call, Unwrap(call.args.experts));
  int64_t tokens = 0;
  for (const ExpertdMoeSegment& segment : Segments(call)) {
    for (int64_t index = 0; index < segment.x.shape[0]; ++index) {
      placed.tokens[tokens++] = {&segment, index};
      if (tokens < placed.max_tokens) continue;
      Chunk(device, call, placed, tokens).Run();
      tokens = 0;
    }
  }
  if (tokens > 0) Chunk(device, call, placed, tokens).Run();
}

}  // namespace expertd::cpu
