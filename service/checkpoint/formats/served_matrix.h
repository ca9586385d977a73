// From a matrix as a checkpoint stores it to one as a module takes it.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_SERVED_MATRIX_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_SERVED_MATRIX_H_

#include "kernels/abi/base/experts.h"
#include "service/checkpoint/formats/converter.h"
#include "service/checkpoint/formats/stored_matrix.h"

namespace expertd::service {

// Quantised values are borrowed as they are. An FP8 NaN, or a scale that is not finite, fails the
// converter.
ExpertdMatrixSource ServeMatrix(const StoredMatrix& stored, const ExpertdExpertsSpec& spec,
                                Converter& converter);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_SERVED_MATRIX_H_
