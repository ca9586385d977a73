// A daemon in this process, without gRPC.

#ifndef EXPERTD_TESTS_FUZZ_DAEMON_H_
#define EXPERTD_TESTS_FUZZ_DAEMON_H_

#include <memory>

#include "service/handlers/daemon.h"
#include "service/transport/ring/rings.h"

namespace expertd::fuzz {

// It has the CPU device, a model whose layer 1 has experts, and one lease.
struct Served {
  Served();

  service::Rings rings;
  service::Daemon daemon{{}};
  std::shared_ptr<service::Lease> lease;
};

Served& TheDaemon();

// An ExecuteRequest's bytes, from its text.
std::string Request(const std::string& text);

}  // namespace expertd::fuzz

#endif  // EXPERTD_TESTS_FUZZ_DAEMON_H_
