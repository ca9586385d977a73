// Judges a layer's output by the float64 reference, straight from the checkpoint's files.

#ifndef EXPERTD_TESTS_DEMO_ORACLE_H_
#define EXPERTD_TESTS_DEMO_ORACLE_H_

#include <cstdint>

#include "service/checkpoint/checkpoint.h"

namespace expertd::demo {

struct Error {
  double relative = 0;
  // A kernel for FP8 weights may quantise activations. True if the reference that does was nearer.
  bool fp8_inputs = false;
};

// The relative error of `out`, which layer `number` gave for `x`, over at most 16 tokens spread
// from the first to the last. Both are [T, H] in host memory, and `x` is the router's input too.
Error LayerError(const service::Checkpoint& checkpoint, int64_t number, const ExpertdTensor& x,
                 const ExpertdTensor& out);

}  // namespace expertd::demo

#endif  // EXPERTD_TESTS_DEMO_ORACLE_H_
