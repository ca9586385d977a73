#include "service/checkpoint/formats/served_expert.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/ops/tensor.h"
#include "kernels/ops/weight_format.h"
#include "service/checkpoint/formats/dequantise.h"
#include "service/checkpoint/formats/quantise.h"
#include "service/checkpoint/formats/unpack.h"

namespace expertd::service {
namespace {

// The encoding whose groups each lie within one of every matrix's, or why no module has one.
absl::StatusOr<Encoding> ExactEncoding(absl::Span<const StoredExpert> experts) {
  const StoredMatrix& first = experts.front().up;
  Encoding common = first.encoding;
  for (const StoredExpert& expert : experts) {
    if (expert.gate.reordered || expert.up.reordered) {
      if (Present(expert.gate.values) && ColumnOrder(expert.gate) != ColumnOrder(expert.up)) {
        return absl::UnimplementedError(
            absl::StrCat(expert.gate.name, " has another activation order than ", expert.up.name));
      }
      common.act_order = true;
    }
    for (const StoredMatrix* matrix : {&expert.gate, &expert.up, &expert.down}) {
      if (!Present(matrix->values)) continue;
      const Encoding& own = matrix->encoding;
      if (own.format != common.format) {
        return absl::UnimplementedError(absl::StrCat(matrix->name, " is ", EncodingText(own),
                                                     ", but ", first.name, " is ",
                                                     EncodingText(first.encoding)));
      }
      if (!own.traits().quantised()) continue;
      const bool whole_blocks = own.group_rows == common.group_rows && own.group_rows != 0 &&
                                matrix->first_row % own.group_rows == 0 && matrix->row_step == 1;
      if (!whole_blocks) common.group_rows = 1;
      common.group_columns = std::gcd(common.group_columns, own.group_columns);
      common.zero_points |= own.zero_points;
    }
  }
  const auto check = [&] {
    return ops::CheckFormat(
        WithEncoding({.hidden = first.columns, .intermediate = first.rows}, common));
  };
  if (!check().ok()) {  // Repeated, the scales may serve the format's smallest groups.
    const int32_t smallest = common.traits().groups.columns;
    common.group_rows = 1;
    if (common.group_columns % smallest == 0)
      common.group_columns = std::min(common.group_columns, smallest);
  }
  if (const absl::Status status = check(); !status.ok()) {
    return absl::UnimplementedError(
        absl::StrCat(first.name, " is ", EncodingText(first.encoding), ", and ", status.message()));
  }
  return common;
}

// The stored codes, with the scales of the spec's groups.
ExpertdMatrixSource Repack(const StoredMatrix& stored, const Encoding& served,
                           const ExpertdExpertsSpec& spec, Converter& converter) {
  const ExpertdMatrixSource matrix = {
      .values = UnpackValues(stored, converter),
      .scales = UnpackScales(stored, served, ScaleDType(spec), converter),
      .zeros = served.zero_points ? UnpackZeros(stored, served, converter) : ExpertdTensor{},
      .global_scale = GlobalScale(stored, converter)};
  converter.Add(ops::CheckWeightValues(stored.name, matrix.values, spec));
  converter.Add(ops::CheckScaleValues(stored.name + "'s scale", matrix.scales, spec));
  return matrix;
}

// Entry i of the result's first dimension is entry order[i] of `tensor`, whose entries are dense.
ExpertdTensor PermuteRows(const ExpertdTensor& tensor, const std::vector<int64_t>& order,
                          Converter& converter) {
  if (!Present(tensor)) return tensor;
  const ExpertdTensor permuted = converter.Allocate(tensor.dtype, ops::Shape(tensor));
  const int64_t element = ElementBytes(tensor.dtype), bytes = permuted.strides[0] * element;
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    std::memcpy(static_cast<char*>(permuted.data) + i * bytes,
                static_cast<const char*>(tensor.data) + order[i] * tensor.strides[0] * element,
                bytes);
  }
  return permuted;
}

// Column j of the result is column order[j] of `values`, whose codes have 4 or 8 bits.
ExpertdTensor PermuteColumns(const ExpertdTensor& values, int bits, absl::Span<const int64_t> order,
                             Converter& converter) {
  if (!Present(values)) return values;
  const ExpertdTensor permuted = converter.Allocate(values.dtype, ops::Shape(values));
  auto* out = static_cast<uint8_t*>(permuted.data);
  const int64_t bytes = values.shape[1];  // Of a row.
  auto* const wide = static_cast<uint8_t*>(converter.Allocate(EXPERTD_U8, {2 * bytes}).data);
  for (int64_t row = 0; row < values.shape[0]; ++row) {
    const auto* const codes = static_cast<const uint8_t*>(ops::Select(values, row).data);
    if (bits == 8) {
      for (const int64_t column : order) *out++ = codes[column];
      continue;
    }
    for (int64_t i = 0; i < bytes; ++i) {
      wide[2 * i] = codes[i] & 15;
      wide[2 * i + 1] = codes[i] >> 4;
    }
    for (int64_t i = 0; i < bytes; ++i) *out++ = wide[order[2 * i]] | wide[order[2 * i + 1]] << 4;
  }
  return permuted;
}

// Where the groups of gate and up are of scattered columns, this brings each group's together, and
// leaves the module to gather the input in the same order. `order` is empty if the columns lie so
// already, as they may in a few experts of a layer.
void SortInputs(absl::Span<const int64_t> order, const ExpertdExpertsSpec& spec,
                ExpertdExpertSource& expert, Converter& converter) {
  expert.column_order = converter.Allocate(EXPERTD_I32, {spec.hidden});
  auto* const columns = static_cast<int32_t*>(expert.column_order.data);
  if (order.empty()) return std::iota(columns, columns + spec.hidden, 0);
  std::ranges::copy(order, columns);
  const int bits = FormatTraitsOf(spec.format).bits;
  for (ExpertdMatrixSource* matrix : {&expert.gate, &expert.up})
    matrix->values = PermuteColumns(matrix->values, bits, order, converter);
}

// An expert computes the same with its neurons in any order. So where the down matrix's groups are
// of scattered columns, this puts the neurons, which are the rows of gate and up, in their order.
void SortNeurons(const std::vector<int64_t>& order, int bits, ExpertdExpertSource& expert,
                 Converter& converter) {
  expert.down.values = PermuteColumns(expert.down.values, bits, order, converter);
  for (ExpertdMatrixSource* matrix : {&expert.gate, &expert.up}) {
    for (ExpertdTensor* part : {&matrix->values, &matrix->scales, &matrix->zeros, &matrix->bias}) {
      *part = PermuteRows(*part, order, converter);
    }
  }
}

}  // namespace

std::string ChooseEncoding(absl::Span<StoredExpert> experts, ExpertdWeightFormat quantize) {
  if (experts.empty()) return "";
  const absl::StatusOr<Encoding> exact = ExactEncoding(experts);
  const auto bits = [](const FormatTraits& traits) { return traits.ValueBits(EXPERTD_BF16); };
  const Encoding kept = exact.value_or(Encoding());
  const bool shrinks = bits(FormatTraitsOf(quantize)) < bits(kept.traits());
  for (StoredExpert& expert : experts) {
    expert.served = shrinks ? QuantisedEncoding(quantize) : kept;
    expert.quantise = shrinks;
  }
  return shrinks ? "" : std::string(exact.status().message());
}

ExpertdExpertSource ServeExpert(const StoredExpert& stored, const ExpertdExpertsSpec& spec,
                                Converter& converter) {
  const FormatTraits& traits = stored.served.traits();
  const bool repack = traits.quantised() && !stored.quantise;
  const auto serve = [&](const StoredMatrix& matrix, const ExpertdTensor& bias) {
    ExpertdMatrixSource served = {};
    if (!Present(matrix.values)) return served;
    if (repack) {
      served = Repack(matrix, stored.served, spec, converter);
    } else if (stored.quantise) {
      Converter scratch;
      const ExpertdTensor weights = Dequantise(matrix, EXPERTD_F32, scratch);
      converter.Add(scratch.status());
      served = Quantise(matrix.name, weights, spec, converter);
    } else {
      served.values = Dequantise(matrix, spec.dtype, converter);
    }
    served.bias = converter.As(bias, EXPERTD_F32);
    return served;
  };
  ExpertdExpertSource expert = {.gate = serve(stored.gate, stored.gate_bias),
                                .up = serve(stored.up, stored.up_bias),
                                .down = serve(stored.down, stored.down_bias)};
  if (!repack) return expert;
  CheckedColumnOrder(stored.gate, converter);  // ExactEncoding has compared it with up's.
  const std::vector<int64_t> inputs = CheckedColumnOrder(stored.up, converter);
  if (spec.act_order) SortInputs(inputs, spec, expert, converter);
  const std::vector<int64_t> neurons = CheckedColumnOrder(stored.down, converter);
  if (!neurons.empty()) SortNeurons(neurons, traits.bits, expert, converter);
  return expert;
}

}  // namespace expertd::service
