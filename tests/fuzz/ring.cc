// The input is a byte whose lowest bit makes the ring stream-ordered, and then its whole memory.

#include "service/transport/ring/ring.h"

#include <thread>

#include "tests/fuzz/daemon.h"
#include "tests/fuzz/target.h"

namespace expertd::fuzz {
namespace {

v1::RingLayout Layout(bool stream_ordered) {
  return {.cells = stream_ordered ? 1U : 2U, .entries = 2, .message_bytes = 1024};
}

std::string Seed(bool stream_ordered, uint32_t first_entry) {
  alignas(64) char memory[8192] = {};
  v1::RingLayout layout = Layout(stream_ordered);
  layout.base = memory;
  for (const uint32_t i : {0, 1}) {
    const std::string request = Request(
        i == 0 ? "op {moe_sum {x {dtype: 1 shape: [1,1,1] data: 'abcd'}}}" : "launch {plan: 1}");
    layout.entry(i).request_bytes = request.copy(layout.entry(i).request(), request.size());
    if (i < layout.cells) layout.cell(i).state = (first_entry + i) % 2 + 1;
  }
  return static_cast<char>(stream_ordered) + std::string(memory, layout.bytes());
}

}  // namespace

std::vector<std::string> Seeds() { return {Seed(false, 0), Seed(true, 0), Seed(true, 1)}; }

bool Feed(std::string_view input) {
  if (input.empty()) return false;
  const bool stream_ordered = (input[0] & 1) != 0;
  Served& served = TheDaemon();
  v1::RingLayout layout = Layout(stream_ordered);
  const std::shared_ptr<service::Region> memory = service::Region::OnHost(layout.bytes()).value();
  layout.base = memory->Locate("", 0, layout.bytes()).value();
  input.copy(layout.base, layout.bytes(), 1);
  const auto ring = std::make_shared<service::Ring>(served.daemon, *served.lease,
                                                    served.rings.wakeup(), layout, memory);
  if (stream_ordered) ring->MakeStreamOrdered();
  const v1::RingHeader& header = layout.header();
  const uint32_t taken = header.taken, settled = header.settled;
  uint32_t calls = 0;
  for (; service::Ring::Poll(ring); ++calls) {
    while (served.daemon.in_flight > 0) std::this_thread::yield();
  }
  if (calls > layout.cells) std::abort();
  // Whatever became of the call, a GPU that waits for it must go on.
  if (stream_ordered && calls == 1 &&
      (layout.cell(0).state != v1::RingCell::kAnswered || header.taken != taken + 1 ||
       header.settled != settled + 1)) {
    std::abort();
  }
  return calls == layout.cells;
}

}  // namespace expertd::fuzz
