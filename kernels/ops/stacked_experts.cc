// The part of experts.h that reads a frontend's tensors.

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/ops/checker.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/weight_format.h"

namespace expertd::ops {
namespace {

constexpr int64_t kNibblesPerWord = 8;  // Of packed zero points.

// w13 or w2, with what belongs to it.
struct Stack {
  absl::string_view name;
  ExpertdTensor matrix;
  ExpertdTensor bias;
  ExpertdTensor scales;
  ExpertdTensor zeros;
  ExpertdTensor global_scales;
  GateLayout layout;  // kNoGate for w2.
  const FormatTraits& format;

  int64_t rows() const { return matrix.shape[1]; }
  // Whether an element holds several values.
  bool packed() const { return format.values_per_element() > 1; }
  // The columns that one step along the matrix's third dimension covers.
  int64_t packing() const {
    if (!packed()) return 1;
    return matrix.rank == 4 ? format.groups.columns : 8 * ElementBytes(matrix.dtype) / format.bits;
  }
  int64_t columns() const { return matrix.shape[2] * packing(); }
  bool gated() const { return layout != GateLayout::kNoGate; }

  // The scales' shape, as if they had three dimensions.
  int64_t scale_rows() const { return scales.rank > 1 ? scales.shape[1] : 1; }
  int64_t scale_columns() const { return scales.rank > 2 ? scales.shape[2] : 1; }
  bool has_blocks() const {
    const int64_t side = format.groups.columns;
    return format.groups.blocks && scales.rank == 3 && scale_rows() == GroupCount(rows(), side) &&
           scale_columns() == GroupCount(columns(), side);
  }

  // Which of the scales' rows serves `row` of the matrix.
  int64_t ScaleRow(int64_t row) const {
    if (scale_rows() == rows()) return row;
    if (has_blocks()) return row / format.groups.columns;
    return layout == GateLayout::kInterleaved ? row % scale_rows() : row * scale_rows() / rows();
  }
};

Stack W13(const StackedExperts& s) {
  return {"w13",       s.w13,
          s.b13,       s.w13_scale,
          s.w13_zeros, s.w13_global_scale,
          s.layout,    FormatTraitsOf(s.format)};
}

Stack W2(const StackedExperts& s) {
  return {"w2",
          s.w2,
          s.b2,
          s.w2_scale,
          s.w2_zeros,
          s.w2_global_scale,
          GateLayout::kNoGate,
          FormatTraitsOf(s.format)};
}

void CheckMatrix(const Stack& stack, DTypes plain, Checker& check) {
  const FormatTraits& format = stack.format;
  const ExpertdTensor& matrix = stack.matrix;
  if (!format.quantised()) return check.Input(stack.name, matrix, plain, {kAny, kAny, kAny});
  if (matrix.rank == 4 && stack.packed() && format.groups.fixed()) {
    // The last dimension holds the bytes of one group.
    const int64_t bytes = format.groups.columns * format.bits / 8;
    check.Input(stack.name, matrix, {EXPERTD_U8}, {kAny, kAny, kAny, bytes});
    check.Require(matrix.strides[2] == bytes || matrix.shape[2] <= 1, stack.name, "'s blocks are ",
                  matrix.strides[2], " bytes apart, but must be ", bytes);
  } else {
    const ExpertdDType dtypes[] = {format.packing, EXPERTD_U8};
    check.Input(stack.name, matrix, DTypes(dtypes, format.packing == EXPERTD_U8 ? 1 : 2),
                {kAny, kAny, kAny});
  }
  if (stack.packed()) check.Size(stack.name, matrix.shape[2], "packed columns", 1, kMaxWidth);
}

void CheckScalesType(const Stack& stack, Checker& check) {
  const std::string name = absl::StrCat(stack.name, "_scale");
  const int64_t shape[] = {stack.matrix.shape[0], kAny, kAny};
  const Dims dims(shape, std::clamp<int>(stack.scales.rank, stack.format.groups.blocks ? 1 : 2, 3));
  switch (stack.format.scales) {
    case ScaleEncoding::kNone:
      return check.Require(!Present(stack.scales), stack.format.name, " weights take no ", name);
    case ScaleEncoding::kActivation:
    case ScaleEncoding::kF32:
      return check.Input(name, stack.scales, kFloats, dims);
    case ScaleEncoding::kE8m0:
      return check.Input(name, stack.scales, {EXPERTD_U8}, dims);
    case ScaleEncoding::kE4m3:
      return check.Input(name, stack.scales, {EXPERTD_F8_E4M3FN, EXPERTD_U8}, dims);
  }
}

void CheckGlobalScales(const Stack& stack, Checker& check) {
  const std::string name = absl::StrCat(stack.name, "_global_scale");
  const ExpertdTensor& given = stack.global_scales;
  if (!stack.format.global_scale) {
    return check.Require(!Present(given), stack.format.name, " weights take no ", name);
  }
  const int64_t shape[] = {stack.matrix.shape[0], 2};
  check.Input(name, given, kFloats, Dims(shape, stack.gated() && given.rank == 2 ? 2 : 1));
}

// Of a format with blocks, whose scales may also serve a row's group, a row, a projection or the
// whole matrix.
void CheckBlockScales(const Stack& stack, Checker& check) {
  const int64_t side = stack.format.groups.columns;
  const int64_t experts = stack.matrix.shape[0];
  const int64_t rows = stack.scale_rows();
  const int64_t across = GroupCount(stack.columns(), side);
  const bool halves = stack.gated() && stack.scales.rank == 2 && rows == 2;
  const bool whole_rows = stack.scale_columns() == 1 && (rows == 1 || rows == stack.rows());
  const bool row_groups = stack.scale_columns() == across && rows == stack.rows();
  check.Require(stack.has_blocks() || halves || whole_rows || row_groups, stack.name,
                "_scale has shape ", ShapeText(Shape(stack.scales)), ", but needs ",
                ShapeText({experts, GroupCount(stack.rows(), side), across}), " by block, ",
                ShapeText({experts, stack.rows(), across}), " by group, ",
                ShapeText({experts, stack.rows()}), " by row or ", ShapeText({experts}),
                " by tensor");
}

// Of a format in which each row has its own scales.
void CheckRowScales(const Stack& stack, int64_t group, Checker& check) {
  const int64_t experts = stack.matrix.shape[0];
  const int64_t across = GroupCount(stack.columns(), group);
  check.Require(stack.scale_rows() == stack.rows() && stack.scale_columns() == across, stack.name,
                "_scale has shape ", ShapeText(Shape(stack.scales)), ", but groups of ",
                group == 0 ? stack.columns() : group, " columns need ",
                ShapeText({experts, stack.rows(), across}));
  const int64_t per_element = stack.zeros.dtype == EXPERTD_I32 ? kNibblesPerWord : 1;
  const int64_t shape[] = {experts, GroupCount(stack.rows(), per_element), across};
  check.OptionalInput(absl::StrCat(stack.name, "_zeros"), stack.zeros, {EXPERTD_I32, EXPERTD_U8},
                      Dims(shape, stack.scales.rank));
}

// Groups of equal size, as the first matrix that has several shows them. The shapes must not also
// fit a power of two with a partial last group: 192 columns may be 96 + 96, or 128 + 64.
int64_t InferGroup(const Stack& w13, const Stack& w2, Checker& check) {
  const Stack& stack = w13.scale_columns() > 1 ? w13 : w2;
  const int64_t groups = stack.scale_columns();
  if (groups <= 1) return 0;
  const int64_t unit = stack.format.groups.columns;
  check.Require(stack.columns() / unit % groups == 0, stack.name, "_scale has ", groups,
                " groups a row, which do not split ", stack.columns(),
                " columns into equal multiples of ", unit, ": give group_size");
  const int64_t size = stack.columns() / groups;
  const auto larger = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  const auto fits = [&](const Stack& s) {
    return GroupCount(s.columns(), larger) == s.scale_columns();
  };
  check.Require(larger == size || !fits(w13) || !fits(w2), stack.name, "_scale has ", groups,
                " groups a row, which fits groups of ", size, " columns and of ", larger,
                ": give group_size");
  return size;
}

ExpertdDType ActivationsDType(const StackedExperts& stacked) {
  if (stacked.dtype != EXPERTD_ABSENT) return stacked.dtype;
  const FormatTraits& format = FormatTraitsOf(stacked.format);
  if (!format.quantised()) return stacked.w13.dtype;
  const bool f16 =
      format.scales == ScaleEncoding::kActivation && stacked.w13_scale.dtype == EXPERTD_F16;
  return f16 ? EXPERTD_F16 : EXPERTD_BF16;
}

// The spec that tensors of the right types and ranks imply, without its activation.
ExpertdExpertsSpec Describe(const StackedExperts& stacked, Checker& check) {
  const Stack w13 = W13(stacked);
  const Stack w2 = W2(stacked);
  ExpertdExpertsSpec spec = {.experts = stacked.w13.shape[0],
                             .hidden = w13.columns(),
                             .intermediate = w13.gated() ? w13.rows() / 2 : w13.rows(),
                             .dtype = ActivationsDType(stacked),
                             .gated = w13.gated(),
                             .biased = Present(stacked.b13) || Present(stacked.b2),
                             .format = stacked.format,
                             .group_rows = w13.format.quantised() ? 1 : 0,
                             .zero_points = Present(w13.zeros) || Present(w2.zeros)};
  const ScaleGroups& groups = w13.format.groups;
  if (groups.blocks) {
    const bool lined_up = !spec.gated || (stacked.layout != GateLayout::kInterleaved &&
                                          spec.intermediate % groups.columns == 0);
    const auto grouped = [](const Stack& s) { return s.has_blocks() || s.scale_columns() > 1; };
    if (lined_up && w13.has_blocks() && w2.has_blocks()) spec.group_rows = groups.columns;
    if (grouped(w13) || grouped(w2)) spec.group_columns = groups.columns;
  } else if (groups.multiples) {
    spec.group_columns = static_cast<int32_t>(stacked.group_size > 0 ? stacked.group_size
                                                                     : InferGroup(w13, w2, check));
  } else {
    spec.group_columns = groups.columns;
  }
  return spec;
}

// The rows of a stack that make one projection: first, first + step, ...
struct Rows {
  int64_t first;
  int64_t count;
  int64_t step;

  ExpertdTensor Of(const ExpertdTensor& tensor) const { return Slice(tensor, first, count, step); }
  int64_t operator[](int64_t i) const { return first + i * step; }
};

Rows ProjectionRows(const Stack& stack, bool gate) {
  if (!stack.gated()) return {0, stack.rows(), 1};
  const int64_t count = stack.rows() / 2;
  if (stack.layout == GateLayout::kInterleaved) return {gate ? 0 : 1, count, 2};
  return {gate == (stack.layout == GateLayout::kGateFirst) ? 0 : count, count, 1};
}

// One expert's entry of a tensor of scales or zero points, with two dimensions.
ExpertdTensor Grid(const ExpertdTensor& tensor, int64_t expert) {
  ExpertdTensor grid = Select(tensor, expert);
  for (; grid.rank < 2; ++grid.rank) grid.shape[grid.rank] = grid.strides[grid.rank] = 1;
  return grid;
}

// Gives one projection of one expert the forms that a module takes.
class Projection {
 public:
  Projection(const ExpertdExpertsSpec& spec, const Stack& stack, int64_t expert, bool gate,
             std::vector<std::vector<char>>& copies)
      : spec_(spec),
        stack_(stack),
        expert_(expert),
        rows_(ProjectionRows(stack, gate)),
        copies_(copies) {}

  ExpertdMatrixSource Source() {
    ExpertdMatrixSource source = {.values = Matrix()};
    if (stack_.format.quantised()) source.scales = Scales();
    if (spec_.zero_points) source.zeros = Zeros();
    if (spec_.biased) source.bias = Bias();
    if (stack_.format.global_scale) source.global_scale = GlobalScale();
    return source;
  }

 private:
  // Filled with zeros.
  ExpertdTensor Allocate(ExpertdDType dtype, Dims shape) {
    ExpertdTensor tensor = DenseView(nullptr, dtype, shape);
    tensor.data = copies_.emplace_back(ElementCount(tensor) * ElementBytes(dtype)).data();
    return tensor;
  }

  ExpertdTensor Matrix() const {
    ExpertdTensor matrix = rows_.Of(Select(stack_.matrix, expert_));
    const FormatTraits& format = stack_.format;
    if (!format.quantised()) return matrix;
    // Only the dtype changes: a little-endian word of eight nibbles is four bytes of two.
    ExpertdTensor stored = DenseView(matrix.data, format.storage,
                                     {rows_.count, stack_.columns() / format.values_per_element()});
    stored.strides[0] =
        matrix.strides[0] * ElementBytes(matrix.dtype) / ElementBytes(format.storage);
    return stored;
  }

  ExpertdTensor Bias() {
    const ExpertdTensor given = rows_.Of(Select(stack_.bias, expert_));
    const ExpertdTensor bias = Allocate(EXPERTD_F32, {rows_.count});
    for (int64_t i = 0; i < given.shape[0]; ++i) StoreFloat(bias, {i}, LoadFloat(given, {i}));
    return bias;
  }

  ExpertdTensor Scales() {
    ExpertdTensor given = Grid(stack_.scales, expert_);
    if (given.dtype == EXPERTD_U8) given.dtype = ScaleDType(spec_);  // An e4m3fn's bytes, maybe.
    if (!stack_.format.groups.blocks && given.dtype == ScaleDType(spec_)) return rows_.Of(given);
    const ExpertdTensor scales =
        Allocate(ScaleDType(spec_), ScalesShape(spec_, rows_.count, stack_.columns()));
    for (int64_t i = 0; i < scales.shape[0]; ++i) {
      const int64_t row = stack_.ScaleRow(rows_[i * spec_.group_rows]);
      for (int64_t j = 0; j < scales.shape[1]; ++j) {
        StoreFloat(scales, {i, j}, LoadFloat(given, {row, given.shape[1] == 1 ? 0 : j}));
      }
    }
    return scales;
  }

  float GlobalScale() const {
    const ExpertdTensor given = Grid(stack_.global_scales, expert_);
    return static_cast<float>(LoadFloat(given, {given.shape[0] == 2 && rows_.first > 0, 0}));
  }

  ExpertdTensor Zeros() {
    const ExpertdTensor given = Grid(stack_.zeros, expert_);
    if (given.dtype == EXPERTD_U8) return rows_.Of(given);
    const ExpertdTensor zeros =
        Allocate(EXPERTD_U8, ScalesShape(spec_, rows_.count, stack_.columns()));
    std::memset(zeros.data, stack_.format.default_zero, ElementCount(zeros));
    if (!Present(given)) return zeros;
    for (int64_t i = 0; i < zeros.shape[0]; ++i) {
      for (int64_t j = 0; j < zeros.shape[1]; ++j) {
        const int64_t word = LoadInt(given, {rows_[i] / kNibblesPerWord, j});
        StoreInt(zeros, {i, j}, word >> (4 * (rows_[i] % kNibblesPerWord)) & 15);
      }
    }
    return zeros;
  }

  const ExpertdExpertsSpec& spec_;
  Stack stack_;
  int64_t expert_;
  Rows rows_;
  std::vector<std::vector<char>>& copies_;
};

}  // namespace

absl::StatusOr<ExpertdExpertsSpec> MakeSpec(const StackedExperts& stacked,
                                            const ExpertdActivation& activation) {
  Checker check;
  check.Range("layout", static_cast<int>(stacked.layout), 0, static_cast<int>(GateLayout::kNoGate));
  check.Add(CheckFormat(stacked.format));
  if (!check.ok()) return check.status();

  const Stack w13 = W13(stacked);
  const Stack w2 = W2(stacked);
  const FormatTraits& format = w13.format;
  check.Range("group_size", stacked.group_size, 0, kMaxWidth);
  check.Require(stacked.group_size == 0 || format.groups.multiples, format.name,
                " weights take no group_size");
  CheckMatrix(w13, stacked.dtype == EXPERTD_ABSENT ? kFloats : DTypes(&stacked.dtype, 1), check);
  check.Require(!w13.gated() || w13.rows() % 2 == 0, "w13 has ", w13.rows(),
                " rows an expert, but a gate and an up projection need an even number");
  CheckScalesType(w13, check);
  CheckMatrix(w2, {stacked.w13.dtype}, check);
  CheckScalesType(w2, check);
  if (!check.ok()) return check.status();

  ExpertdExpertsSpec spec = Describe(stacked, check);
  spec.activation = activation;
  check.Add(Check(spec));
  if (!check.ok()) return check.status();

  ExpertdTensor down = stacked.w2;
  down.shape[0] = spec.experts;
  down.shape[1] = spec.hidden;
  down.shape[2] = spec.intermediate / w2.packing();
  check.Require(Shape(stacked.w2) == Shape(down), "w2 has shape ", ShapeText(Shape(stacked.w2)),
                ", but w13 ", ShapeText(Shape(stacked.w13)), " needs ", ShapeText(Shape(down)));
  check.OptionalInput("b13", stacked.b13, kFloats, {spec.experts, w13.rows()});
  check.OptionalInput("b2", stacked.b2, kFloats, {spec.experts, spec.hidden});
  if (!check.ok()) return check.status();

  for (const Stack& stack : {w13, w2}) {
    CheckGlobalScales(stack, check);
    if (format.groups.blocks) {
      CheckBlockScales(stack, check);
    } else if (format.quantised()) {
      CheckRowScales(stack, spec.group_columns, check);
    }
  }
  if (!check.ok()) return check.status();
  return spec;
}

absl::Status CheckValues(const StackedExperts& stacked, const ExpertdExpertsSpec& spec) {
  absl::Status status;
  for (const Stack& stack : {W13(stacked), W2(stacked)}) {
    status.Update(CheckWeightValues(stack.name, stack.matrix, spec));
    status.Update(CheckScaleValues(absl::StrCat(stack.name, "_scale"), stack.scales, spec));
    status.Update(
        CheckGlobalScaleValues(absl::StrCat(stack.name, "_global_scale"), stack.global_scales));
    if (stack.zeros.dtype == EXPERTD_U8) {
      status.Update(CheckZeroValues(absl::StrCat(stack.name, "_zeros"), stack.zeros));
    }
  }
  return status;
}

ExpertSlice::ExpertSlice(const StackedExperts& stacked, int64_t expert) {
  Checker passed;
  const ExpertdExpertsSpec spec = Describe(stacked, passed);
  const auto source = [&](const Stack& stack, bool gate) {
    return Projection(spec, stack, expert, gate, copies_).Source();
  };
  if (spec.gated) source_.gate = source(W13(stacked), /*gate=*/true);
  source_.up = source(W13(stacked), /*gate=*/false);
  source_.down = source(W2(stacked), /*gate=*/false);
}

}  // namespace expertd::ops
