// The check of matrix kernels when a device opens, on the models of matrix_models.h.

#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "kernels/abi/ops/fused_moe.h"
#include "kernels/abi/ops/indexer.h"
#include "service/device/device.h"
#include "spdlog/sinks/ostream_sink.h"
#include "spdlog/spdlog.h"
#include "tests/support/files.h"

namespace expertd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class SelfCheck : public testing::Test {
 protected:
  ~SelfCheck() override { spdlog::default_logger()->sinks().pop_back(); }

  void Open(const std::string& name) {
    spdlog::default_logger()->sinks().push_back(
        std::make_shared<spdlog::sinks::ostream_sink_mt>(log_));
    auto device = service::Device::Open(test::ModuleDir().string() + "-lanes", name);
    ASSERT_TRUE(device.ok()) << device.status();
    device_ = *std::move(device);
  }

  // Of each op that has matrix kernels. Those take any arguments with FP8 keys.
  std::vector<std::string> FirstChoices() {
    constexpr ExpertdIndexerCache kCache = {.format = EXPERTD_F8_E4M3FN};
    constexpr ExpertdTensor kQueries = {.dtype = EXPERTD_F8_E4M3FN};
    return {FirstChoice(EXPERTD_OP_FUSED_MOE, ExpertdFusedMoeArgs{}),
            FirstChoice(EXPERTD_OP_FP8_MQA_LOGITS, ExpertdFp8MqaLogitsArgs{.q = kQueries}),
            FirstChoice(EXPERTD_OP_FP8_PAGED_MQA_LOGITS,
                        ExpertdFp8PagedMqaLogitsArgs{.q = kQueries, .cache = kCache}),
            FirstChoice(EXPERTD_OP_INDEXER_SELECT, ExpertdIndexerSelectArgs{.cache = kCache})};
  }

  std::string log() const { return log_.str(); }

 private:
  template <typename Args>
  std::string FirstChoice(ExpertdOp op, const Args& args) {
    ExpertdError reason;
    for (auto* next = device_->module().kernels(op); *next != nullptr; ++next) {
      if ((*next)->supports(device_->handle(), &args, &reason) == EXPERTD_OK) return (*next)->name;
    }
    return "none";
  }

  std::ostringstream log_;
  std::unique_ptr<service::Device> device_;
};

TEST_F(SelfCheck, KeepsKernelsThatAgreeAt32Lanes) {
  ASSERT_NO_FATAL_FAILURE(Open("lanes:2"));
  EXPECT_EQ(log(), "");
  EXPECT_THAT(FirstChoices(),
              ElementsAre("model.fused_moe.wmma", "model.fp8_mqa_logits.wmma",
                          "model.fp8_paged_mqa_logits.wmma", "model.indexer_select.wmma"));
}

TEST_F(SelfCheck, KeepsKernelsThatAgreeAt64Lanes) {
  ASSERT_NO_FATAL_FAILURE(Open("lanes:3"));
  EXPECT_EQ(log(), "");
  EXPECT_THAT(FirstChoices(), testing::Each(testing::EndsWith(".mfma")));
}

TEST_F(SelfCheck, DisablesKernelsThatDisagreeAndLogsAnError) {
  ASSERT_NO_FATAL_FAILURE(Open("lanes:4"));
  EXPECT_THAT(log(),
              HasSubstr("[error] lanes:4: disabled after a failed check: "
                        "model.fused_moe.misread against portable.fused_moe: relative error"));
  EXPECT_THAT(log(), HasSubstr("model.fp8_mqa_logits.misread against portable.fp8_mqa_logits"));
  EXPECT_THAT(FirstChoices(), testing::Each(testing::StartsWith("portable.")));
}

}  // namespace
}  // namespace expertd
