#include "service/checkpoint/formats/stored_matrix.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/abi/base/support.h"
#include "kernels/ops/weight_format.h"

namespace expertd::service {
namespace {

using Shape = std::vector<int64_t>;

// Element i of a dense i32 or i64 vector at any alignment.
int64_t IntegerAt(const ExpertdTensor& vector, int64_t i) {
  const auto load = [&](auto value) -> int64_t {
    std::memcpy(&value, static_cast<const char*>(vector.data) + i * sizeof value, sizeof value);
    return value;
  };
  return vector.dtype == EXPERTD_I32 ? load(int32_t{}) : load(int64_t{});
}

// Fills `all_` with views of [experts or 1, all parts' rows, columns], and then splits them.
class MatrixFinder {
 public:
  MatrixFinder(BlockReader& block, const std::vector<Scheme>& schemes, const std::string& name,
               const MatrixLayout& layout)
      : block_(block),
        schemes_(schemes),
        name_(name),
        layout_(layout),
        stack_(std::max<int64_t>(layout.experts, 1)),
        rows_(layout.parts * layout.rows) {}

  std::vector<StoredMatrix> Find() && {
    const StoredTensor* const tensor = block_.Find(name_);
    if (block_.Find(name_ + "_blocks") != nullptr) {
      TakeMxfp4();
    } else if (block_.Find(name_ + "_packed") != nullptr) {
      TakeInt4();
    } else if (tensor != nullptr && tensor->dtype == "F8_E4M3") {
      TakeFp8();
    } else {
      TakePlain();
    }
    std::vector<StoredMatrix> matrices(stack_ * layout_.parts);
    if (!block_.status().ok()) return matrices;
    if (all_.encoding.traits().quantised()) SkipActivationScales();
    for (int64_t i = 0; i < std::ssize(matrices); ++i) matrices[i] = Part(i);
    return matrices;
  }

 private:
  Shape Stacked(Shape shape) const {
    if (layout_.experts != 0) shape.insert(shape.begin(), layout_.experts);
    return shape;
  }

  ExpertdTensor Reshaped(const ExpertdTensor& view, ExpertdDType dtype, int64_t rows,
                         int64_t columns) const {
    return ops::DenseView(view.data, dtype, {stack_, rows, columns});
  }

  ExpertdTensor TakeValues(const std::string& name, absl::Span<const std::string_view> dtypes,
                           const Shape& shape) {
    all_.name = block_.FullName(name);
    const ExpertdTensor view = block_.Take(name, dtypes, Stacked(shape));
    block_.Sample(view, stack_ * layout_.parts);
    return view;
  }

  void TakePlain() {
    const auto [rows, columns] =
        layout_.transposed ? std::pair(layout_.columns, rows_) : std::pair(rows_, layout_.columns);
    const ExpertdTensor view = TakeValues(name_, kFloatDTypes, {rows, columns});
    all_.values = Reshaped(view, view.dtype, rows, columns);
    if (!layout_.transposed) return;
    std::swap(all_.values.shape[1], all_.values.shape[2]);
    std::swap(all_.values.strides[1], all_.values.strides[2]);
  }

  void TakeFp8() {
    if (layout_.transposed) {
      block_.Refuse(block_.FullName(name_),
                    " has dtype F8_E4M3, but this family's stacked experts cannot be FP8");
    }
    const ExpertdTensor view = TakeValues(name_, {"F8_E4M3"}, {rows_, layout_.columns});
    all_.values = Reshaped(view, view.dtype, rows_, layout_.columns);
    const std::string inverse = name_ + "_scale_inv";  // It multiplies, despite its name.
    TakeScales(EXPERTD_WEIGHTS_FP8,
               block_.Find(name_ + "_scale") != nullptr ? name_ + "_scale" : inverse);
    if (layout_.parts > 1 && layout_.rows % std::max(all_.encoding.group_rows, 1) != 0) {
      block_.Refuse(all_.name, " has blocks that span gate and up: their ", layout_.rows,
                    " rows are no multiple of ", all_.encoding.group_rows);
    }
  }

  void RequireWholeGroups(const std::string& name) {
    if (layout_.columns % 32 == 0) return;
    block_.Refuse(block_.FullName(name), " stands for ", layout_.columns,
                  " columns, but 4-bit weights need a multiple of 32");
  }

  void TakeMxfp4() {
    RequireWholeGroups(name_ + "_blocks");
    const ExpertdTensor view =
        TakeValues(name_ + "_blocks", {"U8"}, {rows_, layout_.columns / 32, 16});
    all_.values = Reshaped(view, EXPERTD_U8, rows_, layout_.columns / 2);
    TakeScales(EXPERTD_WEIGHTS_MXFP4, name_ + "_scales");
  }

  // Little-endian words of eight nibbles are the module's bytes of two.
  void TakeInt4() {
    const std::string packed = name_ + "_packed";
    if (layout_.experts != 0) {
      block_.Refuse(block_.FullName(packed), " is stacked, but INT4 experts must be one by one");
    }
    RequireWholeGroups(packed);
    const ExpertdTensor view = TakeValues(packed, {"I32"}, {rows_, layout_.columns / 8});
    all_.values = Reshaped(view, EXPERTD_U8, rows_, layout_.columns / 2);
    TakeScales(EXPERTD_WEIGHTS_INT4, name_ + "_scale");
    if (all_.encoding.zero_points) {
      all_.zeros =
          block_.Take(name_ + "_zero_point", {"I32"}, {CeilDiv(rows_, 8), all_.scales.shape[2]});
      block_.SampleLast(all_.zeros, 1);
    }
    CheckUnpackedShape(name_ + "_shape");
    CheckColumnOrder(name_ + "_g_idx");
  }

  void CheckUnpackedShape(const std::string& name) {
    if (block_.Find(name) == nullptr) return;
    const ExpertdTensor view = block_.Take(name, {"I32", "I64"}, {2});
    if (!Present(view)) return;
    const Shape shape = {IntegerAt(view, 0), IntegerAt(view, 1)};
    if (shape == Shape{rows_, layout_.columns}) return;
    block_.Refuse(block_.FullName(name), " is ", ops::ShapeText(shape), ", but config.json needs ",
                  ops::ShapeText({rows_, layout_.columns}));
  }

  void CheckColumnOrder(const std::string& name) {
    if (block_.Find(name) == nullptr) return;
    const ExpertdTensor view = block_.Take(name, {"I32", "I64"}, {layout_.columns});
    if (!Present(view)) return;
    const bool unset = IntegerAt(view, 0) == -1;  // As compressed-tensors initialises all of it.
    const int64_t size = all_.encoding.group_columns;
    for (int64_t column = 0; column < layout_.columns; ++column) {
      const int64_t group = IntegerAt(view, column);
      if (group == (unset ? -1 : size == 0 ? 0 : column / size)) continue;
      block_.Refuse(block_.FullName(name), " puts column ", column, " in group ", group,
                    ", but reordered columns are not supported");
      return;
    }
  }

  // [groups of all parts' rows, groups of columns]
  Shape Grid(const Scheme& scheme) const {
    const Encoding& encoding = scheme.encoding;
    return {scheme.per_tensor ? layout_.parts : CeilDiv(rows_, encoding.group_rows),
            ops::GroupCount(layout_.columns, encoding.group_columns)};
  }

  bool Fits(const Scheme& scheme, const Shape& shape) const {
    const bool scalar = layout_.experts == 0 && (shape.empty() || shape == Shape{1});
    return shape == Stacked(Grid(scheme)) || (scheme.per_tensor && scalar);
  }

  // The scheme of this format that the tensors have, or else one to hold them against. Null if the
  // config has none.
  const Scheme* FindScheme(ExpertdWeightFormat format, const StoredTensor* scales) {
    const bool zero_points = block_.Find(name_ + "_zero_point") != nullptr;
    const Scheme* found = nullptr;
    const Scheme* nearest = nullptr;
    for (const Scheme& scheme : schemes_) {
      if (scheme.encoding.format != format) continue;
      const bool fits = scales != nullptr && Fits(scheme, scales->shape);
      if (fits || nearest == nullptr) nearest = &scheme;
      if (!fits || scheme.encoding.zero_points != zero_points) continue;
      if (found == nullptr) {
        found = &scheme;
      } else if (found->encoding != scheme.encoding && Grid(scheme)[1] > 1) {
        block_.Refuse(all_.name, " could be ", EncodingText(found->encoding), " or ",
                      EncodingText(scheme.encoding), ": config.json has both");
      }
    }
    return found != nullptr ? found : nearest;
  }

  void TakeScales(ExpertdWeightFormat format, const std::string& name) {
    const StoredTensor* const tensor = block_.Find(name);
    const Scheme* const scheme = FindScheme(format, tensor);
    const FormatTraits& traits = FormatTraitsOf(format);
    if (scheme == nullptr) {
      block_.Refuse(all_.name, " is ", traits.name,
                    ", but config.json has no quantization_config for that");
      return;
    }
    all_.encoding = scheme->encoding;
    per_tensor_ = scheme->per_tensor;

    std::vector<std::string_view> dtypes;
    switch (traits.scales) {
      case ScaleEncoding::kNone:
        break;
      case ScaleEncoding::kE4m3:
        dtypes = {"F8_E4M3"};
        break;
      case ScaleEncoding::kActivation:
      case ScaleEncoding::kF32:
        dtypes = {std::begin(kFloatDTypes), std::end(kFloatDTypes)};
        if (!scheme->exponent_scales) break;
        [[fallthrough]];
      case ScaleEncoding::kE8m0:
        dtypes.insert(dtypes.end(), {"U8", "F8_E8M0"});
    }
    const Shape grid = Grid(*scheme);
    const bool fits = tensor != nullptr && Fits(*scheme, tensor->shape);
    const ExpertdTensor view = block_.Take(name, dtypes, fits ? tensor->shape : Stacked(grid));
    all_.scales = Reshaped(view, view.dtype, grid[0], grid[1]);
    block_.SampleLast(all_.scales, stack_ * layout_.parts);
  }

  // Activations get dynamic scales or stay 16-bit.
  void SkipActivationScales() {
    const std::string module = name_.substr(0, name_.rfind('.') + 1);
    for (const char* name : {"input_scale", "input_zero_point", "activation_scale"}) {
      block_.Skip(module + name);
    }
    block_.Skip(name_ + "_activation_scale");
  }

  StoredMatrix Part(int64_t index) const {
    const auto cut = [&](const ExpertdTensor& all) {
      if (!Present(all)) return all;
      const ExpertdTensor expert = ops::Select(all, index / layout_.parts);
      const int64_t part = index % layout_.parts;
      const int64_t rows = expert.shape[0] / layout_.parts;
      return layout_.interleaved ? ops::Slice(expert, part, rows, layout_.parts)
                                 : ops::Slice(expert, part * rows, rows);
    };
    StoredMatrix matrix = all_;
    matrix.values = cut(all_.values);
    matrix.scales = cut(all_.scales);
    if (per_tensor_) matrix.scales = ops::Slice(matrix.scales, 0, layout_.rows, 0);
    return matrix;
  }

  BlockReader& block_;
  const std::vector<Scheme>& schemes_;
  const std::string& name_;
  const MatrixLayout& layout_;
  const int64_t stack_;
  const int64_t rows_;  // Of all parts.
  StoredMatrix all_ = {};
  bool per_tensor_ = false;
};

}  // namespace

std::vector<StoredMatrix> TakeMatrices(BlockReader& block, const std::vector<Scheme>& schemes,
                                       const std::string& name, const MatrixLayout& layout) {
  return MatrixFinder(block, schemes, name, layout).Find();
}

bool HasMatrices(const BlockReader& block, const std::string& name) {
  return block.Find(name) != nullptr || block.Find(name + "_blocks") != nullptr ||
         block.Find(name + "_packed") != nullptr;
}

}  // namespace expertd::service
