// A stored matrix's parts, each as modules lay it out. Nothing here changes a weight's value.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_UNPACK_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_UNPACK_H_

#include <cstdint>
#include <vector>

#include "service/checkpoint/formats/converter.h"
#include "service/checkpoint/formats/stored_matrix.h"

namespace expertd::service {

// Each result has dense rows. It is a view of the file if that holds it so already.

// [rows, columns] bytes, or [rows, columns / 2] for 4 bits, in the dtype that the format stores.
ExpertdTensor UnpackValues(const StoredMatrix& stored, Converter& converter);

// A scale for each group of `encoding`, which lies within one of the stored groups. `dtype` is a
// float's, or that of the stored scales.
ExpertdTensor UnpackScales(const StoredMatrix& stored, const Encoding& encoding, ExpertdDType dtype,
                           Converter& converter);

// u8, in the shape of those scales, with the offset that the stored values have.
ExpertdTensor UnpackZeros(const StoredMatrix& stored, const Encoding& encoding,
                          Converter& converter);

// What multiplies each scale: 1 if the format has no such thing, and 0 for a dead expert.
float GlobalScale(const StoredMatrix& stored, Converter& converter);

// ColumnOrder, which fails the converter if the matrix was not known to be reordered.
std::vector<int64_t> CheckedColumnOrder(const StoredMatrix& stored, Converter& converter);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_UNPACK_H_
