#include "client/python/native/signals.h"

#include <unistd.h>

#include <memory>

namespace expertd::python {
namespace {

// What a handler raised in a destructor. Only the main thread uses it.
nb::python_error* deferred = nullptr;

// Python handles signals on no other.
bool OnMainThread() { return gettid() == getpid(); }

int RaiseDeferred(void*) {
  std::unique_ptr<nb::python_error>(std::exchange(deferred, nullptr))->restore();
  return -1;
}

}  // namespace

bool RunSignalHandlers() {
  if (!OnMainThread()) return false;
  const InterruptScope handlers_own_waits([] { return false; });
  const nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

void InterruptiblyInDestructor(absl::FunctionRef<void()> work) {
  const nb::error_scope unwinding;  // An exception may be on its way already.
  // One Ctrl-C ends the waits of all the objects that go together.
  const InterruptScope scope(
      [] { return (OnMainThread() && deferred != nullptr) || RunSignalHandlers(); });
  WithoutGil(work);
  if (!scope.interrupted() || deferred != nullptr) return;
  deferred = new nb::python_error();
  if (Py_AddPendingCall(RaiseDeferred, nullptr) != 0) delete std::exchange(deferred, nullptr);
}

}  // namespace expertd::python
