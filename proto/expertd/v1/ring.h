// The layout of a ring: shared memory that carries serialised ExecuteRequests to the daemon, and
// ExecuteResponses back. Words are little-endian, and a new ring holds zeros.
//
//   header | cell 0, its reply | cell 1, its reply | ... | entry 0, its request | ...
//
// To call, a client fills an entry, and writes the entry's number plus one to the next cell's
// `state`; cells are used in turn. The daemon runs one call of a ring at a time, writes the cell's
// reply, and sets `state` to kAnswered plus the reply's size. The empty reply is success. The
// daemon never writes to an entry, so one can be launched again as it is.
//
// A side that will sleep sets its flag in the header, looks at the cell once more, and waits for
// the ring's socket. The other side, after writing `state`, sends a byte if it sees that flag.
// Those writes and reads are sequentially consistent.
//
// To give up, a client sets the cell's `withdrawn` and then reads `running`. The daemon sets that
// before it reads `withdrawn` and launches a call, and clears it when the writes have stopped. So
// if it is 0, the call writes nothing more, however busy the daemon is. Those are sequentially
// consistent too.
//
// When a ring ends, the daemon closes the socket, and then the memory turns to zeros.
//
// A *stream-ordered* ring is for a GPU, which can write a word and wait for one, but can neither
// send a byte nor read a reply. It has one cell, and differs in these ways:
//
// - The daemon looks at it every few milliseconds even when asleep. A byte still wakes it.
// - The daemon copies a call's request, counts it in `taken`, and sets `state` to 0. Once the
//   outputs are written, or the call has failed, `state` becomes kAnswered and the next may come.
// - `failed` is cleared with `state`, and is 1 before kAnswered if the call has failed.
// - Before kAnswered, `state` may become kNotice: the call's last kernel has its place on the GPU,
// so
//   one of the client's may spin without holding it up.
// - The call is counted in `settled` last. If it has failed and `failure_bytes` is 0, the
//   daemon first writes the reply and sets that to its size. The client clears it.
// - Either side sets `withdrawn` to end the ring, and it stays set. So a GPU that waits for
//   kReleased in the 64 bits at `state` is never left waiting.
// - The first page of the memory keeps its contents after the end.

#ifndef EXPERTD_PROTO_EXPERTD_V1_RING_H_
#define EXPERTD_PROTO_EXPERTD_V1_RING_H_

#include <atomic>
#include <cstdint>

namespace expertd::v1 {

using RingWord = std::atomic<uint32_t>;

struct RingHeader {
  alignas(64) RingWord daemon_asleep;
  RingWord taken;
  RingWord settled;
  RingWord failure_bytes;
  alignas(64) RingWord client_asleep;
  RingWord client_gave_up;  // For the client's own use: its GPU went on without an answer.
  RingWord running;  // The daemon's, but on this line, which a client that spins leaves alone.
};

struct alignas(64) RingCell {
  static constexpr uint32_t kAnswered = 1U << 31;
  static constexpr uint32_t kNotice = 1U << 30;
  static constexpr uint64_t kReleased = kAnswered | uint64_t{1} << 32;

  RingWord state;
  // The client sets it to give up. The call is answered whether it has run or not.
  RingWord withdrawn;
  RingWord failed;  // Of a stream-ordered ring.

  static bool IsCall(uint32_t state) { return state != 0 && state < kAnswered; }
  char* reply() { return reinterpret_cast<char*>(this + 1); }
};

struct alignas(64) RingEntry {
  RingWord request_bytes;

  char* request() { return reinterpret_cast<char*>(this + 1); }
};

static_assert(RingWord::is_always_lock_free && sizeof(RingWord) == 4);
static_assert(sizeof(RingHeader) == 128 && sizeof(RingCell) == 64 && sizeof(RingEntry) == 64);

// Each side keeps its own copy of the sizes in CreateRingRequest.
struct RingLayout {
  uint32_t cells;
  uint32_t entries;
  uint32_t message_bytes;
  char* base = nullptr;

  uint64_t bytes() const { return Offset(uint64_t{cells} + entries); }
  RingHeader& header() const { return *reinterpret_cast<RingHeader*>(base); }
  RingCell& cell(uint32_t index) const {
    return *reinterpret_cast<RingCell*>(base + Offset(index));
  }
  RingEntry& entry(uint32_t index) const {
    return *reinterpret_cast<RingEntry*>(base + Offset(uint64_t{cells} + index));
  }

 private:
  uint64_t Offset(uint64_t slot) const {
    return sizeof(RingHeader) + slot * (sizeof(RingCell) + message_bytes);
  }
};

}  // namespace expertd::v1

#endif  // EXPERTD_PROTO_EXPERTD_V1_RING_H_
