#include "client/cpp/mapped/mapped_indexer.h"

#include <bit>
#include <cstdint>
#include <variant>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "common/op_table.h"
#include "kernels/layer/module.h"
#include "kernels/layer/program.h"
#include "kernels/ops/indexer.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"

namespace expertd {
inline namespace api {
namespace {

constexpr uint64_t kIndexerScratchBytes = 256 << 20;  // The daemon's default.

// A call's label: the sizes that the message about a bad index names.
struct IndexerSizes {
  uint32_t cache_blocks;
  int32_t minus_block_size;  // So the label's first word is negative, and no layer's index.
  int32_t table_width, tokens, max_keys, tokens_per_key;
};
static_assert(std::endian::native == std::endian::little);

IndexerSizes SizesOf(const ExpertdIndexerCache& cache) {
  return {static_cast<uint32_t>(cache.blocks.shape[0]),
          static_cast<int32_t>(-cache.blocks.shape[1])};
}

template <typename Op, typename Bound>
absl::Status BindOnCache(const auto& args, const GpuRegions& regions, Operands& operands,
                         Bound& bound) {
  bound.cache.format = static_cast<ExpertdDType>(args.cache.format);
  bound.cache.preshuffled = args.cache.preshuffled;
  ForEach(typename Op::Scalars(), [&](auto field) {
    if constexpr (!decltype(field)::kInterpreted) field.InKernel(bound) = field.InClient(args);
  });
  EXPERTD_CLIENT_TRY(operands.BindCache(args.cache.blocks, regions, bound.cache.blocks));
  EXPERTD_CLIENT_TRY(operands.Bind<Op>(args, regions, bound));
  for (const Operands::Operand& operand : operands.all()) {
    if (operand.overwritten)
      return absl::InvalidArgumentError(absl::StrCat(operand.name, " overlaps an output"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ops::Step> BindIndexer(const IndexerKQuantAndCacheArgs& args,
                                      const GpuRegions& regions, Operands& operands) {
  ExpertdIndexerKQuantAndCacheArgs bound = {};
  EXPERTD_CLIENT_TRY(BindOnCache<op_table::IndexerKQuantAndCache>(args, regions, operands, bound));
  EXPERTD_CLIENT_TRY(ops::Check(bound));
  return ops::Step(bound);
}

absl::StatusOr<ops::Step> BindIndexer(const IndexerSelectArgs& args, const GpuRegions& regions,
                                      Operands& operands) {
  ExpertdIndexerSelectArgs bound = {.scratch_budget = kIndexerScratchBytes};
  EXPERTD_CLIENT_TRY(BindOnCache<op_table::IndexerSelect>(args, regions, operands, bound));
  if (bound.max_keys == 0) bound.max_keys = ops::DefaultMaxKeys(bound);
  ops::Checker check;
  ops::CheckTopK(args.top_k, bound.indices, check);
  EXPERTD_CLIENT_TRY(check.status());
  EXPERTD_CLIENT_TRY(ops::Check(bound));
  return ops::Step(bound);
}

absl::Status LaunchIndexerStep(const MappedGpu& gpu, ops::Step step, const CallOptions& options) {
  if (step.empty()) return absl::OkStatus();
  const absl::StatusOr<layer::Program> program =
      layer::Program::Choose(gpu.module(), gpu.device(), {&step, 1});
  if (!program.ok()) return program.status();

  ExpertdCallEnd end = {.failure = gpu.failure_slot()};
  IndexerSizes sizes;
  if (const auto* const select = std::get_if<ExpertdIndexerSelectArgs>(&step.arguments())) {
    end.out = select->indices;  // After a failure every bit is set, which selects no key.
    sizes = SizesOf(select->cache);
    sizes.table_width = static_cast<int32_t>(select->block_table.shape[1]);
    sizes.tokens = static_cast<int32_t>(end.tokens = step.tokens());
    sizes.max_keys = static_cast<int32_t>(select->max_keys);
    sizes.tokens_per_key = static_cast<int32_t>(select->tokens_per_key);
  } else {
    sizes = SizesOf(std::get<ExpertdIndexerKQuantAndCacheArgs>(step.arguments()).cache);
  }
  end.label = std::bit_cast<ExpertdCallLabel>(sizes);

  ExpertdStatusRecord* record = nullptr;
  const auto lay_out = [&](BumpAllocator& memory) {
    end.status = record = memory.Take<ExpertdStatusRecord>(1);
    end.counts = memory.Take<ExpertdCallCounts>(1);  // Nobody reads them.
    return memory.Take<char>(program->scratch_bytes());
  };
  BumpAllocator counter(nullptr);
  lay_out(counter);
  return gpu.WithScratch(counter.bytes(), options, [&](ExpertdStream* stream, void* base) {
    BumpAllocator memory(base);
    void* const scratch = lay_out(memory);
    step.set_status(record);
    const auto no_experts = [](const ExpertdKernel&, const ops::Step&) {
      return absl::InternalError("the indexer has no cached experts");
    };
    EXPERTD_CLIENT_TRY(CallModule(gpu.sharing().begin_call, stream, record));
    EXPERTD_CLIENT_TRY(program->Enqueue(stream, {&step, 1}, scratch, no_experts));
    return CallModule(gpu.sharing().end_call, stream, &end);
  });
}

bool IsIndexerFailure(const ExpertdFailureSlot& failure) { return failure.label.words[0] < 0; }

// IndexerSelect has the tensors of both ops.
absl::Status DescribeIndexerFailure(const ExpertdFailureSlot& failure) {
  const auto sizes = std::bit_cast<IndexerSizes>(failure.label);
  const ExpertdTensor list = ops::DenseView(nullptr, EXPERTD_I32, {INT32_MAX});
  const ExpertdIndexerSelectArgs args = {
      .slot_mapping = list,
      .q = ops::DenseView(nullptr, EXPERTD_BF16, {sizes.tokens}),
      .cache = {ops::DenseView(nullptr, EXPERTD_U8, {sizes.cache_blocks, -sizes.minus_block_size})},
      .block_table = ops::DenseView(nullptr, EXPERTD_I32, {INT32_MAX, sizes.table_width}),
      .cu_seq_lens = list,
      .seq_lens = list,
      .row_ends = list,
      .tokens_per_key = sizes.tokens_per_key,
      .max_keys = sizes.max_keys};
  return ops::ToStatus(failure.record, ops::Step(args));
}

}  // namespace api
}  // namespace expertd
