// A stand-in for libcuda.so.1, with what the client uses of it. A stream is a thread, a graph is a
// list of work, and the one GPU's memory is the host's.

#ifndef EXPERTD_TESTS_ORDERED_MOCK_DRIVER_H_
#define EXPERTD_TESTS_ORDERED_MOCK_DRIVER_H_

#include <functional>
#include <memory>

#include "expertd/cuda.h"

#pragma GCC visibility push(default)

namespace expertd::test {

struct MockDriver {
  bool mps = true;
  bool compiles = true;
  int cluster_blocks = 8;                    // The most that a launch may have.
  bool impatient = false;                    // The clock of a kernel that spins runs out at once.
  std::function<void()> before_next_launch;  // On the thread that enqueues.
  int context_waits = 0;                     // Each would spoil a capture.
  int launches = 0;                          // Of the kernel that served calls have.
};
MockDriver& Driver();

struct MockGraph;

class MockStream {
 public:
  MockStream();
  ~MockStream();

  CudaStream handle() { return {this}; }
  void Enqueue(std::function<void()> work);
  void Synchronize();
  // Whether it has rung a daemon and is held for the answer.
  bool waiting() const;
  // Whether it is a kernel that holds it.
  bool spinning() const;

  std::shared_ptr<MockGraph> Capture(const std::function<void()>& enqueue);
  void Replay(const std::shared_ptr<MockGraph>& graph);

  struct State;
  const std::unique_ptr<State> state;
};

}  // namespace expertd::test

#pragma GCC visibility pop

#endif  // EXPERTD_TESTS_ORDERED_MOCK_DRIVER_H_
