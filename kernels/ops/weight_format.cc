#include "kernels/ops/weight_format.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "kernels/ops/checker.h"

namespace expertd::ops {
namespace {

bool GroupFits(const FormatTraits& traits, int32_t rows, int32_t columns) {
  const ScaleGroups& groups = traits.groups;
  if (!traits.quantised()) return rows == 0 && columns == 0;
  if (rows != 1) return groups.blocks && rows == groups.columns && columns == groups.columns;
  if (columns == 0) return groups.whole_rows;
  if (!groups.multiples) return columns == groups.columns;
  return columns > 0 && columns <= kMaxWidth && columns % groups.columns == 0;
}

// "128 x 128, 1 x 128 or 1 x 0"
std::string GroupsText(const FormatTraits& traits) {
  const ScaleGroups& groups = traits.groups;
  if (!traits.quantised()) return "0 x 0";
  const std::string blocks =
      groups.blocks ? absl::StrCat(groups.columns, " x ", groups.columns, ", ") : "";
  if (groups.multiples) {
    return absl::StrCat(blocks, groups.whole_rows ? "1 x 0 or " : "", "1 x a multiple of ",
                        groups.columns, ", up to ", kMaxWidth);
  }
  return absl::StrCat(blocks, "1 x ", groups.columns, groups.whole_rows ? " or 1 x 0" : "");
}

struct Found {
  int64_t position;  // Row-major.
  double value;
};

// The first element that `search` finds in one of the tensor's rows.
template <typename Search>
std::optional<Found> Find(const ExpertdTensor& tensor, const Search& search) {
  if (!Present(tensor)) return std::nullopt;
  if (tensor.rank == 1) return search(tensor);
  for (int64_t i = 0; i < tensor.shape[0]; ++i) {
    const ExpertdTensor entry = Select(tensor, i);
    if (const std::optional<Found> found = Find(entry, search)) {
      return Found{i * ElementCount(entry) + found->position, found->value};
    }
  }
  return std::nullopt;
}

// The first byte whose bits of `mask` make `least` or more.
std::optional<Found> FindByte(const ExpertdTensor& tensor, uint8_t mask, uint8_t least) {
  return Find(tensor, [mask, least](const ExpertdTensor& row) -> std::optional<Found> {
    const absl::Span<const uint8_t> bytes(static_cast<const uint8_t*>(row.data), row.shape[0]);
    // Every weight passes through here, and a loop with no exit vectorises.
    uint8_t largest = 0;
    for (const uint8_t byte : bytes) largest = std::max<uint8_t>(largest, byte & mask);
    if (largest < least) return std::nullopt;
    const auto* const bad =
        std::ranges::find_if(bytes, [=](uint8_t b) { return (b & mask) >= least; });
    if (bad == bytes.end()) return std::nullopt;  // Its file or region has just been rewritten.
    return Found{bad - bytes.begin(), static_cast<double>(*bad)};
  });
}

absl::Status Refuse(absl::string_view name, const ExpertdTensor& tensor,
                    const std::optional<Found>& found, absl::string_view reason) {
  if (!found) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, PositionText(tensor, found->position), " is ", found->value, reason));
}

absl::Status CheckFinite(absl::string_view name, const ExpertdTensor& scales, ExpertdDType dtype) {
  const auto search = [dtype](const ExpertdTensor& row) -> std::optional<Found> {
    for (int64_t i = 0; i < row.shape[0]; ++i) {
      const double value = LoadFloat(row, {i});
      if (!std::isfinite(row.dtype == dtype ? value : RoundTo(dtype, value)))
        return Found{i, value};
    }
    return std::nullopt;
  };
  return Refuse(name, scales, Find(scales, search),
                absl::StrCat(", but a scale must be finite in ", DTypeName(dtype)));
}

absl::Status CheckExponents(absl::string_view name, const ExpertdTensor& scales,
                            const ExpertdExpertsSpec& spec) {
  const FormatTraits& traits = FormatTraitsOf(spec.format);
  if (const std::optional<Found> nan = FindByte(scales, 0xff, 0xff)) {
    return Refuse(name, scales, nan, absl::StrCat(", which is ", traits.name, "'s NaN"));
  }
  // The largest values are 6 and 448, and the largest floats just below 2^16 and 2^128.
  const int value_exponent = traits.values == ValueEncoding::kE2m1 ? 2 : 8;
  const int largest = 127 + (spec.dtype == EXPERTD_F16 ? 15 : 127) - value_exponent;
  return Refuse(
      name, scales, FindByte(scales, 0xff, largest + 1),
      absl::StrCat(", but above ", largest, " a weight could overflow ", DTypeName(spec.dtype)));
}

}  // namespace

absl::Status CheckFormat(ExpertdWeightFormat format) {
  Checker check;
  check.Range("the weights' format", format, 0, kWeightFormatCount - 1);
  return check.status();
}

absl::Status CheckFormat(const ExpertdExpertsSpec& spec) {
  if (absl::Status known = CheckFormat(spec.format); !known.ok()) return known;
  const FormatTraits& traits = FormatTraitsOf(spec.format);
  Checker check;
  check.Require(spec.hidden % traits.width_multiple == 0, "the hidden width is ", spec.hidden,
                ", but ", traits.name, " weights need a multiple of ", traits.width_multiple);
  check.Require(spec.intermediate % traits.width_multiple == 0, "the intermediate width is ",
                spec.intermediate, ", but ", traits.name, " weights need a multiple of ",
                traits.width_multiple);
  if (!GroupFits(traits, spec.group_rows, spec.group_columns)) {
    check.Require(false, "a scale serves ", spec.group_rows, " x ", spec.group_columns,
                  " weights, but ", traits.name, " weights need ", GroupsText(traits));
  }
  check.Require(traits.takes_f16 || spec.dtype != EXPERTD_F16, "the activations are f16, but ",
                traits.name, " weights need bf16 or f32");
  check.Require(traits.zero_points || !spec.zero_points, traits.name,
                " weights take no zero points");
  check.Require(traits.act_order || !spec.act_order, traits.name,
                " weights take no activation order");
  return check.status();
}

std::array<int64_t, 2> ScalesShape(const ExpertdExpertsSpec& spec, int64_t rows, int64_t columns) {
  return {GroupCount(rows, spec.group_rows), GroupCount(columns, spec.group_columns)};
}

uint64_t ExpertsBytes(const ExpertdExpertsSpec& spec) {
  const FormatTraits& traits = FormatTraitsOf(spec.format);
  const int64_t bits = traits.ValueBits(spec.dtype);
  const int64_t global_bytes = traits.global_scale ? ElementBytes(EXPERTD_F32) : 0;
  const int64_t group_bytes = ElementBytes(ScaleDType(spec)) + (spec.zero_points ? 1 : 0);
  const int64_t bias_bytes = spec.biased ? ElementBytes(EXPERTD_F32) : 0;
  const int64_t order_bytes = spec.act_order ? spec.hidden * ElementBytes(EXPERTD_I32) : 0;
  const auto matrix = [&](int64_t rows, int64_t columns) {
    const auto [down, across] = ScalesShape(spec, rows, columns);
    return rows * columns * bits / 8 + down * across * group_bytes + global_bytes +
           rows * bias_bytes;
  };
  return spec.experts * ((spec.gated ? 2 : 1) * matrix(spec.intermediate, spec.hidden) +
                         matrix(spec.hidden, spec.intermediate) + order_bytes);
}

absl::Status CheckWeightValues(absl::string_view name, const ExpertdTensor& values,
                               const ExpertdExpertsSpec& spec) {
  const FormatTraits& traits = FormatTraitsOf(spec.format);
  switch (traits.values) {
    case ValueEncoding::kActivation:
    case ValueEncoding::kE2m1:
    case ValueEncoding::kUint4:
    case ValueEncoding::kInt8:
      break;
    case ValueEncoding::kE4m3:
      std::optional<Found> found = FindByte(values, 0x7f, 0x7f);
      if (found) found->value = NAN;
      return Refuse(name, values, found,
                    absl::StrCat(", but ", traits.name, " weights must be finite"));
  }
  return absl::OkStatus();
}

absl::Status CheckScaleValues(absl::string_view name, const ExpertdTensor& scales,
                              const ExpertdExpertsSpec& spec) {
  const FormatTraits& traits = FormatTraitsOf(spec.format);
  switch (traits.scales) {
    case ScaleEncoding::kNone:
      break;
    case ScaleEncoding::kActivation:
    case ScaleEncoding::kF32:
      return CheckFinite(name, scales, ScaleDType(spec));
    case ScaleEncoding::kE4m3:
      return Refuse(name, scales, FindByte(scales, 0xff, 0x7f),
                    " as a byte, but an e4m3fn scale must be neither negative nor NaN");
    case ScaleEncoding::kE8m0:
      return CheckExponents(name, scales, spec);
  }
  return absl::OkStatus();
}

absl::Status CheckGlobalScaleValues(absl::string_view name, const ExpertdTensor& scales) {
  return CheckFinite(name, scales, EXPERTD_F32);
}

absl::Status CheckZeroValues(absl::string_view name, const ExpertdTensor& zeros) {
  return Refuse(name, zeros, FindByte(zeros, 0xff, 16), ", but a zero point must be from 0 to 15");
}

}  // namespace expertd::ops
