// A weight format, with the groups of weights that share a scale.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_ENCODING_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_ENCODING_H_

#include <cstdint>
#include <string>

#include "kernels/abi/base/weight_formats.h"

namespace expertd::service {

// As in ExpertdExpertsSpec, but a checkpoint may have groups that no module takes.
struct Encoding {
  ExpertdWeightFormat format = EXPERTD_WEIGHTS_PLAIN;
  int32_t group_rows = 0;     // 0 in a quantised format: one scale serves the whole matrix.
  int32_t group_columns = 0;  // 0 for whole rows.
  bool zero_points = false;
  bool act_order = false;  // Only of served experts; a stored matrix has `reordered`.

  const FormatTraits& traits() const { return FormatTraitsOf(format); }
  bool operator==(const Encoding&) const = default;
};

// "fp8 128x128", "int4 per row with zero points", "mxfp4", "unquantised".
std::string EncodingText(const Encoding& encoding);

// `spec` with this encoding.
ExpertdExpertsSpec WithEncoding(ExpertdExpertsSpec spec, const Encoding& encoding);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_ENCODING_H_
