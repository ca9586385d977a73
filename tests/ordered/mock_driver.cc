#include "tests/ordered/mock_driver.h"

#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <future>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "client/cpp/cuda/cuda_driver.h"
#include "client/cpp/cuda/doorbell_kernel.h"
#include "proto/expertd/v1/ring.h"

namespace expertd::test {
namespace {

using Work = std::function<void()>;

using Event = std::shared_ptr<std::atomic<int>>;  // Counts the records that are not yet reached.

// The one whose thread this is, which for a graph's work is not the one that captured it.
thread_local MockStream::State* running = nullptr;

std::atomic<uint64_t> last_id = 0;
std::mutex streams_mutex;
std::set<MockStream*> streams;

v1::RingWord& Word(uint64_t address) { return *std::bit_cast<v1::RingWord*>(address); }

void Fill(const DeviceFill& fill) {
  if (fill.guard != 0 && Word(fill.guard) != fill.serial) return;
  for (uint64_t i = 0; i < fill.planes * fill.rows; ++i) {
    const uint64_t row =
        fill.address + i / fill.rows * fill.plane_pitch + i % fill.rows * fill.row_pitch;
    std::memset(std::bit_cast<void*>(row), static_cast<int>(fill.byte), fill.row_bytes);
  }
}

}  // namespace

MockDriver& Driver() {
  static MockDriver driver;
  return driver;
}

struct MockGraph {
  const uint64_t id = ++last_id;
  std::vector<Work> work;
  std::vector<std::shared_ptr<void>> objects;
};

struct MockStream::State {
  const uint64_t id = ++last_id;
  std::shared_ptr<MockGraph> capture;
  std::shared_ptr<void> allocated;  // Until it is freed.
  std::mutex mutex;
  std::shared_future<void> last;
  std::atomic<bool> waiting = false, spinning = false;
};

MockStream::MockStream() : state(std::make_unique<State>()) {
  const std::lock_guard lock(streams_mutex);
  streams.insert(this);
}

MockStream::~MockStream() {
  Synchronize();
  const std::lock_guard lock(streams_mutex);
  streams.erase(this);
}

void MockStream::Enqueue(Work work) {
  if (state->capture) return state->capture->work.push_back(std::move(work));
  const std::lock_guard lock(state->mutex);
  auto run = [own = state.get(), before = state->last, work = std::move(work)]() mutable {
    if (before.valid()) std::exchange(before, {}).wait();
    running = own;
    std::exchange(work, {})();
  };
  state->last = std::async(std::launch::async, std::move(run));
}

void MockStream::Synchronize() {
  std::unique_lock lock(state->mutex);
  const std::shared_future<void> last = state->last;
  lock.unlock();
  if (last.valid()) last.wait();
}

bool MockStream::waiting() const { return state->waiting || state->spinning; }
bool MockStream::spinning() const { return state->spinning; }

std::shared_ptr<MockGraph> MockStream::Capture(const Work& enqueue) {
  state->capture = std::make_shared<MockGraph>();
  enqueue();
  return std::move(state->capture);
}

void MockStream::Replay(const std::shared_ptr<MockGraph>& graph) {
  Enqueue([graph] {
    for (const Work& work : graph->work) work();
  });
}

// Addresses and handles are declared as pointers, which are passed as the driver's integers are.
#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(bugprone-macro-parentheses,readability-identifier-naming)
#define EXPERTD_SUCCEEDS(name) \
  int name() { return 0; }
EXPERTD_SUCCEEDS(cuGetErrorString)
EXPERTD_SUCCEEDS(cuDeviceGet)
EXPERTD_SUCCEEDS(cuDeviceGetUuid_v2)
EXPERTD_SUCCEEDS(cuDevicePrimaryCtxRetain)
EXPERTD_SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
EXPERTD_SUCCEEDS(cuCtxPushCurrent_v2)
EXPERTD_SUCCEEDS(cuCtxPopCurrent_v2)
EXPERTD_SUCCEEDS(cuMemRelease)
EXPERTD_SUCCEEDS(cuMemSetAccess)
EXPERTD_SUCCEEDS(cuMemUnmap)
EXPERTD_SUCCEEDS(cuMemHostRegister_v2)
EXPERTD_SUCCEEDS(cuMemHostUnregister)
EXPERTD_SUCCEEDS(cuModuleUnload)
EXPERTD_SUCCEEDS(cuThreadExchangeStreamCaptureMode)
#undef EXPERTD_SUCCEEDS

int cuInit() {
  const char* const result = std::getenv("EXPERTD_MOCK_INIT_RESULT");
  return result == nullptr ? 0 : std::stoi(result);
}
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuOccupancyMaxPotentialClusterSize(int* blocks) { return *blocks = Driver().cluster_blocks, 0; }
int cuMemHostGetDevicePointer_v2(void** address, void* data) { return *address = data, 0; }
int cuMemImportFromShareableHandle(intptr_t* handle, intptr_t fd) { return *handle = fd, 0; }
int cuMemAddressFree(void* address, size_t bytes) { return munmap(address, bytes); }
int cuModuleLoadData() { return Driver().compiles ? 0 : 1; }
int cuModuleGetFunction(void** function) { return *function = &last_id, 0; }
int cuStreamSynchronize(MockStream* stream) { return stream->Synchronize(), 0; }
int cuStreamGetId(MockStream* stream, uint64_t* id) { return *id = stream->state->id, 0; }
int cuUserObjectRelease(std::shared_ptr<void>* object) { return delete object, 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
  return *value = attribute == CudaDriver::kGeneration ? 9 : Driver().mps, 0;
}

int cuEventCreate(Event** event) { return *event = new Event(new std::atomic<int>(0)), 0; }
int cuEventDestroy_v2(Event* event) { return delete event, 0; }
int cuEventQuery(Event* event) { return **event > 0 ? 600 : 0; }  // CUDA_ERROR_NOT_READY

int cuEventRecord(Event* event, MockStream* stream) {
  ++**event;
  stream->Enqueue([pending = *event] { --*pending; });
  return 0;
}

int cuMemAddressReserve(void** address, size_t bytes) {
  *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return *address == MAP_FAILED;
}

int cuMemMap(void* address, size_t bytes, size_t, intptr_t fd) {
  return mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != address;
}

int cuCtxSynchronize() {
  ++std::atomic_ref(Driver().context_waits);
  const std::lock_guard lock(streams_mutex);
  for (MockStream* stream : streams) stream->Synchronize();
  return 0;
}

int cuMemcpyAsync(void* to, const void* from, size_t bytes, MockStream* stream) {
  stream->Enqueue([=] { std::memcpy(to, from, bytes); });
  return 0;
}

int cuMemAllocAsync(void** data, size_t bytes, MockStream* stream) {
  *data = std::memset(std::aligned_alloc(256, bytes), 0xab, bytes);
  stream->state->allocated.reset(*data, std::free);
  return 0;
}

// The memory lasts as long as this piece of work does, which in a graph is for good.
int cuMemFreeAsync(void*, MockStream* stream) {
  stream->Enqueue([memory = std::move(stream->state->allocated)] {});
  return 0;
}

// For the mock GPU module.
void EnqueueOnMockStream(MockStream* stream, const Work* work) { stream->Enqueue(*work); }

int cuStreamWaitValue64_v2(MockStream* stream, std::atomic<uint32_t>* words, uint64_t bits) {
  stream->Enqueue([=] {
    running->waiting = true;
    while (((words[0] | uint64_t{words[1]} << 32) & bits) == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    running->waiting = false;
  });
  return 0;
}

// The doorbell's kernel.
int cuLaunchKernelEx(const CudaDriver::LaunchConfig* config, void*, DoorbellArgs** parameters) {
  ++std::atomic_ref(Driver().launches);
  if (Driver().before_next_launch) std::exchange(Driver().before_next_launch, {})();
  if (std::cmp_greater(config->grid[0], Driver().cluster_blocks)) return 1;
  auto* const stream = static_cast<MockStream*>(config->stream);
  stream->Enqueue([args = **parameters, impatient = Driver().impatient] {
    auto& cell = *std::bit_cast<v1::RingCell*>(args.cell);
    while (args.number == 0 && cell.state < v1::RingCell::kAnswered && cell.withdrawn == 0) {
      running->spinning = true;
      if (impatient) Word(args.gave_up) = 1, cell.withdrawn = 1;
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    running->spinning = false;
    const bool failed = args.number == 0 && (cell.withdrawn != 0 || cell.failed != 0);
    for (const auto& [to, from, bytes] : std::span(args.copies, args.count))
      std::memcpy(std::bit_cast<void*>(to), std::bit_cast<void*>(from), bytes);
    if (args.number != 0) cell.state = args.number;
    if (!failed) return;
    for (const uint64_t word : args.poisoned) Word(word) = 1;
    for (const DeviceFill& fill : std::span(args.fills, args.fill_count)) Fill(fill);
  });
  return 0;
}

int cuStreamIsCapturing(MockStream* stream, int* status) {
  return *status = stream->state->capture != nullptr, 0;
}

int cuStreamGetCaptureInfo_v2(MockStream* stream, int* status, uint64_t* id, MockGraph** graph) {
  *graph = stream->state->capture.get();
  if (*graph != nullptr) *id = (*graph)->id;
  return cuStreamIsCapturing(stream, status);
}

int cuUserObjectCreate(std::shared_ptr<void>** object, void* data, void (*destroy)(void*)) {
  return *object = new std::shared_ptr<void>(data, destroy), 0;
}

int cuGraphRetainUserObject(MockGraph* graph, std::shared_ptr<void>* object) {
  return graph->objects.push_back(*object), 0;
}
// NOLINTEND(bugprone-macro-parentheses,readability-identifier-naming)
}
#pragma GCC visibility pop

}  // namespace expertd::test
