#include "kernels/reference/fused_moe.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <utility>

#include "kernels/abi/base/fp8.h"
#include "kernels/abi/base/weight_formats.h"
#include "kernels/ops/tensor.h"
#include "kernels/reference/fp8.h"
#include "kernels/reference/weights.h"

namespace expertd::ops {
namespace {

double Sigmoid(double v) { return 1 / (1 + std::exp(-v)); }

// The kinds that also serve experts without a gate.
double Plain(ExpertdActivationKind kind, double v) {
  switch (kind) {
    case EXPERTD_GELU:
      return v / 2 * (1 + std::erf(v / std::numbers::sqrt2));
    case EXPERTD_GELU_TANH:
      return v / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
    case EXPERTD_RELU2:
      return v < 0 ? 0 : v * v;
    default:
      return v * Sigmoid(v);
  }
}

double Gated(const ExpertdActivation& activation, double gate, double up) {
  const double limit = activation.limit;
  const double g = std::min(gate, limit);
  const double u = std::clamp(up, -limit, limit);
  const double beta = activation.beta;
  const double lambda = activation.lambda;
  switch (activation.kind) {
    case EXPERTD_SWIGLUOAI:
      return g * Sigmoid(activation.alpha * g) * (u + beta);
    case EXPERTD_SWIGLUSTEP:
      return std::min(gate * Sigmoid(gate), limit) * u;
    case EXPERTD_SITU:
      return beta * std::tanh(gate / beta) * Sigmoid(gate) *
             (lambda > 0 ? lambda * std::tanh(up / lambda) : up);
    default:
      return Plain(activation.kind, g) * u;
  }
}

// Rounds the row to `dtype`, quantises it by the format's rule, and leaves the values that this
// stands for.
void Quantise(ExpertdDType dtype, const FormatTraits& format, Row& row) {
  const bool whole = format.activation_group == 0;
  const int64_t group = whole ? std::ssize(row) : format.activation_group;
  const Quantizer quantizer = {format.quantised_activations, kQueryEpsilon, /*ue8m0=*/whole};
  for (double& value : row) value = RoundTo(dtype, value);
  std::vector<uint8_t> bytes(group);
  for (int64_t first = 0; first < std::ssize(row); first += group) {
    const int64_t count = std::min(group, std::ssize(row) - first);
    const double scale = quantizer.Quantize(&row[first], count, bytes.data());
    for (int64_t i = 0; i < count; ++i)
      row[first + i] = DecodeFp8(quantizer.format, bytes[i]) * scale;
  }
}

// Likewise, to signed bytes.
void QuantiseToInt8(ExpertdDType dtype, Row& row) {
  for (double& value : row) value = RoundTo(dtype, value);
  for (size_t first = 0; first < row.size(); first += kInt8Group) {
    const auto group = absl::MakeSpan(row).subspan(first, kInt8Group);
    double largest = 0;
    for (const double value : group) largest = std::max(largest, std::abs(value));
    if (largest == 0) continue;
    for (double& value : group) value = std::nearbyint(value * 127 / largest) * largest / 127;
  }
}

bool UsesInt8(const HostExperts& experts) {
  return experts.quantising == EXPERTD_QUANTISES_TO_INT8 && Int8Gain(experts.spec) != 0;
}

std::vector<Row> Multiply(const HostExperts& experts, const ExpertdMatrixSource& matrix,
                          const std::vector<Row>& rows) {
  const auto load = UsesInt8(experts) ? LoadWeightsAsInt8 : LoadWeights;
  std::vector<Row> out(rows.size(), Row(matrix.values.shape[0]));
  for (int64_t n = 0; n < matrix.values.shape[0]; ++n) {
    const Row weights = load(experts.spec, matrix, n);
    const double offset = Present(matrix.bias) ? LoadFloat(matrix.bias, {n}) : 0;
    for (size_t i = 0; i < rows.size(); ++i) out[i][n] = Dot(weights, rows[i]) + offset;
  }
  return out;
}

std::vector<Row> RunExpert(const HostExperts& experts, int64_t expert, std::vector<Row> x) {
  const ExpertdExpertsSpec& spec = experts.spec;
  const ExpertdExpertSource& s = experts.sources[expert];
  const auto quantise = [&](std::vector<Row>& rows) {
    const FormatTraits& format = FormatTraitsOf(spec.format);
    for (Row& row : rows) {
      if (UsesInt8(experts)) QuantiseToInt8(spec.dtype, row);
      if (experts.quantising == EXPERTD_QUANTISES_TO_FP8 &&
          format.quantised_activations != EXPERTD_ABSENT)
        Quantise(spec.dtype, format, row);
    }
  };
  if (spec.act_order) {
    for (Row& row : x) {
      const Row given = row;
      for (int64_t j = 0; j < spec.hidden; ++j) row[j] = given[LoadInt(s.column_order, {j})];
    }
  }
  quantise(x);
  std::vector<Row> h = Multiply(experts, s.up, x);
  const std::vector<Row> gate = Multiply(experts, s.gate, x);
  for (size_t row = 0; row < x.size(); ++row) {
    for (int64_t i = 0; i < spec.intermediate; ++i) {
      h[row][i] = spec.gated ? Gated(spec.activation, gate[row][i], h[row][i])
                             : Plain(spec.activation.kind, h[row][i]);
    }
  }
  quantise(h);
  return Multiply(experts, s.down, h);
}

// The stored expert of slot (t, k), or -1.
int64_t Locate(const ExpertdFusedMoeArgs& args, const ExpertdMoeSegment& segment, int64_t stored,
               int64_t t, int64_t k) {
  const bool mapped = Present(segment.expert_map);
  const int64_t id = LoadInt(segment.topk_ids, {t, k});
  if (id == -1) return -1;
  if (id < 0 || id >= (mapped ? segment.expert_map.shape[0] : args.global_experts)) {
    Report(segment.status, {EXPERTD_INDEX_TOPK_IDS, t * segment.topk_ids.shape[1] + k, id});
    return -1;
  }
  const int64_t local = mapped ? LoadInt(segment.expert_map, {id}) : id - args.first_expert;
  if (local >= 0 && local < stored) return local;
  if (mapped && local != -1) Report(segment.status, {EXPERTD_INDEX_EXPERT_MAP, id, local});
  return -1;
}

}  // namespace

std::vector<Row> MixExperts(const HostExperts& experts, const std::vector<Row>& x,
                            const std::vector<Slot>& slots, bool weight_on_input) {
  const ExpertdDType dtype = experts.spec.dtype;
  std::map<int64_t, std::vector<Slot>> by_expert;
  for (const Slot& slot : slots) by_expert[slot.expert].push_back(slot);
  std::vector<Row> out(x.size(), Row(experts.spec.hidden));
  for (const auto& [expert, own] : by_expert) {
    std::vector<Row> inputs;
    for (const Slot& slot : own) {
      inputs.push_back(x[slot.row]);
      if (!weight_on_input) continue;
      const double weight = RoundTo(dtype, slot.weight);
      for (double& value : inputs.back()) value = RoundTo(dtype, value * weight);
    }
    const std::vector<Row> y = RunExpert(experts, expert, std::move(inputs));
    for (size_t i = 0; i < own.size(); ++i) {
      AddRow(out[own[i].row], y[i], weight_on_input ? 1 : own[i].weight);
    }
  }
  return out;
}

void Reference(const ExpertdFusedMoeArgs& args, const HostExperts& experts, TokenSubset tokens) {
  for (const ExpertdMoeSegment* segment : absl::MakeSpan(args.segments, args.segment_count)) {
    const std::vector<int64_t> listed = ListTokens(tokens, segment->x.shape[0]);
    std::vector<Slot> slots;
    for (int64_t row = 0; row < std::ssize(listed); ++row) {
      for (int64_t k = 0; k < segment->topk_ids.shape[1]; ++k) {
        const int64_t expert = Locate(args, *segment, experts.spec.experts, listed[row], k);
        if (expert < 0) continue;
        slots.push_back({row, expert, LoadFloat(segment->topk_weights, {listed[row], k})});
      }
    }
    std::vector<Row> out =
        MixExperts(experts, LoadRows(segment->x, listed), slots, args.weight_on_input);
    for (size_t row = 0; row < listed.size(); ++row) {
      AddRow(out[row], LoadRow(Select(segment->addend, listed[row])));
    }
    StoreRows(segment->out, listed, out);
  }
}

}  // namespace expertd::ops
