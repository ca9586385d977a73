#include "service/checkpoint/formats/matrix_finder.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/strip.h"
#include "kernels/abi/base/support.h"
#include "kernels/ops/weight_format.h"

namespace expertd::service {
namespace {

using Shape = std::vector<int64_t>;

// What precedes "weight", "qweight" or "input_scale": "up_proj." for "up_proj.weight", and
// "gate_up_proj_" for the stacked "gate_up_proj".
std::string ModulePrefix(const std::string& name) {
  return name.ends_with(".weight") ? std::string(absl::StripSuffix(name, "weight")) : name + "_";
}

// Libraries differ in the dimensions of size 1 that they keep.
bool SameButForOnes(Shape first, Shape second) {
  std::erase(first, 1);
  std::erase(second, 1);
  return first == second;
}

// Fills `all_` with views of [experts or 1, all parts' rows, columns], and then splits them.
class MatrixFinder {
 public:
  MatrixFinder(BlockReader& block, const Schemes& schemes, const std::string& name,
               const MatrixLayout& layout)
      : block_(block),
        schemes_(schemes.supported),
        name_(name),
        module_(ModulePrefix(name)),
        layout_(layout),
        stack_(std::max<int64_t>(layout.experts, 1)),
        rows_(layout.parts * layout.rows),
        transposed_(layout.transposed) {}

  std::vector<StoredMatrix> Find() && {
    const std::string name =
        Spelling({name_ + "_blocks", name_ + "_packed", module_ + "qweight"}).value_or(name_);
    all_.name = block_.FullName(name);
    const StoredTensor* const tensor = block_.Find(name);
    const std::string dtype = tensor == nullptr ? "" : tensor->dtype;
    if (name == name_ + "_blocks") {
      TakeBlocks(name);
    } else if (name == module_ + "qweight") {
      TakeQweight(name, *tensor);
    } else if (name != name_) {
      TakePacked(name, *tensor);
    } else if (dtype == "F8_E4M3") {
      all_.values = TakeValues(name, {dtype}, layout_.columns);
      TakeScales({EXPERTD_WEIGHTS_FP8, EXPERTD_WEIGHTS_MXFP8});
    } else if (dtype == "I8" && Has(*tensor, layout_.columns)) {
      all_.values = TakeValues(name, {dtype}, layout_.columns);
      TakeScales({EXPERTD_WEIGHTS_INT8});
    } else if (dtype == "I8" || dtype == "U8") {
      TakeFp4(name);
    } else {
      all_.values = TakeValues(name, kFloatDTypes, layout_.columns);
    }
    if (all_.encoding.traits().quantised()) SkipActivationScales();
    std::vector<StoredMatrix> matrices(stack_ * layout_.parts);
    if (!block_.status().ok()) return matrices;
    for (int64_t i = 0; i < std::ssize(matrices); ++i) matrices[i] = Part(i);
    return matrices;
  }

 private:
  // The first of these tensors that the block has.
  std::optional<std::string> Spelling(std::initializer_list<std::string> names) const {
    for (const std::string& name : names) {
      if (block_.Find(name) != nullptr) return name;
    }
    return std::nullopt;
  }

  // The shape of a tensor that holds each expert's matrix of this size.
  Shape Stacked(int64_t rows, int64_t columns) const {
    Shape shape = transposed_ ? Shape{columns, rows} : Shape{rows, columns};
    if (layout_.experts != 0) shape.insert(shape.begin(), layout_.experts);
    return shape;
  }

  bool Has(const StoredTensor& values, int64_t columns) const {
    return values.shape == Stacked(rows_, columns);
  }

  // [experts or 1, rows, columns], however the tensor lies.
  ExpertdTensor Oriented(const ExpertdTensor& view, int64_t rows, int64_t columns) const {
    ExpertdTensor oriented = ops::DenseView(view.data, view.dtype, {stack_, rows, columns});
    if (!transposed_) return oriented;
    oriented.strides[1] = 1;
    oriented.strides[2] = rows;
    return oriented;
  }

  ExpertdTensor TakeValues(const std::string& name, absl::Span<const std::string_view> dtypes,
                           int64_t columns, int64_t rows_per_element = 1) {
    const int64_t rows = rows_ / rows_per_element;
    const ExpertdTensor view = block_.Take(name, dtypes, Stacked(rows, columns));
    block_.Sample(view, stack_ * layout_.parts);
    return Oriented(view, rows, columns);
  }

  void RequireMultiple(int64_t size, const char* what, int64_t unit) {
    if (size % unit == 0) return;
    block_.Refuse(all_.name, " stands for ", size, " ", what,
                  ", but its packing needs a multiple of ", unit);
  }

  // gpt-oss's MXFP4.
  void TakeBlocks(const std::string& name) {
    transposed_ = false;
    RequireMultiple(layout_.columns, "columns", 32);
    Shape shape = Stacked(rows_, layout_.columns / 32);
    shape.push_back(16);
    const ExpertdTensor view = block_.Take(name, {"U8"}, shape);
    block_.Sample(view, stack_ * layout_.parts);
    all_.values = Oriented(view, rows_, layout_.columns / 2);
    TakeScales({EXPERTD_WEIGHTS_MXFP4});
  }

  void TakeFp4(const std::string& name) {
    RequireMultiple(layout_.columns, "columns", 2);
    all_.values = TakeValues(name, {"U8", "I8"}, layout_.columns / 2);
    const StoredTensor* const scales = block_.Find(ScalesName());
    if (scales == nullptr || scales->dtype != "F8_E4M3") {
      // Without scales, either format's settings lead to an error that names them.
      return scales == nullptr ? TakeScales({EXPERTD_WEIGHTS_NVFP4, EXPERTD_WEIGHTS_MXFP4})
                               : TakeScales({EXPERTD_WEIGHTS_MXFP4});
    }
    TakeScales({EXPERTD_WEIGHTS_NVFP4});
    TakeGlobalScale(name != name_);
  }

  // compressed-tensors' packed formats.
  void TakePacked(const std::string& name, const StoredTensor& tensor) {
    if (transposed_) {
      block_.Refuse(all_.name, " is packed, but this family's stacked experts are transposed; ",
                    "save the experts one by one");
    }
    if (tensor.dtype != "I32") return TakeFp4(name);
    TakeWords(name, tensor);
    TakeZeros(name_ + "_zero_point");
    CheckUnpackedShape(name_ + "_shape");
    TakeColumnGroups(name_ + "_g_idx");
  }

  // GPTQ's and AWQ's tensors are all [inputs, outputs].
  void TakeQweight(const std::string& name, const StoredTensor& tensor) {
    if (layout_.experts != 0) {
      block_.Refuse(all_.name, " is stacked, but GPTQ's and AWQ's experts must be one by one");
    }
    transposed_ = qweight_ = true;
    if (!schemes_.empty() && schemes_.front().packing == Packing::kAwq) {
      RequireMultiple(layout_.rows, "rows", 8);
      RequireMultiple(layout_.columns, "columns", 2);  // Modules hold two columns in a byte.
      all_.values = TakeValues(name, {"I32"}, layout_.columns, 8);
      TakeScales({EXPERTD_WEIGHTS_INT4});
    } else {
      TakeWords(name, tensor);
    }
    TakeZeros(module_ + "qzeros");
    block_.Skip(module_ + "qzeros");  // Symmetric weights have them too, and vLLM ignores those.
    TakeColumnGroups(module_ + "g_idx");
    // AutoGPTQ gives every matrix a bias.
    const StoredTensor* const bias = block_.Find(module_ + "bias");
    if (bias != nullptr && bias->fault.empty() &&
        bias->bytes.find_first_not_of('\0') == std::string_view::npos) {
      block_.Skip(module_ + "bias");
    }
  }

  void TakeWords(const std::string& name, const StoredTensor& tensor) {
    const bool bytes = Has(tensor, layout_.columns / 4);
    const int64_t fields = bytes ? 4 : 8;
    RequireMultiple(layout_.columns, "columns", fields);
    all_.values = TakeValues(name, {"I32"}, layout_.columns / fields);
    TakeScales({bytes ? EXPERTD_WEIGHTS_INT8 : EXPERTD_WEIGHTS_INT4});
  }

  void TakeZeros(const std::string& name) {
    if (!all_.encoding.zero_points) return;
    const int64_t words = CeilDiv(rows_, 32 / all_.encoding.traits().bits);
    const int64_t groups = all_.scales.shape[2];
    const ExpertdTensor view = block_.Take(name, {"I32"}, Stacked(words, groups));
    block_.SampleLast(view, words % layout_.parts == 0 ? stack_ * layout_.parts : stack_);
    all_.zeros = Oriented(view, words, groups);
  }

  void CheckUnpackedShape(const std::string& name) {
    // Writers of stacked experts disagree on the tensor's form.
    if (layout_.experts != 0) block_.Skip(name);
    if (layout_.experts != 0 || block_.Find(name) == nullptr) return;
    const ExpertdTensor view = block_.Take(name, {"I32", "I64"}, {2});
    if (!Present(view)) return;
    const Shape shape = {IntegerAt(view, 0), IntegerAt(view, 1)};
    if (shape == Shape{rows_, layout_.columns}) return;
    block_.Refuse(block_.FullName(name), " is ", ops::ShapeText(shape), ", but config.json needs ",
                  ops::ShapeText({rows_, layout_.columns}));
  }

  // Where the settings rule out another order, it is checked only as the matrix is read. That
  // spares --describe a gigabyte of reading in a large model.
  void TakeColumnGroups(const std::string& name) {
    if (block_.Find(name) == nullptr) return;
    all_.column_groups = block_.Take(name, {"I32", "I64"}, {layout_.columns});
    if (!may_reorder_) return;
    const absl::StatusOr<std::vector<int64_t>> order = ColumnOrder(all_);
    if (!order.ok()) block_.Refuse(order.status().message());
    all_.reordered = order.ok() && !order->empty();
    if (all_.reordered) block_.SampleLast(all_.column_groups, 1);
  }

  // weight_scale_inv multiplies, despite its name.
  std::string ScalesName() const {
    if (qweight_) return module_ + "scales";
    const bool fp8 = all_.values.dtype == EXPERTD_F8_E4M3FN;
    return Spelling({name_ + "_scale", name_ + "_scale_inv", name_ + "_scales",
                     module_ + "weight_scale", module_ + "scale"})
        .value_or(name_ + (all_.name.ends_with("_blocks") ? "_scales"
                           : fp8                          ? "_scale_inv"
                                                          : "_scale"));
  }

  // How many scales each expert has, if a tensor of this shape holds one for each matrix, one for
  // each expert or one in all. Otherwise 0.
  int64_t ScalarsPerExpert(const Shape& shape) const {
    if (SameButForOnes(shape, {}) || SameButForOnes(shape, {stack_})) return 1;
    return !layout_.interleaved && SameButForOnes(shape, {stack_, layout_.parts}) ? layout_.parts
                                                                                  : 0;
  }

  ExpertdTensor TakeScalars(const std::string& name, absl::Span<const std::string_view> dtypes) {
    const StoredTensor* const tensor = block_.Find(name);
    const int64_t count = tensor == nullptr ? 0 : ScalarsPerExpert(tensor->shape);
    const ExpertdTensor view =
        block_.Take(name, dtypes, count != 0 ? tensor->shape : Stacked(layout_.parts, 1));
    if (!Present(view)) return view;
    const int64_t total = ops::ElementCount(view);
    ExpertdTensor scalars = ops::DenseView(view.data, view.dtype, {stack_, layout_.parts, 1});
    block_.SampleLast(ops::DenseView(view.data, view.dtype, {total}), total);
    scalars.strides[0] = total == 1 ? 0 : count;
    scalars.strides[1] = count == 1 ? 0 : 1;
    return scalars;
  }

  // ModelOpt's multiplies the scales, and compressed-tensors' divides them.
  void TakeGlobalScale(bool packed) {
    const std::string divisor = name_ + "_global_scale";
    const std::string name = Spelling({name_ + "_scale_2", module_ + "weight_scale_2", divisor})
                                 .value_or(packed ? divisor : name_ + "_scale_2");
    all_.global_scale = TakeScalars(name, kFloatDTypes);
    all_.global_scale_divides = name == divisor;
  }

  // [groups of all parts' rows, groups of columns]
  Shape Grid(const Encoding& encoding) const {
    return {encoding.group_rows == 0 ? layout_.parts : CeilDiv(rows_, encoding.group_rows),
            ops::GroupCount(layout_.columns, encoding.group_columns)};
  }

  bool Fits(const Scheme& scheme, const StoredTensor& scales) const {
    const Encoding& encoding = scheme.encoding;
    if (std::ranges::count(ScaleDTypes(scheme), scales.dtype) == 0) return false;
    if (encoding.group_rows == 0) return ScalarsPerExpert(scales.shape) != 0;
    const Shape grid = Grid(encoding);
    return SameButForOnes(scales.shape, Stacked(grid[0], grid[1]));
  }

  // Whether the two, which fit one tensor of scales, give some weight different ones.
  bool Disagree(const Encoding& first, const Encoding& second) const {
    const auto rows = [&](const Encoding& encoding) {
      return encoding.group_rows == 0 ? layout_.rows : encoding.group_rows;
    };
    const Shape grid = Grid(first.group_rows == 0 ? second : first);
    return (grid[0] > 1 && rows(first) != rows(second)) ||
           (grid[1] > 1 && first.group_columns != second.group_columns);
  }

  // The scheme that the tensors have, or else one to hold them against. Null if the settings have
  // none of these formats.
  const Scheme* FindScheme(std::initializer_list<ExpertdWeightFormat> formats,
                           const StoredTensor* scales) {
    // GPTQ stores zero points even for symmetric weights, so they are right for either scheme.
    const bool zero_points = qweight_ || block_.Find(name_ + "_zero_point") != nullptr;
    const Scheme* found = nullptr;
    const Scheme* first = nullptr;
    for (const Scheme& scheme : schemes_) {
      const Encoding& encoding = scheme.encoding;
      if (std::ranges::count(formats, encoding.format) == 0) continue;
      if ((scheme.packing != Packing::kOther) != qweight_) continue;
      if (first == nullptr) first = &scheme;
      if (scales == nullptr || !Fits(scheme, *scales)) continue;
      may_reorder_ |= scheme.may_reorder;
      const bool agrees = encoding.zero_points == zero_points;
      if (found == nullptr || (agrees && found->encoding.zero_points != zero_points)) {
        found = &scheme;
      } else if ((agrees || qweight_) && Disagree(found->encoding, encoding)) {
        block_.Refuse(all_.name, " could be ", EncodingText(found->encoding), " or ",
                      EncodingText(encoding), ": config.json has both");
      }
    }
    return found != nullptr ? found : first;
  }

  static std::vector<std::string_view> ScaleDTypes(const Scheme& scheme) {
    switch (scheme.encoding.traits().scales) {
      case ScaleEncoding::kE8m0:
        return {"U8", "F8_E8M0"};
      case ScaleEncoding::kE4m3:
        return {"F8_E4M3"};
      case ScaleEncoding::kF32:
        if (scheme.exponent_scales) return {"BF16", "F16", "F32", "U8", "F8_E8M0"};
        break;
      case ScaleEncoding::kNone:
      case ScaleEncoding::kActivation:
        break;
    }
    return {std::begin(kFloatDTypes), std::end(kFloatDTypes)};
  }

  // `formats` are those that the values could have.
  void TakeScales(std::initializer_list<ExpertdWeightFormat> formats) {
    const std::string name = ScalesName();
    const StoredTensor* const tensor = block_.Find(name);
    const Scheme* const scheme = FindScheme(formats, tensor);
    if (scheme == nullptr) {
      block_.Refuse(all_.name, " is ", qweight_ ? "GPTQ's or AWQ's " : "",
                    FormatTraitsOf(*formats.begin()).name,
                    ", but no quantization_config in config.json, or hf_quant_config.json beside ",
                    "it, describes that");
      return;
    }
    all_.encoding = scheme->encoding;
    all_.packing = scheme->packing;
    if (all_.encoding.group_rows == 0) {
      all_.scales = TakeScalars(name, ScaleDTypes(*scheme));
      return;
    }
    const Shape grid = Grid(all_.encoding);
    const bool fits = tensor != nullptr && Fits(*scheme, *tensor);
    const ExpertdTensor view =
        block_.Take(name, ScaleDTypes(*scheme), fits ? tensor->shape : Stacked(grid[0], grid[1]));
    all_.scales = Oriented(view, grid[0], grid[1]);
    block_.SampleLast(all_.scales, grid[0] % layout_.parts == 0 ? stack_ * layout_.parts : stack_);
  }

  // Activations get dynamic scales or stay 16-bit.
  void SkipActivationScales() {
    for (const char* name :
         {"input_scale", "input_global_scale", "input_zero_point", "activation_scale"}) {
      block_.Skip(module_ + name);
    }
    block_.Skip(name_ + "_activation_scale");
  }

  StoredMatrix Part(int64_t index) const {
    const int64_t expert = index / layout_.parts, part = index % layout_.parts;
    const auto own_rows = [&](const ExpertdTensor& all) {
      const int64_t rows = all.shape[1] / layout_.parts;
      return layout_.interleaved ? ops::Slice(ops::Select(all, expert), part, rows, layout_.parts)
                                 : ops::Slice(ops::Select(all, expert), part * rows, rows);
    };
    StoredMatrix matrix = all_;
    matrix.values = own_rows(all_.values);
    matrix.scales =
        all_.encoding.group_rows == 0 ? own_rows(all_.scales) : ops::Select(all_.scales, expert);
    matrix.zeros = ops::Select(all_.zeros, expert);
    matrix.first_row = layout_.interleaved ? part : part * layout_.rows;
    matrix.row_step = layout_.interleaved ? layout_.parts : 1;
    matrix.global_scale = ops::Select(own_rows(all_.global_scale), 0);
    return matrix;
  }

  BlockReader& block_;
  const std::vector<Scheme>& schemes_;
  const std::string& name_;
  const std::string module_;
  const MatrixLayout& layout_;
  const int64_t stack_;
  const int64_t rows_;  // Of all parts.
  bool transposed_;
  bool qweight_ = false;
  bool may_reorder_ = false;
  StoredMatrix all_ = {.rows = layout_.rows, .columns = layout_.columns};
};

}  // namespace

std::vector<StoredMatrix> TakeMatrices(BlockReader& block, const Schemes& schemes,
                                       const std::string& name, const MatrixLayout& layout) {
  return MatrixFinder(block, schemes, name, layout).Find();
}

bool HasMatrices(const BlockReader& block, const std::string& name) {
  const std::string names[] = {name, name + "_blocks", name + "_packed",
                               ModulePrefix(name) + "qweight"};
  return std::ranges::any_of(names, [&](const std::string& one) { return block.Find(one); });
}

}  // namespace expertd::service
