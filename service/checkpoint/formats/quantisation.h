// What a checkpoint's quantisation settings let a matrix be.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISATION_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISATION_H_

#include <vector>

#include "absl/status/status.h"
#include "service/checkpoint/files/config.h"
#include "service/checkpoint/formats/encoding.h"

namespace expertd::service {

// The conventions of tensors named `qweight` and `qzeros`, which their shapes do not tell apart.
enum class Packing {
  kOther,   // The scheme has no such tensors.
  kGptq,    // Words run along the columns, and each zero point is stored less one.
  kGptqV2,  // The same, with zero points as they are.
  kAwq,     // Words run along the rows, and hold the even rows before the odd ones.
};

struct Scheme {
  Encoding encoding;
  Packing packing = Packing::kOther;
  bool exponent_scales = false;  // An FP8 scale may be a byte s that stands for 2^(s - 127).
  bool may_reorder = false;      // A g_idx may put columns in other groups than their places give.

  bool operator==(const Scheme&) const = default;
};

// Which matrix has which scheme, or none, is left to its tensors: each library matches the config's
// lists of modules by rules and names of its own.
struct Schemes {
  std::vector<Scheme> supported;
  // Names the first setting that is not supported. It may concern only modules that are not read,
  // so it counts only if a tensor is then refused.
  absl::Status unsupported;
  bool fp8_weights_only = false;  // Some FP8 weights are declared without FP8 activations.
  // All 4-bit weights are declared with activations that are FP8, or smaller floats.
  bool four_bits_with_fp8 = false;
  bool int8_activations = false;  // All quantised weights are declared with INT8 activations.
};

// From a quantization_config, or from all of ModelOpt's hf_quant_config.json. It fails `settings`
// only for what could change an MoE layer's result and leave no trace among its tensors.
Schemes ReadSchemes(Config settings);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISATION_H_
