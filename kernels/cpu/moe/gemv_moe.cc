// One expert takes tens of microseconds, and has fewer panels than some hosts have cores. So panels
// are cut into *pieces* of a few steps, and the whole call is one parallel loop with no barrier.
//
// Threads claim work in one order: the tokens' inputs, every expert's pieces of gate and up, and
// then every expert's pieces of down. Whoever ends a panel adds up its pieces' sums, in their
// order, and whoever ends an expert's last panel of gate and up prepares h. A thread whose inputs
// are not ready prefetches its weights. It waits only for work that was claimed earlier, and so has
// begun.
//
// The pieces depend on the shape alone, so a token's bits depend neither on the threads nor on the
// other tokens.

#include "kernels/cpu/moe/gemv_moe.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "kernels/cpu/moe/batch.h"
#include "kernels/cpu/runtime/spin.h"

namespace expertd::cpu {
namespace {

constexpr int64_t kPieceSteps = 4;
// A run is the pieces that a thread claims at once: this part of its share of what remains, so that
// a core several times slower than the rest holds nobody up.
constexpr int64_t kRunsPerShare = 4;
constexpr int64_t kLeastRunBytes = 64 << 10;
constexpr int64_t kMostRunPieces = 256;  // So that a long call can pause between runs.
constexpr int64_t kLeastWorkerPieces = 4;
constexpr int64_t kMostAheadBytes = 384 << 10;  // Fits any core's second-level cache.

// Up to kMaxGemvRows consecutive rows of one expert.
struct GemvBlock {
  int32_t image;
  int32_t first_row;
  int32_t rows;
  // 0 once its rows of h are ready. Threads poll it, so the count below has its own cache line.
  int32_t unprepared;
  alignas(64) int32_t unfinished_panels;  // Of gate and up.
};

// One of the two products.
struct Stage {
  explicit Stage(const ImageMatrix& of)
      : matrix(of),
        panel_pieces(CeilDiv(of.steps, kPieceSteps)),
        pieces(panel_pieces * of.panels) {}

  // `piece` counts through the panels, which are consecutive.
  const char* Weights(int image, int64_t piece) const {
    return matrix.Panel(image, piece / panel_pieces) +
           piece % panel_pieces * kPieceSteps * StepBytes(matrix.layout);
  }
  // Of the block's rows.
  ImageSums* PieceSums(const GemvBlock& block, int64_t piece) const {
    return piece_sums + block.first_row * pieces + piece * block.rows;
  }

  const ImageMatrix& matrix;
  const int64_t panel_pieces;
  const int64_t pieces;                // Of an expert.
  ImageSums* piece_sums = nullptr;     // For panels that several runs share.
  int32_t* finished_pieces = nullptr;  // [blocks, panels], likewise.
};

void Prefetch(const char* from, const char* end) {
  for (; from < end; from += 64) __builtin_prefetch(from, /*rw=*/0, /*locality=*/2);
}

void AddRows(const ImageSums* from, int rows, ImageSums* __restrict to) {
  for (int r = 0; r < rows; ++r) {
    for (int place = 0; place < kPanelRows; ++place) to[r][place] += from[r][place];
  }
}

class GemvMoe {
 public:
  GemvMoe(BumpAllocator& scratch, const Device& device, const FusedMoeCall& call)
      : isa_(device.isa),
        spec_(Unwrap(call.args.experts).spec()),
        kernel_(*Unwrap(call.args.experts).gemv()),
        gate_up_(Unwrap(call.args.experts).images()->gate_up),
        down_(Unwrap(call.args.experts).images()->down),
        h_(gate_up_.matrix.outputs(), EXPERTD_F32),
        batch_(scratch, device, call,
               {.operand = EXPERTD_F32,
                .row_bytes = h_.pitch + BlockPieces() * int64_t{sizeof(ImageSums)}}),
        threads_(device.pool.threads()) {
    const int64_t rows = batch_.max_rows();
    const int64_t blocks = std::min(rows, spec_.experts + rows / kMaxGemvRows);
    blocks_ = scratch.Take<GemvBlock>(blocks);
    h_.Take(scratch, rows);
    for (Stage* stage : {&gate_up_, &down_}) {
      stage->piece_sums = scratch.Take<ImageSums>(rows * stage->pieces);
      stage->finished_pieces = scratch.Take<int32_t>(blocks * stage->matrix.panels);
    }
  }

  void Run(ThreadPool& pool) {
    batch_.ForEachChunk(pool, [&] {
      CutBlocks();
      next_input_ = next_piece_ = 0;
      unread_inputs_ = batch_.input_count();
      pool.Drain(std::min(threads_, CeilDiv(block_count_ * BlockPieces(), kLeastWorkerPieces)),
                 [this](int /*thread*/) { return ReadNextInput() || MultiplyNextRun(); });
    });
  }

 private:
  static int64_t Depth(const Stage& stage) { return int64_t{stage.matrix.steps} * kStepColumns; }
  int64_t BlockPieces() const { return gate_up_.pieces + down_.pieces; }

  // Blocks of more rows go first, so that the last runs are short.
  void CutBlocks() {
    block_count_ = 0;
    for (int32_t expert = 0; expert < spec_.experts; ++expert) {
      const int32_t end = batch_.sort().first_row[expert + 1];
      for (int32_t row = batch_.sort().first_row[expert]; row < end; row += kMaxGemvRows) {
        blocks_[block_count_++] = {.image = batch_.ImageOf(expert),
                                   .first_row = row,
                                   .rows = std::min(kMaxGemvRows, end - row),
                                   .unprepared = 1,
                                   .unfinished_panels = gate_up_.matrix.panels};
      }
    }
    std::ranges::sort(blocks_, blocks_ + block_count_, std::greater(), &GemvBlock::rows);
    for (const Stage* stage : {&gate_up_, &down_})
      std::fill_n(stage->finished_pieces, block_count_ * stage->matrix.panels, 0);
  }

  bool ReadNextInput() {
    if (next_input_ >= batch_.input_count()) return false;
    const int64_t input = next_input_++;
    if (input >= batch_.input_count()) return false;
    if (char* const operands = batch_.ReadInput(input))
      kernel_.prepare(reinterpret_cast<float*>(operands), Depth(gate_up_));
    --std::atomic_ref(unread_inputs_);
    return true;
  }

  bool MultiplyNextRun() {
    const int64_t first_down = block_count_ * gate_up_.pieces, all = block_count_ * BlockPieces();
    const int64_t seen = next_piece_;
    if (seen >= all) return false;
    // Gate and up should be done by the time that the last block's down is claimed.
    const int64_t remaining = all - seen - (seen < first_down ? down_.pieces : 0);
    const int64_t least = CeilDiv(kLeastRunBytes, kPieceSteps * StepBytes(down_.matrix.layout));
    const int64_t count = std::clamp(remaining / (kRunsPerShare * threads_), least, kMostRunPieces);
    int64_t piece = next_piece_.fetch_add(count);
    for (const int64_t end = std::min(all, piece + count); piece < end;) {
      const Stage& stage = piece < first_down ? gate_up_ : down_;
      const int64_t in_stage = piece < first_down ? piece : piece - first_down;
      const int64_t first = in_stage % stage.pieces;
      const Range pieces = {first, std::min(stage.pieces, first + end - piece)};
      Multiply(stage, blocks_[in_stage / stage.pieces], pieces);
      piece += pieces.size();
    }
    return true;
  }

  void AwaitInputs(const Stage& stage, GemvBlock& block, Range pieces) {
    const std::atomic_ref missing(&stage == &gate_up_ ? unread_inputs_ : block.unprepared);
    const char* next = stage.Weights(block.image, pieces.begin);
    const char* const end =
        std::min(stage.Weights(block.image, pieces.end), next + kMostAheadBytes);
    if (const ImageMatrix& matrix = stage.matrix; matrix.scales != nullptr) {
      const char* const record = matrix.Record(block.image, pieces.begin / stage.panel_pieces,
                                               pieces.begin % stage.panel_pieces * 2 * kPieceSteps);
      Prefetch(record, record + kGemvRecordsAhead);
    }
    do {
      Prefetch(next, std::min(end, next + kGemvAhead));
      next += kGemvAhead;
    } while (next < end && missing != 0);
    // A long wait is for a thread that has lost its core, so this one gives up its own.
    while (!SpinUntil([&] { return missing == 0; })) std::this_thread::sleep_for(kSpinTime);
  }

  void Multiply(const Stage& stage, GemvBlock& block, Range pieces) {
    const float* rows[kMaxGemvRows];
    for (int r = 0, row = block.first_row; r < block.rows; ++r, ++row) {
      rows[r] =
          reinterpret_cast<const float*>(&stage == &gate_up_ ? batch_.InputOf(row) : h_.Row(row));
    }
    GemvProduct product = {.rows = std::span(rows, block.rows),
                           .matrix = stage.matrix,
                           .image = block.image,
                           .dtype = spec_.dtype,
                           .prefetch_end = stage.Weights(block.image, pieces.end)};
    AwaitInputs(stage, block, pieces);
    for (product.panel = pieces.begin / stage.panel_pieces;
         product.panel * stage.panel_pieces < pieces.end; ++product.panel) {
      const int64_t first = product.panel * stage.panel_pieces;
      MultiplyPanel(stage, block, product,
                    Overlap({pieces.begin - first, pieces.end - first}, {0, stage.panel_pieces}));
    }
  }

  // `own` is which of the panel's pieces this run has.
  void MultiplyPanel(const Stage& stage, GemvBlock& block, const GemvProduct& product, Range own) {
    const int64_t first = product.panel * stage.panel_pieces;
    const auto multiply = [&](int64_t piece, ImageSums* sums) {
      const Range steps = {piece * kPieceSteps, (piece + 1) * kPieceSteps};
      kernel_.multiply(product, Overlap(steps, {0, stage.matrix.steps}), sums);
    };
    alignas(64) ImageSums totals[kMaxGemvRows], sums[kMaxGemvRows];
    const size_t bytes = block.rows * sizeof(ImageSums);
    if (own.size() == stage.panel_pieces) {
      multiply(0, totals);
      for (int64_t piece = 1; piece < own.end; ++piece) {
        multiply(piece, sums);
        AddRows(sums, block.rows, totals);
      }
      return FinishPanel(stage, block, product.panel, totals);
    }
    for (int64_t piece = own.begin; piece < own.end; ++piece) {
      // Other cores last had these lines, so they are fetched meanwhile and written once.
      char* const shared = reinterpret_cast<char*>(stage.PieceSums(block, first + piece));
      for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(shared + at, /*rw=*/1);
      multiply(piece, sums);
      std::memcpy(shared, sums, bytes);
    }
    const std::atomic_ref finished(
        stage.finished_pieces[(&block - blocks_) * stage.matrix.panels + product.panel]);
    if (finished.fetch_add(own.size()) + own.size() < stage.panel_pieces) return;
    std::memcpy(totals, stage.PieceSums(block, first), bytes);
    for (int64_t piece = 1; piece < stage.panel_pieces; ++piece)
      AddRows(stage.PieceSums(block, first + piece), block.rows, totals);
    FinishPanel(stage, block, product.panel, totals);
  }

  void FinishPanel(const Stage& stage, GemvBlock& block, int32_t panel, ImageSums* totals) {
    const bool activates = &stage == &gate_up_;
    const ImageResults results = {.format = FormatTraitsOf(spec_.format),
                                  .matrix = stage.matrix,
                                  .image = block.image,
                                  .activation = activates ? &spec_.activation : nullptr,
                                  .operand = EXPERTD_F32};
    const RowBuffer& out = activates ? h_ : batch_.y();
    const int64_t offset = panel * (stage.matrix.outputs() / stage.matrix.panels) * sizeof(float);
    for (int r = 0; r < block.rows; ++r)
      isa_.finish_image_row(results, panel, totals[r], out.Row(block.first_row + r) + offset);
    if (!activates || --std::atomic_ref(block.unfinished_panels) > 0) return;
    for (int r = 0; r < block.rows; ++r)
      kernel_.prepare(reinterpret_cast<float*>(h_.Row(block.first_row + r)), Depth(down_));
    std::atomic_ref(block.unprepared) = 0;
  }

  const Isa& isa_;
  const ExpertdExpertsSpec& spec_;
  const GemvKernel& kernel_;
  Stage gate_up_;
  Stage down_;
  RowBuffer h_;  // [rows, I]
  Batch batch_;
  const int64_t threads_;
  GemvBlock* blocks_;
  int64_t block_count_ = 0;
  alignas(64) std::atomic<int64_t> next_piece_ = 0;
  alignas(64) std::atomic<int64_t> next_input_ = 0;
  alignas(64) int32_t unread_inputs_ = 0;
};

}  // namespace

uint64_t GemvScratchBytes(const Device& device, const FusedMoeCall& call) {
  BumpAllocator allocator(nullptr);
  const GemvMoe counted(allocator, device, call);
  return allocator.bytes();
}

void RunGemv(Device& device, const FusedMoeCall& call, void* scratch) {
  BumpAllocator allocator(scratch);
  GemvMoe(allocator, device, call).Run(device.pool);
}

}  // namespace expertd::cpu
