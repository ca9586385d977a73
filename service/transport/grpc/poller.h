// The threads that take events from gRPC's completion queue.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_POLLER_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_POLLER_H_

#include <atomic>
#include <chrono>
#include <thread>

#include "common/spinner.h"
#include "service/transport/grpc/rpc.h"

namespace expertd::service {

// Threads that all sleep in the queue hand a call from one to another, and each hand-over costs
// more than a short kernel. So after an event one of them spins, and the others stay out of the
// queue for as long as that one has time to spare.
class Poller {
 public:
  // Returns once the queue has been shut down. Several threads run it.
  void Run(grpc::CompletionQueue& queue, std::chrono::microseconds spin) {
    Spinner spinner(spin);
    uint64_t seen = empty_polls_;
    void* tag = nullptr;
    for (bool ok = false; queue.Next(&tag, &ok);) {
      (*static_cast<Event*>(tag))(ok);
      if (!spinning_.exchange(true)) {
        Spin(queue, spinner);
        spinning_ = false;
      }
      while (spinning_ && seen != empty_polls_) {
        seen = empty_polls_;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  }

 private:
  void Spin(grpc::CompletionQueue& queue, Spinner& spinner) {
    for (spinner.Reset(); spinner.Spin();) {
      void* tag = nullptr;
      bool ok = false;
      if (queue.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
          grpc::CompletionQueue::GOT_EVENT) {
        (*static_cast<Event*>(tag))(ok);
        spinner.Reset();
      } else {
        ++empty_polls_;
      }
    }
  }

  std::atomic<bool> spinning_ = false;
  std::atomic<uint64_t> empty_polls_ = 0;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_POLLER_H_
