// Reads any DLPack producer's tensor.

#ifndef EXPERTD_CLIENT_PYTHON_NATIVE_DLPACK_H_
#define EXPERTD_CLIENT_PYTHON_NATIVE_DLPACK_H_

#include <nanobind/nanobind.h>

#include <optional>

#include "expertd/tensor.h"

namespace expertd::python {

enum class Access { kRead, kWrite };

// Valid while the Python object lives.
struct Imported {
  Tensor tensor;  // Its `data` is a device pointer unless `on_host`; no strides if row-major.
  bool on_host = false;
  bool cuda = false;  // If neither, only its framework can read it.
  int ordinal = 0;
  std::optional<void*> stream;  // The producer's current CUDA stream, if it says.
};

// Raises a TypeError that starts with `name`.
Imported Import(const char* name, nanobind::handle object, Access access);

}  // namespace expertd::python

#endif  // EXPERTD_CLIENT_PYTHON_NATIVE_DLPACK_H_
