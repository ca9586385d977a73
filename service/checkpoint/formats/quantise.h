// Quantising a matrix as it is loaded, with no calibration data.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISE_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISE_H_

#include <string>

#include "service/checkpoint/formats/converter.h"
#include "service/checkpoint/formats/encoding.h"

namespace expertd::service {

// What --quantize makes of weights. `format` is FP8 or INT4.
Encoding QuantisedEncoding(ExpertdWeightFormat format);

// `weights` is dense f32, and `spec` has such an encoding and has been checked. The result does not
// depend on the number of threads. A weight that is not finite fails the converter, by `name`.
ExpertdMatrixSource Quantise(const std::string& name, const ExpertdTensor& weights,
                             const ExpertdExpertsSpec& spec, Converter& converter);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_QUANTISE_H_
