// What config.json's quantization_config lets a matrix of experts be.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISATION_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISATION_H_

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/abi/base/weight_formats.h"
#include "service/checkpoint/files/config.h"

namespace expertd::service {

// As in ExpertdExpertsSpec.
struct Encoding {
  ExpertdWeightFormat format = EXPERTD_WEIGHTS_PLAIN;
  int32_t group_rows = 0;
  int32_t group_columns = 0;
  bool zero_points = false;

  const FormatTraits& traits() const { return FormatTraitsOf(format); }
  bool operator==(const Encoding&) const = default;
};

// "fp8 128x128", "int4 per row with zero points", "mxfp4", "unquantised".
std::string EncodingText(const Encoding& encoding);

struct Scheme {
  Encoding encoding;
  bool per_tensor = false;       // One scale is stored, and served as that of each row.
  bool exponent_scales = false;  // An FP8 scale may be a byte s that stands for 2^(s - 127).
};

// None without a quantization_config. Which matrix has which scheme, or none, is left to its
// tensors: each library matches the config's lists of modules by rules and names of its own.
std::vector<Scheme> ReadSchemes(const Config& config);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISATION_H_
