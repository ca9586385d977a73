// The least that gRPC can do with a message: no Protobuf, and no copy but the kernel's.

#ifndef EXPERTD_TESTS_BENCH_NATIVE_ECHO_H_
#define EXPERTD_TESTS_BENCH_NATIVE_ECHO_H_

#include <memory>
#include <string>

namespace expertd::test {

// Its server is a forked process on loopback, so make it before anything else uses gRPC.
class Echo {
 public:
  Echo();
  ~Echo();

  // Throws if it fails.
  void Call(const std::string& bytes);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace expertd::test

#endif  // EXPERTD_TESTS_BENCH_NATIVE_ECHO_H_
