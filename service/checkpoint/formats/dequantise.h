// The weights that a stored matrix stands for.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_DEQUANTISE_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_DEQUANTISE_H_

#include "service/checkpoint/formats/converter.h"
#include "service/checkpoint/formats/stored_matrix.h"

namespace expertd::service {

// Dense [rows, columns] of a float `dtype`, rounded to nearest; absent if `stored` is. A quantised
// weight that is not finite fails the converter.
ExpertdTensor Dequantise(const StoredMatrix& stored, ExpertdDType dtype, Converter& converter);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_DEQUANTISE_H_
