#include "kernels/gpu/cuda/device_pointers.h"

#include <array>
#include <utility>

namespace expertd::cuda {
namespace {

// The table's functions take no context, so the wrappers find the wrapped ones here.
ExpertdModule wrapped;
DevicePointerFunction device_pointer_of;

// Of one op. A kernel's wrapper knows it by its place in the op's list.
constexpr size_t kMostKernels = 32;

template <typename T>
void TranslatePointer(T*& pointer) {
  if (pointer != nullptr) pointer = static_cast<T*>(device_pointer_of(pointer));
}

// Of an op's arguments, only the status records can lie in host memory.
template <typename Args>
ExpertdCode LaunchTranslated(const ExpertdKernel& kernel, ExpertdStream* stream, Args args,
                             void* scratch, ExpertdError* error) {
  if constexpr (requires { args.segments; }) {
    ExpertdMoeSegment segments[EXPERTD_MAX_SEGMENTS];
    const ExpertdMoeSegment* pointers[EXPERTD_MAX_SEGMENTS];
    for (int64_t i = 0; i < args.segment_count; ++i) {
      segments[i] = *args.segments[i];
      TranslatePointer(segments[i].status);
      pointers[i] = &segments[i];
    }
    args.segments = pointers;
    return kernel.launch(stream, &args, scratch, error);
  } else {
    if constexpr (requires { args.status; }) TranslatePointer(args.status);
    return kernel.launch(stream, &args, scratch, error);
  }
}

template <ExpertdOp kOp, typename Args, size_t kPlace>
ExpertdCode LaunchWrapped(ExpertdStream* stream, const void* args, void* scratch,
                          ExpertdError* error) {
  return LaunchTranslated(*wrapped.kernels(kOp)[kPlace], stream, *static_cast<const Args*>(args),
                          scratch, error);
}

template <ExpertdOp kOp, typename Args, size_t... kPlaces>
const ExpertdKernel* const* WrapKernels(std::index_sequence<kPlaces...> /*places*/) {
  static std::array<ExpertdKernel, kMostKernels> kernels;
  static const auto list = [] {
    constexpr std::array kLaunches = {&LaunchWrapped<kOp, Args, kPlaces>...};
    std::array<const ExpertdKernel*, kMostKernels + 1> made = {};
    for (size_t i = 0; i < kMostKernels && wrapped.kernels(kOp)[i] != nullptr; ++i) {
      kernels[i] = *wrapped.kernels(kOp)[i];
      kernels[i].launch = kLaunches[i];
      made[i] = &kernels[i];
    }
    return made;
  }();
  return list.data();
}

const ExpertdKernel* const* WrappedKernels(ExpertdOp op) {
  static constexpr const ExpertdKernel* kNone[] = {nullptr};
  switch (op) {
#define EXPERTD_CASE(enumerator, Name, name) \
  case enumerator:                           \
    return WrapKernels<enumerator, Expertd##Name##Args>(std::make_index_sequence<kMostKernels>());
    EXPERTD_OPS(EXPERTD_CASE)
#undef EXPERTD_CASE
    default:
      return kNone;
  }
}

ExpertdCachedCall WithTranslatedMailbox(ExpertdCachedCall call) {
  ExpertdMailbox& mailbox = call.mailbox;
  TranslatePointer(mailbox.head);
  TranslatePointer(mailbox.slots);
  TranslatePointer(mailbox.ids);
  TranslatePointer(mailbox.weights);
  TranslatePointer(mailbox.x);
  TranslatePointer(mailbox.sums);
  return call;
}

// A mapped call's status record lies in device memory.
ExpertdSharing WrapSharing(ExpertdSharing sharing) {
  sharing.end_call = [](ExpertdStream* stream, const ExpertdCallEnd* end, ExpertdError* error) {
    ExpertdCallEnd own = *end;
    TranslatePointer(own.failure);
    return wrapped.sharing->end_call(stream, &own, error);
  };
  sharing.begin_round = [](ExpertdStream* stream, const ExpertdCachedCall* call, int32_t round,
                           ExpertdError* error) {
    const ExpertdCachedCall own = WithTranslatedMailbox(*call);
    return wrapped.sharing->begin_round(stream, &own, round, error);
  };
  sharing.end_rounds = [](ExpertdStream* stream, const ExpertdCachedCall* call,
                          ExpertdError* error) {
    const ExpertdCachedCall own = WithTranslatedMailbox(*call);
    return wrapped.sharing->end_rounds(stream, &own, error);
  };
  return sharing;
}

}  // namespace

ExpertdModule WithDevicePointers(const ExpertdModule& module, DevicePointerFunction translate) {
  wrapped = module;
  device_pointer_of = translate;
  static const ExpertdSharing sharing = WrapSharing(*module.sharing);
  ExpertdModule wrapper = module;
  wrapper.kernels = WrappedKernels;
  wrapper.sharing = &sharing;
  wrapper.signal = nullptr;
  wrapper.begin_graph = nullptr;
  wrapper.end_graph = nullptr;
  wrapper.launch_graph = nullptr;
  wrapper.destroy_graph = nullptr;
  return wrapper;
}

}  // namespace expertd::cuda
