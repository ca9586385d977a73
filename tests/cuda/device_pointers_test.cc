// The table that the CUDA module has under WSL2, around a module that only records its arguments.

#include "kernels/gpu/cuda/device_pointers.h"

#include <array>
#include <string>
#include <vector>

#include "gmock/gmock.h"

namespace expertd::cuda {
namespace {

// Pinned memory, and the other address at which the device sees it.
using Page = std::array<ExpertdStatusRecord, 8>;
Page on_host, on_device;

void* PointerOnDevice(void* address) {
  for (size_t i = 0; i < on_host.size(); ++i) {
    if (address == &on_host[i]) return &on_device[i];
  }
  return address;
}

std::vector<const void*> followed;

template <ExpertdCode kResult>
ExpertdCode RecordExperts(ExpertdStream*, const void* args, void*, ExpertdError*) {
  const auto& moe = *static_cast<const ExpertdFusedMoeArgs*>(args);
  for (int64_t i = 0; i < moe.segment_count; ++i) followed.push_back(moe.segments[i]->status);
  return kResult;
}

ExpertdCode RecordMailbox(ExpertdStream*, const ExpertdCachedCall* call, ExpertdError*) {
  const ExpertdMailbox& box = call->mailbox;
  followed = {box.head, box.slots, box.ids, box.weights, box.x, box.sums};
  return EXPERTD_OK;
}

const ExpertdKernel* const* RecordingKernels(ExpertdOp op) {
  static constexpr ExpertdKernel kFirst = {.name = "first", .launch = RecordExperts<EXPERTD_OK>};
  static constexpr ExpertdKernel kSecond = {
      .name = "second", .launch = RecordExperts<EXPERTD_INTERNAL>, .merge_class = 2};
  static constexpr ExpertdKernel kSum = {
      .name = "sum", .launch = [](ExpertdStream*, const void* args, void*, ExpertdError*) {
        followed.push_back(static_cast<const ExpertdMoeSumArgs*>(args)->status);
        return EXPERTD_OK;
      }};
  static constexpr const ExpertdKernel* kExperts[] = {&kFirst, &kSecond, nullptr};
  static constexpr const ExpertdKernel* kOthers[] = {&kSum, nullptr};
  return op == EXPERTD_OP_FUSED_MOE ? kExperts : kOthers;
}

class DevicePointersTest : public testing::Test {
 protected:
  DevicePointersTest() { followed.clear(); }

  static const ExpertdModule& Table() {
    static constexpr ExpertdSharing kSharing = {
        .end_call =
            [](ExpertdStream*, const ExpertdCallEnd* end, ExpertdError*) {
              followed = {end->failure};
              return EXPERTD_OK;
            },
        .begin_round = [](ExpertdStream* stream, const ExpertdCachedCall* call, int32_t,
                          ExpertdError* error) { return RecordMailbox(stream, call, error); },
        .end_rounds = RecordMailbox};
    static const ExpertdModule table = WithDevicePointers(
        {.kernels = RecordingKernels,
         .sharing = &kSharing,
         .signal = [](ExpertdStream*, const ExpertdSignal*, ExpertdError*) { return EXPERTD_OK; }},
        PointerOnDevice);
    return table;
  }

  template <typename T>
  static T* Pinned(int index) {
    return reinterpret_cast<T*>(&on_host[index]);
  }
};

TEST_F(DevicePointersTest, KernelsGetTheDevicesAddressOfEachStatusRecord) {
  ExpertdStatusRecord unpinned;
  const ExpertdMoeSegment parts[] = {{.status = &on_host[1]}, {.status = &unpinned}, {}};
  const ExpertdMoeSegment* segments[] = {&parts[0], &parts[1], &parts[2]};
  ExpertdFusedMoeArgs moe = {};
  moe.segments = segments;
  moe.segment_count = 3;
  const ExpertdKernel* const* const kernels = Table().kernels(EXPERTD_OP_FUSED_MOE);
  EXPECT_EQ(std::string(kernels[1]->name), "second");
  EXPECT_EQ(kernels[1]->merge_class, 2);
  EXPECT_EQ(kernels[2], nullptr);
  EXPECT_EQ(kernels[1]->launch(nullptr, &moe, nullptr, nullptr), EXPERTD_INTERNAL);
  EXPECT_EQ(parts[0].status, &on_host[1]) << "the caller still reads it there";

  const ExpertdMoeSumArgs sum = {.status = &on_host[2]};
  Table().kernels(EXPERTD_OP_MOE_SUM)[0]->launch(nullptr, &sum, nullptr, nullptr);
  EXPECT_THAT(followed, testing::ElementsAre(&on_device[1], &unpinned, nullptr, &on_device[2]));
}

TEST_F(DevicePointersTest, MappedCallsGetThoseOfTheMailboxAndTheFailureSlot) {
  const ExpertdCachedCall call = {.mailbox = {Pinned<ExpertdMailboxHead>(0), Pinned<int32_t>(1),
                                              Pinned<int32_t>(2), Pinned<float>(3),
                                              Pinned<uint16_t>(4), Pinned<float>(5)}};
  const auto mailbox = testing::ElementsAre(&on_device[0], &on_device[1], &on_device[2],
                                            &on_device[3], &on_device[4], &on_device[5]);
  Table().sharing->begin_round(nullptr, &call, 0, nullptr);
  EXPECT_THAT(followed, mailbox);
  const ExpertdCallEnd end = {.failure = Pinned<ExpertdFailureSlot>(6)};
  Table().sharing->end_call(nullptr, &end, nullptr);
  EXPECT_THAT(followed, testing::ElementsAre(&on_device[6]));
  Table().sharing->end_rounds(nullptr, &call, nullptr);
  EXPECT_THAT(followed, mailbox);
}

TEST_F(DevicePointersTest, WhatItCannotTranslateIsLeftOut) {
  EXPECT_EQ(Table().signal, nullptr);
  EXPECT_EQ(*Table().kernels(EXPERTD_OP_ROUTER), nullptr);
}

}  // namespace
}  // namespace expertd::cuda
