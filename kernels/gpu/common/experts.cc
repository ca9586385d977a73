#include "kernels/gpu/common/experts.h"

#include <cstring>
#include <memory>
#include <new>

#include "kernels/gpu/common/transfer.h"

namespace expertd::gpu {
namespace {

using portable::kTileRun;
using portable::RowWeights;

RowWeights LayOut(const ExpertdExpertsSpec& spec, int32_t matrices, int32_t rows, int32_t columns,
                  BumpAllocator& memory) {
  const FormatTraits& format = FormatTraitsOf(spec.format);
  RowWeights weights{
      .matrices = matrices,
      .rows = rows,
      .columns = columns,
      .run_bytes = kTileRun * format.ValueBits(spec.dtype) / 8,
      .runs = static_cast<int32_t>(CeilDiv(columns, kTileRun)),
      .group_rows = spec.group_rows,
      .group_columns = spec.group_columns > 0 ? spec.group_columns : columns,
      .values = format.values,
      .scales = format.scales,
      .default_zero = format.default_zero,
      .dtype = spec.dtype,
  };
  weights.groups = CeilDiv(columns, weights.group_columns);
  const auto append = [&](int64_t bytes) {
    const int64_t at = weights.record_bytes;
    weights.record_bytes += RoundUp(bytes, 64);
    return at;
  };
  append(int64_t{rows} * weights.runs * weights.run_bytes);
  if (format.quantised()) {
    const int64_t scales = CeilDiv(rows, spec.group_rows) * weights.groups;
    weights.scales_at = append(scales * ElementBytes(ScaleDType(spec)));
    if (spec.zero_points) weights.zeros_at = append(scales);
  }
  if (spec.biased) weights.bias_at = append(rows * sizeof(float));
  if (format.global_scale) weights.global_scale_at = append(sizeof(float));
  weights.records = memory.Take<char>(spec.experts * matrices * weights.record_bytes);
  return weights;
}

// Points the matrices into `experts.memory`, and returns the size that it needs.
uint64_t LayOut(ExpertdExperts& experts) {
  const ExpertdExpertsSpec& spec = experts.spec;
  BumpAllocator memory(experts.memory.data);
  experts.gate_up = LayOut(spec, spec.gated ? 2 : 1, spec.intermediate, spec.hidden, memory);
  experts.down = LayOut(spec, 1, spec.hidden, spec.intermediate, memory);
  return memory.bytes();
}

ExpertdCode CreateExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec,
                          ExpertdExperts** created, uint64_t* bytes, ExpertdError* error) {
  auto experts = std::make_unique<ExpertdExperts>(ExpertdExperts{device, *spec});
  *bytes = LayOut(*experts);
  const ExpertdCode code = ThisModule().allocate(device, *bytes, 0, &experts->memory, error);
  if (code != EXPERTD_OK) return code;
  LayOut(*experts);
  *created = experts.release();
  return EXPERTD_OK;
}

// With a pitch of 0, the rows are dense.
void PutRows(const ExpertdTensor& from, char* to, int64_t pitch = 0) {
  if (!Present(from)) return;
  const int64_t element = ElementBytes(from.dtype), bytes = from.shape[from.rank - 1] * element;
  for (int64_t row = 0; row < (from.rank == 1 ? 1 : from.shape[0]); ++row) {
    std::memcpy(to + row * (pitch > 0 ? pitch : bytes),
                static_cast<const char*>(from.data) + row * from.strides[0] * element, bytes);
  }
}

void PutRecord(const RowWeights& weights, const ExpertdMatrixSource& source, char* record) {
  PutRows(source.values, record, int64_t{weights.runs} * weights.run_bytes);
  if (weights.scales_at > 0) PutRows(source.scales, record + weights.scales_at);
  if (weights.zeros_at > 0) PutRows(source.zeros, record + weights.zeros_at);
  if (weights.bias_at > 0) PutRows(source.bias, record + weights.bias_at);
  if (weights.global_scale_at > 0) {
    std::memcpy(record + weights.global_scale_at, &source.global_scale, sizeof(float));
  }
}

ExpertdCode StoreExpert(ExpertdExperts* experts, int64_t index, const ExpertdExpertSource* source,
                        ExpertdError* error) {
  const RowWeights &gate_up = experts->gate_up, &down = experts->down;
  const int64_t first_bytes = gate_up.matrices * gate_up.record_bytes;
  const std::unique_ptr<char[]> image(new (std::nothrow) char[first_bytes + down.record_bytes]());
  if (image == nullptr) {
    return Fail(error, EXPERTD_RESOURCE_EXHAUSTED, "the host has no %ld bytes to pack an expert in",
                first_bytes + down.record_bytes);
  }
  if (experts->spec.gated) PutRecord(gate_up, source->gate, image.get());
  PutRecord(gate_up, source->up, &image[first_bytes - gate_up.record_bytes]);
  PutRecord(down, source->down, &image[first_bytes]);

  Transfer transfer(experts->device, error);
  transfer.Copy(gate_up.Record(index, 0), image.get(), first_bytes);
  transfer.Copy(down.Record(index, 0), &image[first_bytes], down.record_bytes);
  return transfer.code();
}

void DestroyExperts(ExpertdExperts* experts) {
  ThisModule().release(experts->device, &experts->memory);
  delete experts;
}

}  // namespace

void AddExpertsFunctions(ExpertdModule& module) {
  module.create_experts = CreateExperts;
  module.store_expert = StoreExpert;
  module.destroy_experts = DestroyExperts;
  module.experts_memory = [](ExpertdExperts* experts) { return experts->memory.data; };
}

}  // namespace expertd::gpu
