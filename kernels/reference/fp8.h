// FP8 numbers, by way of a list of them all, and the score of a key.

#ifndef EXPERTD_KERNELS_REFERENCE_FP8_H_
#define EXPERTD_KERNELS_REFERENCE_FP8_H_

#include <cstdint>
#include <vector>

#include "kernels/reference/rows.h"

namespace expertd::ops {

double DecodeFp8(ExpertdDType format, uint8_t byte);
// Clamps to +-F, and rounds to nearest even.
uint8_t EncodeFp8(ExpertdDType format, float value);

// Of an FP8 tensor of rank 1.
Row LoadFp8Row(const ExpertdTensor& vector);

struct Quantizer {
  ExpertdDType format;
  float epsilon;
  bool ue8m0;

  // Writes a byte for each of `count` values, and returns their scale.
  float Quantize(const double* values, int64_t count, uint8_t* bytes) const;
};

struct Key {
  Row values;
  double scale;
};

class Query {
 public:
  // q is [H, D] of any float dtype, and weights is [H].
  Query(const ExpertdTensor& q, const ExpertdTensor& weights);

  double Score(const Key& key) const;

 private:
  std::vector<Row> heads_;
  Row weights_;
};

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_FP8_H_
