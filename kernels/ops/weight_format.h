// The sizes of a spec's weights, and the values that quantised ones may not hold.

#ifndef EXPERTD_KERNELS_OPS_WEIGHT_FORMAT_H_
#define EXPERTD_KERNELS_OPS_WEIGHT_FORMAT_H_

#include <array>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/abi/base/weight_formats.h"

namespace expertd::ops {

// That a number names a format.
absl::Status CheckFormat(ExpertdWeightFormat format);

// The part of Check(spec) that concerns the format and its groups.
absl::Status CheckFormat(const ExpertdExpertsSpec& spec);

// How many groups of `group` cover `size`. A group of 0 takes all of it.
inline int64_t GroupCount(int64_t size, int64_t group) {
  return group == 0 ? 1 : (size + group - 1) / group;
}

// Of the scales and zero points of a quantised matrix of `rows` by `columns` values.
std::array<int64_t, 2> ScalesShape(const ExpertdExpertsSpec& spec, int64_t rows, int64_t columns);

// All the experts of a checked spec, with their scales, zero points and biases. A module
// may pad them.
uint64_t ExpertsBytes(const ExpertdExpertsSpec& spec);

// These read a tensor in host memory, of any rank, and name its first bad element.

// Refuses a quantised value that is no number: e4m3fn's NaNs.
absl::Status CheckWeightValues(absl::string_view name, const ExpertdTensor& values,
                               const ExpertdExpertsSpec& spec);
// Refuses a float that is not finite in the spec's ScaleDType, an e4m3fn that is negative or NaN,
// E8M0's NaN, 255, and an E8M0 so large that a weight could overflow the activations' dtype.
absl::Status CheckScaleValues(absl::string_view name, const ExpertdTensor& scales,
                              const ExpertdExpertsSpec& spec);
// Refuses a float that is not finite in f32.
absl::Status CheckGlobalScaleValues(absl::string_view name, const ExpertdTensor& scales);
// Refuses a u8 above 15.
absl::Status CheckZeroValues(absl::string_view name, const ExpertdTensor& zeros);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_WEIGHT_FORMAT_H_
