// That some case must reach each kernel of each module. A module lists its kernels without a
// device.

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "conformance/table.h"
#include "kernels/layer/module.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace expertd::conformance {
namespace {

struct Reach {
  std::string kernels;  // A pattern.
  bool merged;
};

std::vector<Reach> Reaches() {
  std::vector<Reach> reaches;
  const Table table = WholeTable();
  for (const Case& entry : table.cases()) {
    if (entry.kernels.empty()) continue;
    Problem problem(entry.name);
    entry.build(problem);
    for (const std::string& kernels : entry.kernels) reaches.push_back({kernels, problem.merged()});
  }
  return reaches;
}

class Coverage : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(, Coverage, testing::Values("cpu", "cuda", "hip", "xpu"),
                         [](const auto& info) { return info.param; });

TEST_P(Coverage, EachKernelHasACaseAloneAndMerged) {
  const auto module = LoadModule(test::ModuleDir(), GetParam());
  if (absl::IsNotFound(module.status())) GTEST_SKIP() << module.status();
  ASSERT_OK(module);
  static const std::vector<Reach> reaches = Reaches();
  for (int op = 0; op <= EXPERTD_OP_ROUTER; ++op) {
    for (auto* next = (*module)->kernels(static_cast<ExpertdOp>(op)); *next != nullptr; ++next) {
      const ExpertdKernel& kernel = **next;
      const auto has_case = [&](bool merged) {
        return std::ranges::any_of(reaches, [&](const Reach& reach) {
          return reach.merged == merged && Matches(reach.kernels, kernel.name);
        });
      };
      EXPECT_TRUE(has_case(false)) << "no case must reach " << kernel.name;
      if (op != EXPERTD_OP_FUSED_MOE || kernel.merge_class == 0) continue;
      EXPECT_TRUE(has_case(true)) << "no case of merged calls must reach " << kernel.name;
    }
  }
}

}  // namespace
}  // namespace expertd::conformance
