#include "kernels/ops/weight_format.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernels/ops/checker.h"

namespace expertd::ops {
namespace {

bool GroupFits(const ExpertdExpertsSpec& spec) {
  const int32_t rows = spec.group_rows;
  const int32_t columns = spec.group_columns;
  switch (spec.format) {
    case EXPERTD_WEIGHTS_FP8:
      return columns == kFp8Block ? rows == 1 || rows == kFp8Block : rows == 1 && columns == 0;
    case EXPERTD_WEIGHTS_MXFP4:
      return rows == 1 && columns == kNibbleGroup;
    case EXPERTD_WEIGHTS_INT4:
      return rows == 1 && columns >= 0 && columns <= kMaxWidth && columns % kNibbleGroup == 0;
    default:
      return rows == 0 && columns == 0;
  }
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

}  // namespace

absl::Status CheckFormat(const ExpertdExpertsSpec& spec) {
  static constexpr absl::string_view kGroups[] = {"0 x 0", "128 x 128, 1 x 128 or 1 x 0", "1 x 32",
                                                  "1 x 0 or 1 x a multiple of 32, up to 65536"};
  Checker check;
  check.Range("the weights' format", spec.format, 0, EXPERTD_WEIGHTS_INT4);
  if (!check.ok()) return check.status();
  const absl::string_view name = FormatName(spec.format);
  if (IsFourBit(spec.format)) {
    check.Require(spec.hidden % kNibbleGroup == 0, "the hidden width is ", spec.hidden, ", but ",
                  name, " weights need a multiple of 32");
    check.Require(spec.intermediate % kNibbleGroup == 0, "the intermediate width is ",
                  spec.intermediate, ", but ", name, " weights need a multiple of 32");
  }
  check.Require(GroupFits(spec), "a scale serves ", spec.group_rows, " x ", spec.group_columns,
                " weights, but ", name, " weights need ", kGroups[spec.format]);
  check.Require(spec.format != EXPERTD_WEIGHTS_MXFP4 || spec.dtype != EXPERTD_F16,
                "the activations are f16, but MXFP4 weights need bf16 or f32");
  check.Require(!spec.zero_points || spec.format == EXPERTD_WEIGHTS_INT4, name,
                " weights take no zero points");
  return check.status();
}

absl::string_view FormatName(ExpertdWeightFormat format) {
  static constexpr absl::string_view kNames[] = {"plain", "FP8", "MXFP4", "INT4"};
  const auto index = static_cast<size_t>(format);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

ExpertdDType ScaleDType(const ExpertdExpertsSpec& spec) {
  switch (spec.format) {
    case EXPERTD_WEIGHTS_FP8:
      return EXPERTD_F32;
    case EXPERTD_WEIGHTS_MXFP4:
      return EXPERTD_U8;
    case EXPERTD_WEIGHTS_INT4:
      return spec.dtype;
    default:
      return EXPERTD_ABSENT;
  }
}

std::array<int64_t, 2> ScalesShape(const ExpertdExpertsSpec& spec, int64_t rows, int64_t columns) {
  return {GroupCount(rows, spec.group_rows), GroupCount(columns, spec.group_columns)};
}

uint64_t ExpertsBytes(const ExpertdExpertsSpec& spec) {
  const int64_t bits = spec.format == EXPERTD_WEIGHTS_PLAIN ? 8 * ElementBytes(spec.dtype)
                       : IsFourBit(spec.format)             ? 4
                                                            : 8;
  const int64_t group_bytes = ElementBytes(ScaleDType(spec)) + (spec.zero_points ? 1 : 0);
  const int64_t bias_bytes = spec.biased ? ElementBytes(EXPERTD_F32) : 0;
  const auto matrix = [&](int64_t rows, int64_t columns) {
    const auto [down, across] = ScalesShape(spec, rows, columns);
    return rows * columns * bits / 8 + down * across * group_bytes + rows * bias_bytes;
  };
  return spec.experts * ((spec.gated ? 2 : 1) * matrix(spec.intermediate, spec.hidden) +
                         matrix(spec.hidden, spec.intermediate));
}

absl::Status CheckFp8Values(absl::string_view name, const ExpertdTensor& bytes) {
  std::optional<Found> found = FindByte(bytes, 0x7f, 0x7f);
  if (found) found->value = NAN;
  return Refuse(name, bytes, found, ", but FP8 weights must be finite");
}

absl::Status CheckScaleValues(absl::string_view name, const ExpertdTensor& scales,
                              const ExpertdExpertsSpec& spec) {
  if (spec.format == EXPERTD_WEIGHTS_MXFP4) {
    return Refuse(name, scales, FindByte(scales, 0xff, 0xff), ", which is MXFP4's NaN");
  }
  const ExpertdDType dtype = ScaleDType(spec);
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

absl::Status CheckZeroValues(absl::string_view name, const ExpertdTensor& zeros) {
  return Refuse(name, zeros, FindByte(zeros, 0xff, 16), ", but a zero point must be from 0 to 15");
}

}  // namespace expertd::ops
