// Letting Python handle signals, such as Ctrl-C, while the client waits.

#ifndef EXPERTD_CLIENT_PYTHON_NATIVE_SIGNALS_H_
#define EXPERTD_CLIENT_PYTHON_NATIVE_SIGNALS_H_

#include "absl/functional/function_ref.h"
#include "client/cpp/base/interrupt.h"
#include "client/python/native/support.h"

namespace expertd::python {

// Without the GIL. True if a handler has raised, which leaves its exception set.
bool RunSignalHandlers();

// Does `work` without the GIL, and returns its result. If a signal handler raises meanwhile, the
// client's waits end and this raises that exception. Any other handler leaves them alone.
template <typename Work>
auto Interruptibly(Work work) {
  const InterruptScope scope(RunSignalHandlers);
  auto result = WithoutGil(work);
  if (scope.interrupted()) throw nb::python_error();
  return result;
}

// The same for a destructor, which cannot raise. The Python code that runs next does.
void InterruptiblyInDestructor(absl::FunctionRef<void()> work);

}  // namespace expertd::python

#endif  // EXPERTD_CLIENT_PYTHON_NATIVE_SIGNALS_H_
