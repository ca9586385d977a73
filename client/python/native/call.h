// One op call from Python: binds its tensors, then runs it with the GIL released.

#ifndef EXPERTD_CLIENT_PYTHON_NATIVE_CALL_H_
#define EXPERTD_CLIENT_PYTHON_NATIVE_CALL_H_

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/python/native/dlpack.h"
#include "client/python/native/session.h"
#include "expertd/client.h"

namespace expertd::python {

// None, or a number of seconds.
Timeout TimeoutOf(nanobind::handle seconds);

class Call {
 public:
  struct Field {
    const char* name;
    Tensor& tensor;
  };

  // Host tensors outside regions go to the C++ client as they are if `borrow_host`.
  Call(const Session& session, bool borrow_host);

  // Fills each field from the object at its position, which may be None or a Remote.
  void Bind(nanobind::handle objects, Access access, std::span<const Field> fields);

  // The first object bound is a cache in the caller's own CUDA memory. It is never staged, so the
  // call is mapped or fails.
  void UseCacheInPlace();

  // Bit i is set if the i-th object bound has to be staged before the call can run.
  uint32_t unstaged() const { return unstaged_; }
  // Set besides for a stream-ordered call, which only needs those objects to be dense.
  static constexpr uint32_t kStageDensely = 1U << 31;

  // Waits for the streams of the CUDA tensors, then does `work`, all without the GIL and
  // interruptibly.
  void Run(absl::FunctionRef<absl::Status()> work) const;

  // Runs an op unless a tensor is unstaged, and returns unstaged(). `options` has the
  // keys of expertd.CallOptions.
  uint32_t RunOp(const nanobind::dict& options,
                 absl::FunctionRef<Client::Result(const CallOptions&)> op) const;

 private:
  // False if the tensor has to be staged.
  bool Place(Imported& imported);
  void NoteStream(const Imported& imported);
  // Why the call cannot be stream-ordered, or null.
  const char* Obstacle(const CallOptions& options) const;

  const Session& session_;
  const bool borrow_host_;
  int bound_ = 0;
  uint32_t unstaged_ = 0;
  uint32_t dense_cuda_ = 0;           // Of those, the ones that a stream can copy.
  std::optional<CudaStream> stream_;  // Of the first CUDA tensor that names one.
  bool all_on_stream_ = true;
  bool own_cache_ = false;
  bool writes_callers_region_ = false;  // And not only staging regions.
  std::vector<std::pair<const Region*, std::optional<void*>>> streams_;
};

// Adds LoadExperts and the ops to Session's class.
void DefineOps(nanobind::class_<Session>& session);

}  // namespace expertd::python

#endif  // EXPERTD_CLIENT_PYTHON_NATIVE_CALL_H_
