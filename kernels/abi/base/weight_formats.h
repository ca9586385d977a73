// The traits of every weight format, for host and device code alike.
//
// A format is an encoding of the values, an encoding of their scales, and the groups of weights
// that share a scale. Code asks a format's row for the trait that it needs. Only a decoder, or the
// reader of a file format, names a format. docs/architecture.md says how to add one.

#ifndef EXPERTD_KERNELS_ABI_BASE_WEIGHT_FORMATS_H_
#define EXPERTD_KERNELS_ABI_BASE_WEIGHT_FORMATS_H_

#include <cstdint>

#include "kernels/abi/base/experts.h"
#include "kernels/abi/base/support.h"

// Switches over formats and encodings have no default, so one that misses a case must not compile.
#pragma GCC diagnostic error "-Wswitch"

namespace expertd {

// The 4-bit encodings have column 2j in the low half of byte j.
enum class ValueEncoding {
  kActivation,  // A float of the activations' dtype.
  kE4m3,        // An e4m3fn that is not NaN.
  kE2m1,        // A sign bit and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
  kUint4,       // 0 to 15, less the zero point.
  kInt8,        // -128 to 127, in two's complement.
};

enum class ScaleEncoding {
  kNone,
  kActivation,  // A float of the activations' dtype.
  kF32,
  kE8m0,  // A u8 s below 255, for 2^(s - 127).
  kE4m3,  // An e4m3fn from 0 to 448.
};

// The groups of weights that may share a scale: a spec's group_rows x group_columns.
struct ScaleGroups {
  int32_t columns = 0;      // 1 x columns.
  bool multiples = false;   // Also 1 x any multiple of columns.
  bool blocks = false;      // Also columns x columns.
  bool whole_rows = false;  // Also 1 x 0.

  // Whether the format leaves no choice.
  constexpr bool fixed() const { return !multiples && !blocks && !whole_rows; }
};

struct FormatTraits {
  ExpertdWeightFormat format;
  const char* name;     // In messages.
  const char* keyword;  // In the Python API and in --describe.

  ValueEncoding values;
  int bits = 0;  // Of a value; 0 if the activations' dtype decides.
  // The dtype of a matrix that a module is given, and the dtype in which frontends usually hold
  // those bytes. Both are absent if the activations' dtype decides.
  ExpertdDType storage = EXPERTD_ABSENT;
  ExpertdDType packing = EXPERTD_ABSENT;
  int32_t width_multiple = 1;  // Of the hidden and the intermediate width.

  ScaleEncoding scales = ScaleEncoding::kNone;
  ScaleGroups groups = {};
  bool global_scale = false;  // Whether each matrix has an f32 that multiplies all its scales.
  bool zero_points = false;   // Whether each group may have its own.
  int default_zero = 0;       // The zero point of a group that has none.
  bool act_order = false;     // Whether experts may have GPTQ's activation order.

  bool takes_f16 = true;  // As activations. Every format takes bf16, and on a CPU f32.
  // What a kernel may quantise the activations to: see ExpertdKernel::quantises_activations.
  ExpertdDType quantised_activations = EXPERTD_ABSENT;
  // The columns that then share a scale. With 0 a whole row does, and its scale is a power of two.
  int32_t activation_group = 0;

  constexpr bool quantised() const { return scales != ScaleEncoding::kNone; }
  // How many values one element of a module's matrix holds.
  constexpr int values_per_element() const {
    return bits == 0 ? 1 : 8 * ElementBytes(storage) / bits;
  }
  constexpr int ValueBits(ExpertdDType activations) const {
    return bits == 0 ? 8 * ElementBytes(activations) : bits;
  }
  // Of the scales that a module is given.
  constexpr ExpertdDType ScaleDType(ExpertdDType activations) const {
    switch (scales) {
      case ScaleEncoding::kNone:
        break;
      case ScaleEncoding::kActivation:
        return activations;
      case ScaleEncoding::kF32:
        return EXPERTD_F32;
      case ScaleEncoding::kE8m0:
        return EXPERTD_U8;
      case ScaleEncoding::kE4m3:
        return EXPERTD_F8_E4M3FN;
    }
    return EXPERTD_ABSENT;
  }
};

// In the order of ExpertdWeightFormat.
inline constexpr FormatTraits kWeightFormats[] = {
    {.format = EXPERTD_WEIGHTS_PLAIN,
     .name = "plain",
     .keyword = "plain",
     .values = ValueEncoding::kActivation},
    {.format = EXPERTD_WEIGHTS_FP8,
     .name = "FP8",
     .keyword = "fp8",
     .values = ValueEncoding::kE4m3,
     .bits = 8,
     .storage = EXPERTD_F8_E4M3FN,
     .packing = EXPERTD_F8_E4M3FN,
     .scales = ScaleEncoding::kF32,
     .groups = {.columns = 128, .blocks = true, .whole_rows = true},
     .quantised_activations = EXPERTD_F8_E4M3FN,
     .activation_group = 128},
    {.format = EXPERTD_WEIGHTS_MXFP4,
     .name = "MXFP4",
     .keyword = "mxfp4",
     .values = ValueEncoding::kE2m1,
     .bits = 4,
     .storage = EXPERTD_U8,
     .packing = EXPERTD_U8,
     .width_multiple = 32,
     .scales = ScaleEncoding::kE8m0,
     .groups = {.columns = 32},
     .quantised_activations = EXPERTD_F8_E4M3FN},
    {.format = EXPERTD_WEIGHTS_INT4,
     .name = "INT4",
     .keyword = "int4",
     .values = ValueEncoding::kUint4,
     .bits = 4,
     .storage = EXPERTD_U8,
     .packing = EXPERTD_I32,
     .width_multiple = 32,
     .scales = ScaleEncoding::kActivation,
     .groups = {.columns = 32, .multiples = true, .whole_rows = true},
     .zero_points = true,
     .default_zero = 8,
     .act_order = true,
     .quantised_activations = EXPERTD_F8_E4M3FN},
    {.format = EXPERTD_WEIGHTS_NVFP4,
     .name = "NVFP4",
     .keyword = "nvfp4",
     .values = ValueEncoding::kE2m1,
     .bits = 4,
     .storage = EXPERTD_U8,
     .packing = EXPERTD_U8,
     .width_multiple = 32,
     .scales = ScaleEncoding::kE4m3,
     .groups = {.columns = 16},
     .global_scale = true},
    {.format = EXPERTD_WEIGHTS_MXFP8,
     .name = "MXFP8",
     .keyword = "mxfp8",
     .values = ValueEncoding::kE4m3,
     .bits = 8,
     .storage = EXPERTD_F8_E4M3FN,
     .packing = EXPERTD_F8_E4M3FN,
     .width_multiple = 32,
     .scales = ScaleEncoding::kE8m0,
     .groups = {.columns = 32},
     .takes_f16 = false},
    {.format = EXPERTD_WEIGHTS_INT8,
     .name = "INT8",
     .keyword = "int8",
     .values = ValueEncoding::kInt8,
     .bits = 8,
     .storage = EXPERTD_U8,
     .packing = EXPERTD_U8,
     .width_multiple = 32,
     .scales = ScaleEncoding::kActivation,
     .groups = {.columns = 32, .multiples = true, .whole_rows = true},
     .act_order = true},
};

inline constexpr int kWeightFormatCount = sizeof kWeightFormats / sizeof kWeightFormats[0];

static_assert(
    [] {
      int place = 0;
      for (const FormatTraits& traits : kWeightFormats) {
        if (traits.format != place++) return false;
      }
      return true;
    }(),
    "a format's row is not at its number");

// A number from outside must first pass ops::CheckFormat, as that of every spec has.
constexpr const FormatTraits& FormatTraitsOf(ExpertdWeightFormat format) {
  return kWeightFormats[format];
}

// Absent for plain weights.
constexpr ExpertdDType ScaleDType(const ExpertdExpertsSpec& spec) {
  return FormatTraitsOf(spec.format).ScaleDType(spec.dtype);
}

// Calls function.operator()<format>(). That is compiled for every row, so a template that lacks a
// format's specialisation does not compile.
template <int kRow = 0, typename Function>
void WithFormat(ExpertdWeightFormat format, const Function& function) {
  if constexpr (kRow < kWeightFormatCount) {
    constexpr ExpertdWeightFormat kFormat = kWeightFormats[kRow].format;
    if (format == kFormat) return function.template operator()<kFormat>();
    WithFormat<kRow + 1>(format, function);
  }
}

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_BASE_WEIGHT_FORMATS_H_
