// Crossing between Python and the C++ client: errors, and the interpreter's lock.

#ifndef EXPERTD_CLIENT_PYTHON_NATIVE_SUPPORT_H_
#define EXPERTD_CLIENT_PYTHON_NATIVE_SUPPORT_H_

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "expertd/ops.h"

namespace expertd::python {

namespace nb = nanobind;

// Before 3.14, Python ends a thread that asks for the GIL during shutdown by unwinding it, and
// running Python code may ask at any time. Unwinding would free objects without the GIL and then
// crash the process, so such a thread is parked instead.
[[noreturn]] inline void Park() {
  while (true) pause();
}

// `work` may ask for the GIL, and should own no Python object meanwhile.
template <typename Work>
auto ParkedAtShutdown(Work work) {
  try {
    return work();
  } catch (const abi::__forced_unwind&) {
    Park();
  }
}

// Raises expertd.Error unless `status` is OK.
inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object types =
      ParkedAtShutdown([] { return nb::module_::import_("expertd._core._types"); });
  const nb::object type = types.attr("Error");
  const nb::str code(absl::StatusCodeToString(status.code()).c_str());
  const nb::bytes bytes(status.message().data(), status.message().size());
  const nb::object message = bytes.attr("decode")("utf-8", "backslashreplace");
  const nb::object error = ParkedAtShutdown([&] { return type(code, message); });
  PyErr_SetObject(type.ptr(), error.ptr());
  throw nb::python_error();
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Releases the GIL while it lives.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {
    ParkedAtShutdown([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

template <typename Work>
auto WithoutGil(Work work) {
  const Unlocked unlocked;
  return work();
}

// With 0 `shards` it names no shard.
inline LayerRef LayerRefOf(std::string model, int64_t layer, int64_t shard, int64_t shards) {
  LayerRef named = {std::move(model), layer};
  if (shards != 0) named.shard = Shard{shard, shards};
  return named;
}

}  // namespace expertd::python

#endif  // EXPERTD_CLIENT_PYTHON_NATIVE_SUPPORT_H_
