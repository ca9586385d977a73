// The mock GPU's side of mapped launches. A borrowed stream is one of the mock driver's, in
// tests/ordered. With the switch hold_round, a call on cached experts stops after it has been
// granted its hits, and appends [round].

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "kernels/abi/base/half.h"
#include "kernels/layer/cached_call.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"
#include "tests/service/mock_gpu.h"

namespace expertd::test {
namespace {

ExpertdCode MapMemory(ExpertdDevice* device, int32_t fd, uint64_t bytes, void** data,
                      ExpertdError* error) {
  *data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, fd, 0);
  if (*data == MAP_FAILED) return Fail(error, EXPERTD_INTERNAL, "it cannot be mapped");
  AddBlock(device, *data, bytes);
  return EXPERTD_OK;
}

void UnmapMemory(ExpertdDevice* /*device*/, void* data, uint64_t bytes) {
  RemoveBlock(data);
  munmap(data, bytes);
}

thread_local void* borrowed = nullptr;

ExpertdStream* BorrowStream(ExpertdDevice* device, void* native) {
  ExpertdStream* stream = nullptr;
  ExpertdError error;
  CreateStream(device, &stream, &error);
  borrowed = native;
  capture = new ExpertdGraph;
  return stream;
}

void ReturnStream(ExpertdStream* returned) {
  using Enqueue = void(void* stream, const std::function<void()>* work);
  const std::shared_ptr<ExpertdStream> stream(returned, Cpu().destroy_stream);
  const std::shared_ptr<ExpertdGraph> graph(std::exchange(capture, nullptr));
  const std::function<void()> work = [stream, graph] {
    for (const auto& node : graph->nodes) {
      ExpertdError error;
      if (node(&error) || Drain(stream.get(), &error)) std::abort();
    }
  };
  reinterpret_cast<Enqueue*>(dlsym(RTLD_DEFAULT, "EnqueueOnMockStream"))(borrowed, &work);
}

void EndCall(const ExpertdCallEnd& end) {
  const std::lock_guard lock(counters_mutex);
  ++end.counts->calls;
  end.counts->tokens += end.tokens;
  for (int64_t i = 0; Present(end.ids) && i < ops::ElementCount(end.ids); ++i) {
    const int64_t id = ops::LoadInt(end.ids, {i / end.ids.shape[1], i % end.ids.shape[1]});
    if (id < 0 || id >= end.experts) continue;
    ++end.expert_tokens[id];
    ++end.expert_tokens[end.experts];
  }
  if (end.status == nullptr || !ops::ReadStatus(*end.status)) return;
  for (int64_t token = 0; token < end.tokens; ++token) {
    std::memset(ops::Address(end.out, {token, 0}), 0xff,
                end.out.shape[1] * ElementBytes(end.out.dtype));
  }
  ++end.counts->failures;
  if (std::atomic_ref(end.failure->state) != EXPERTD_NO_FAILURE) return;
  end.failure->record = *end.status;
  end.failure->label = end.label;
  std::atomic_ref(end.failure->state) = EXPERTD_HAS_FAILURE;
}

uint64_t Nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

// Returns the word, once it has counted so far for this call, or 0 after a failure.
uint64_t Await(const ExpertdCachedCall& call, uint64_t& word, int count) {
  ExpertdCallProgress& progress = *call.progress;
  const std::atomic_ref closed(call.mailbox.head->closed);
  while (progress.failed == 0) {
    const uint64_t now = std::atomic_ref(word);
    if (Nanoseconds() - progress.began_ns > call.timeout_ns) closed = EXPERTD_TIMED_OUT;
    if (closed != EXPERTD_OPEN) {
      progress.failed = 1;
      ops::Report(call.segment.status, {EXPERTD_INDEX_MAILBOX, 0, static_cast<int64_t>(closed)});
    } else if (now >= Mark(progress.call, count)) {
      return now;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  return 0;
}

void Pass(const ExpertdCachedCall& call, int count) {
  std::atomic_ref(call.mailbox.head->passed) = Mark(call.progress->call, count);
}

void BeginRound(const ExpertdCachedCall& call, int round) {
  const ExpertdMailbox& mailbox = call.mailbox;
  if (round == 0) {
    while (std::atomic_ref(call.turn->taken).exchange(1) != 0) std::this_thread::yield();
    *call.progress = {.call = ++call.turn->calls, .began_ns = Nanoseconds()};
    const int64_t k = call.request.k, hidden = call.segment.x.shape[1];
    layer::CheckPicks(call, call.ids);
    std::copy_n(call.ids, call.request.tokens * k, mailbox.ids);
    for (int64_t token = 0; token < call.request.tokens; ++token) {
      std::memcpy(mailbox.x + token * hidden, ops::Address(call.segment.x, {token, 0}), 2 * hidden);
      std::memcpy(mailbox.weights + token * k, ops::Address(call.segment.topk_weights, {token, 0}),
                  4 * k);
    }
    mailbox.head->request = call.request;
    std::atomic_ref(mailbox.head->asked) = Mark(call.progress->call, 0);
  } else {
    Pass(call, round);
  }
  if (Await(call, mailbox.head->granted, round + 1) == 0) {
    std::fill_n(call.slots, call.experts, -1);
    return;
  }
  std::copy_n(mailbox.slots + round * call.experts, call.experts, call.slots);
  if (round == 0) NoteAndHold("round");
}

void EndRounds(const ExpertdCachedCall& call) {
  Pass(call, call.request.rounds);
  const bool has_sums = Await(call, call.mailbox.head->summed, 1) == Mark(call.progress->call, 2);
  const ExpertdTensor& out = call.segment.out;
  for (int64_t i = 0; i < ops::ElementCount(out); ++i) {
    const float sum = call.sums[i] + (has_sums ? call.mailbox.sums[i] : 0);
    void* const to = ops::Address(out, {i / out.shape[1], i % out.shape[1]});
    if (out.dtype == EXPERTD_F32) {
      *static_cast<float*>(to) = sum;
    } else {
      *static_cast<uint16_t*>(to) = out.dtype == EXPERTD_BF16 ? FloatToBf16(sum) : FloatToF16(sum);
    }
  }
  Pass(call, call.request.rounds + 1);
  std::atomic_ref(call.turn->taken) = 0;
}

ExpertdCode Append(const std::function<void()>& work) {
  capture->nodes.emplace_back([work](ExpertdError*) { return work(), EXPERTD_OK; });
  return EXPERTD_OK;
}

}  // namespace

const ExpertdSharing& Sharing() {
  static constexpr ExpertdSharing kSharing = {
      .map_memory = MapMemory,
      .unmap_memory = UnmapMemory,
      .borrow_stream = BorrowStream,
      .return_stream = ReturnStream,
      .begin_call = [](ExpertdStream*, ExpertdStatusRecord* record,
                       ExpertdError*) { return Append([record] { ops::ResetStatus(*record); }); },
      .end_call = [](ExpertdStream*, const ExpertdCallEnd* end,
                     ExpertdError*) { return Append([own = *end] { EndCall(own); }); },
      .begin_round =
          [](ExpertdStream*, const ExpertdCachedCall* call, int32_t round, ExpertdError*) {
            return Append([own = *call, round] { BeginRound(own, round); });
          },
      .end_rounds = [](ExpertdStream*, const ExpertdCachedCall* call,
                       ExpertdError*) { return Append([own = *call] { EndRounds(own); }); },
  };
  return kSharing;
}

}  // namespace expertd::test
