// A frontend's side of a call on cached experts: see kernels/abi/ops/cached_call.h.
//
// One thread polls the mailbox over PCIe, which takes about a microsecond a look. With a few tokens
// its block also moves the tensors, so that a round adds one launch. With more, a wide grid moves
// them between two launches of one block. No block waits for another of its own call.

#include <algorithm>

#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/moe/fused_moe_batch.h"

namespace expertd::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int64_t kMostValuesOfOneBlock = 1 << 15;

// What a launch does, in this order.
enum Phase {
  kTakeTurn = 1,
  kSend = 2,
  kAsk = 4,
  kAwaitGrant = 8,
  kAwaitSums = 16,
  kAdd = 32,
  kLeave = 64,
};

struct Exchange {
  ExpertdCachedCall call;
  portable::PlanSegment picks;
  bool aligned;  // The rows of x are whole runs of 16 bytes.
  int32_t round;
  int32_t phases;
};

EXPERTD_DEVICE uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// All threads of a block make one, and call its methods together.
class Caller {
 public:
  EXPERTD_DEVICE Caller(const Exchange& exchange, ExpertdCallProgress& progress)
      : exchange_(exchange),
        call_(exchange.call),
        head_(*call_.mailbox.head),
        progress_(progress) {}

  EXPERTD_DEVICE void TakeTurn() {
    if (threadIdx.x == 0) {
      progress_ = {.began_ns = Nanoseconds()};
      while (!progress_.failed && atomicCAS(&call_.turn->taken, 0, 1) != 0) GiveUpIfDue();
      __threadfence();
      if (!progress_.failed)
        progress_.call =
            atomicAdd(reinterpret_cast<unsigned long long*>(&call_.turn->calls), 1) + 1;
    }
    __syncthreads();
  }

  // Checks the ids even if the call has failed, since the rounds' kernels read them all the same.
  EXPERTD_DEVICE void Send() const {
    const portable::PlanSegment& picks = exchange_.picks;
    const ExpertdMailbox& mailbox = call_.mailbox;
    const int k = call_.request.k, hidden = call_.segment.x.shape[1];
    if (!progress_.failed && exchange_.aligned) {
      ForEach(hidden / 8, [&](int token, int i) {
        reinterpret_cast<uint4*>(mailbox.x + int64_t{token} * hidden)[i] =
            reinterpret_cast<const uint4*>(picks.x + token * picks.x_stride)[i];
      });
    } else if (!progress_.failed) {
      ForEach(hidden, [&](int token, int i) {
        mailbox.x[int64_t{token} * hidden + i] = picks.x[token * picks.x_stride + i];
      });
    }
    ForEach(k, [&](int token, int pick) {
      const int32_t expert =
          picks.StoredExpert(Wave{}, token, pick, k, call_.first_expert, call_.experts);
      call_.ids[token * k + pick] = expert;
      if (progress_.failed) return;
      mailbox.ids[token * k + pick] = expert;
      mailbox.weights[token * k + pick] = picks.weights[token * picks.weights_stride + pick];
    });
  }

  EXPERTD_DEVICE void Ask() {
    __syncthreads();
    if (threadIdx.x != 0 || progress_.failed) return;
    call_.mailbox.head->request = call_.request;
    __threadfence_system();
    head_.asked = Mark(progress_.call, 0);
  }

  // After a failure, no expert is granted.
  EXPERTD_DEVICE void AwaitGrant() {
    const int round = exchange_.round;
    if (threadIdx.x == 0) {
      if (round > 0) Pass(round);
      Await(head_.granted, round + 1);
    }
    __syncthreads();
    const volatile int32_t* const slots = call_.mailbox.slots + round * call_.experts;
    for (int i = threadIdx.x; i < call_.experts; i += kThreads)
      call_.slots[i] = progress_.failed ? -1 : slots[i];
  }

  EXPERTD_DEVICE void AwaitSums() {
    if (threadIdx.x == 0) {
      Pass(call_.request.rounds);
      progress_.has_sums = Await(head_.summed, 1) == Mark(progress_.call, 2);
    }
    __syncthreads();
  }

  EXPERTD_DEVICE void Add() const {
    const ExpertdTensor& out = call_.segment.out;
    const int hidden = out.shape[1];
    const auto store = [&](int token, int column, float value) {
      const int64_t at = token * out.strides[0] + column;
      if (out.dtype == EXPERTD_F32) {
        static_cast<float*>(out.data)[at] = value;
      } else {
        static_cast<uint16_t*>(out.data)[at] = portable::Narrow<Wave>(value, out.dtype);
      }
    };
    if (hidden % 4 != 0) {
      return ForEach(hidden, [&](int token, int i) {
        const int64_t at = int64_t{token} * hidden + i;
        store(token, i,
              call_.sums[at] + (progress_.has_sums ? __ldcv(call_.mailbox.sums + at) : 0));
      });
    }
    // A thread's loads from the host are all under way before it uses the first.
    constexpr int kAtOnce = 4;
    const int64_t count = int64_t{call_.request.tokens} * hidden / 4, stride = gridDim.x * kThreads;
    for (int64_t first = blockIdx.x * kThreads + threadIdx.x; first < count;
         first += kAtOnce * stride) {
      float4 theirs[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (progress_.has_sums && first + i * stride < count)
          theirs[i] =
              __ldcv(reinterpret_cast<const float4*>(call_.mailbox.sums) + first + i * stride);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t at = first + i * stride;
        if (at >= count) break;
        const float4 own = reinterpret_cast<const float4*>(call_.sums)[at];
        const int token = at / (hidden / 4), column = at % (hidden / 4) * 4;
        store(token, column, own.x + theirs[i].x);
        store(token, column + 1, own.y + theirs[i].y);
        store(token, column + 2, own.z + theirs[i].z);
        store(token, column + 3, own.w + theirs[i].w);
      }
    }
  }

  EXPERTD_DEVICE void Leave() {
    __syncthreads();
    if (threadIdx.x != 0 || progress_.call == 0) return;
    Pass(call_.request.rounds + 1);
    __threadfence();
    atomicExch(&call_.turn->taken, 0);
  }

 private:
  template <typename Body>
  EXPERTD_DEVICE void ForEach(int per_token, const Body& body) const {
    const int64_t count = int64_t{call_.request.tokens} * per_token;
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads)
      body(i / per_token, i % per_token);
  }

  EXPERTD_DEVICE void Pass(int count) {
    if (progress_.call != 0) head_.passed = Mark(progress_.call, count);
  }

  EXPERTD_DEVICE void Fail(uint64_t cause) {
    progress_.failed = true;
    portable::Report(Wave{}, call_.segment.status,
                     {EXPERTD_INDEX_MAILBOX, 0, static_cast<int64_t>(cause)});
  }

  EXPERTD_DEVICE void GiveUpIfDue() {
    if (Nanoseconds() - progress_.began_ns <= call_.timeout_ns) return;
    head_.closed = EXPERTD_TIMED_OUT;
    Fail(EXPERTD_TIMED_OUT);
  }

  // Returns the word, once it has counted so far for this call, or 0 after a failure.
  EXPERTD_DEVICE uint64_t Await(const volatile uint64_t& word, int count) {
    while (!progress_.failed) {
      const uint64_t now = word, closed = head_.closed;
      if (closed != EXPERTD_OPEN) {
        Fail(closed);
      } else if (now >= Mark(progress_.call, count)) {
        __threadfence();
        return now;
      } else {
        GiveUpIfDue();
      }
    }
    return 0;
  }

  const Exchange& exchange_;
  const ExpertdCachedCall& call_;
  volatile ExpertdMailboxHead& head_;
  ExpertdCallProgress& progress_;
};

__global__ __launch_bounds__(kThreads) void RunExchange(const __grid_constant__ Exchange exchange) {
  __shared__ ExpertdCallProgress progress;
  const int phases = exchange.phases;
  Caller caller(exchange, progress);
  if (phases & kTakeTurn) {
    // Until then the next grid must not start. It could fill the GPU, and keep out the stream whose
    // turn it is.
    AwaitPredecessorAlone();
    caller.TakeTurn();
    StartSuccessor();
  } else {
    AwaitPredecessor();
    if (threadIdx.x == 0) progress = *exchange.call.progress;
    __syncthreads();
  }
  if (phases & kSend) caller.Send();
  if (phases == kSend) __threadfence_system();
  if (phases & kAsk) caller.Ask();
  if (phases & kAwaitGrant) caller.AwaitGrant();
  if (phases & kAwaitSums) caller.AwaitSums();
  if (phases & kAdd) caller.Add();
  if (phases & kLeave) caller.Leave();
  if (threadIdx.x == 0 && gridDim.x == 1) *exchange.call.progress = progress;
}

// `wide` is the phase that moves the tensors, if there is one.
ExpertdCode Enqueue(ExpertdStream* stream, const ExpertdCachedCall& call, int32_t round, int before,
                    int wide, int after, ExpertdError* error) {
  const ExpertdTensor& x = call.segment.x;
  Exchange exchange = {
      .call = call,
      .picks = portable::moe::Describe({call.segment, 0, 0, x.shape[0]}, x, call.global_experts),
      .aligned = portable::RowsAligned(x, 16) && x.shape[1] % 8 == 0,
      .round = round};
  exchange.picks.in_segment = call.first_token;
  Launcher launcher(*stream);
  const auto launch = [&](int64_t blocks, int phases) {
    exchange.phases = phases;
    launcher.Launch<RunExchange>({blocks, kThreads}, exchange);
  };
  const int64_t blocks = CeilDiv(x.shape[0] * x.shape[1], kMostValuesOfOneBlock);
  if (wide == 0 || blocks == 1) {
    launch(1, before | wide | after);
  } else {
    launch(1, before);
    launch(std::min<int64_t>(2 * blocks, launcher.compute_units()), wide);
    launch(1, after);
  }
  return Translate(launcher.result(), "a call on cached experts", error);
}

}  // namespace

void AddCachedCallFunctions(ExpertdSharing& sharing) {
  sharing.begin_round = [](ExpertdStream* stream, const ExpertdCachedCall* call, int32_t round,
                           ExpertdError* error) {
    if (round > 0) return Enqueue(stream, *call, round, kAwaitGrant, 0, 0, error);
    return Enqueue(stream, *call, round, kTakeTurn, kSend, kAsk | kAwaitGrant, error);
  };
  sharing.end_rounds = [](ExpertdStream* stream, const ExpertdCachedCall* call,
                          ExpertdError* error) {
    return Enqueue(stream, *call, 0, kAwaitSums, kAdd, kLeave, error);
  };
}

}  // namespace expertd::cuda
