// usage: mock_frontend ADDRESS [MODULE_FOLDER]
// Makes two stream-ordered calls on the mock driver. It stops itself after the first, and again
// once its stream waits for the second, during which a test kills it. With the mock GPU's folder
// the calls are mapped, and the switches there control them.

#include <csignal>
#include <cstdlib>
#include <thread>

#include "expertd/client.h"
#include "tests/ordered/mock_driver.h"
#include "tests/support/checkpoint.h"

int main(int count, char** argv) {
  using expertd::DType, expertd::Tensor;
  constexpr int64_t kHidden = expertd::test::MoeShape().hidden;
  uint16_t x[kHidden] = {};
  expertd::test::MockStream stream;
  expertd::ClientOptions options = {.address = argv[1]};
  if (count > 2) {
    options.module_dir = argv[2];
    setenv("EXPERTD_MOCK_FOLDER", argv[2], 1);
  }
  const expertd::Client client = expertd::Client::Connect(options).value();
  const Tensor row = Tensor::Cuda(x, DType::kBf16, {1, kHidden});
  const auto call = [&] {
    return client.MoeLayer({.x = row, .out = row}, {.stream = stream.handle()}).ok();
  };
  if (!call()) return 1;
  stream.Synchronize();
  raise(SIGSTOP);
  if (!call()) return 1;
  while (!stream.waiting()) std::this_thread::yield();
  return raise(SIGSTOP);
}
