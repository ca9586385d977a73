// Registers each case of the table once for each back end, as BACKEND.Op/case.

#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "conformance/backend.h"
#include "conformance/table.h"
#include "gtest/gtest.h"
#include "tests/support/files.h"

namespace expertd::conformance {
namespace {

constexpr int kAllSkipped = 77;  // The exit status, which CTest shows as a skip.

using Opened = absl::StatusOr<std::unique_ptr<Backend>>;

struct Suite {
  std::string name;
  std::string device;
  std::function<Opened()> open;
  bool uses_rpcs = false;
  bool only_experts = false;
};

std::vector<Suite> Suites() {
  const std::string modules = test::ModuleDir();
  const auto direct = [](const char* name, const DirectOptions& options) {
    return Suite{name, options.device, std::bind_front(OpenDirect, options)};
  };
  const auto cached = [](const char* name, DirectOptions options) {
    options.as_cached = true;
    return Suite{name, options.device, std::bind_front(OpenDirect, options), false, true};
  };
  const auto served = [](const char* name, const std::string& device, Transport transport,
                         Door door) {
    return Suite{name, device, std::bind_front(OpenServed, device, transport, door), true};
  };
  return {
      direct("cpu", {modules, "cpu"}),
      direct("cpu_avx2", {modules, "cpu", "avx2"}),
      direct("cpu_portable", {modules, "cpu", "portable"}),
      cached("cpu_cached", {modules, "cpu"}),
      cached("cpu_avx2_cached", {modules, "cpu", "avx2"}),
      cached("cpu_portable_cached", {modules, "cpu", "portable"}),
      served("cpu_inline", "cpu", Transport::kInline, Door::kUnary),
      served("cpu_inline_stream", "cpu", Transport::kInline, Door::kStream),
      served("cpu_host_region", "cpu", Transport::kHostRegion, Door::kRing),
      direct("cuda", {modules, "cuda:0"}),
      direct("cuda_sm_80", {modules, "cuda:0", "sm_80"}),
      direct("cuda_sm_89", {modules, "cuda:0", "sm_89"}),
      cached("cuda_cached", {modules, "cuda:0"}),
      served("cuda_inline", "cuda:0", Transport::kInline, Door::kUnary),
      served("cuda_host_region", "cuda:0", Transport::kHostRegion, Door::kStream),
      served("cuda_device_region", "cuda:0", Transport::kDeviceRegion, Door::kRing),
      direct("portable", {modules + "-portable", "portable:0"}),
      direct("hip", {modules, "hip:0"}),
      served("hip_inline", "hip:0", Transport::kInline, Door::kUnary),
      direct("xpu", {modules, "xpu:0"}),
      served("xpu_inline", "xpu:0", Transport::kInline, Door::kUnary),
      direct("lanes_32", {modules + "-lanes", "lanes:0"}),
      direct("lanes_64", {modules + "-lanes", "lanes:1"}),
      direct("model_wmma", {modules + "-lanes", "lanes:2"}),
      direct("model_mfma", {modules + "-lanes", "lanes:3"}),
  };
}

bool IsRequired(const std::string& device) {
  const char* const list = std::getenv("EXPERTD_REQUIRE_DEVICES");
  const std::vector<std::string> devices = absl::StrSplit(list == nullptr ? "" : list, ',');
  return device == "cpu" || absl::c_linear_search(devices, device);
}

bool IsLarge(const Case& entry) { return absl::StrContains(entry.name, "/large_"); }

// Keeps the current suite's back end open, and the references for the suites to come.
class Session {
 public:
  void Run(const Suite& suite, const Case& entry) {
    const bool first = std::exchange(suite_, &suite) != &suite;
    if (first) {
      backend_ = nullptr;
      backend_ = suite.open();
    }
    if (const absl::Status& status = backend_.status(); !status.ok()) {
      const bool absent = absl::IsNotFound(status) || absl::IsUnavailable(status);
      ASSERT_TRUE(absl::IsCancelled(status) || (absent && !IsRequired(suite.device))) << status;
      if (first) std::cout << suite.name << " is skipped: " << status.message() << "\n";
      GTEST_SKIP();
    }
    const absl::StatusOr<Comparator>& comparator = ComparatorOf(entry);
    const absl::Status verdict =
        comparator.ok() ? (*backend_)->Run(*comparator) : comparator.status();
    if (IsLarge(entry)) comparators_.erase(&entry);
    if (absl::IsCancelled(verdict)) GTEST_SKIP();
    if (!verdict.ok()) FAIL() << verdict.message();
  }

 private:
  const absl::StatusOr<Comparator>& ComparatorOf(const Case& entry) {
    if (!comparators_.contains(&entry)) {
      Problem problem(entry.name);
      entry.build(problem);
      problem.kernels = entry.kernels;
      comparators_.emplace(&entry, Comparator::Create(std::move(problem)));
    }
    return comparators_.at(&entry);
  }

  const Suite* suite_ = nullptr;
  Opened backend_;
  std::map<const Case*, absl::StatusOr<Comparator>> comparators_;
};

class Conformance : public testing::Test {
 public:
  explicit Conformance(std::function<void()> body) : body_(std::move(body)) {}
  void TestBody() override { body_(); }

 private:
  std::function<void()> body_;
};

int RunTable() {
  const Table table = WholeTable();
  const std::vector<Suite> suites = Suites();
  const bool large = std::getenv("EXPERTD_LARGE_CASES") != nullptr;
  Session session;
  for (const Suite& suite : suites) {
    for (const Case& entry : table.cases()) {
      if (IsLarge(entry) ? !large || suite.uses_rpcs : suite.uses_rpcs && !entry.has_rpc) continue;
      if (absl::StrContains(entry.name, "/large_gpu_") && suite.device != "cuda:0") continue;
      if (suite.only_experts && !entry.name.starts_with("FusedMoe/")) continue;
      const auto body = [&session, &suite, &entry] { session.Run(suite, entry); };
      testing::RegisterTest(suite.name.c_str(), entry.name.c_str(), nullptr, nullptr, __FILE__,
                            __LINE__, [body] { return new Conformance(body); });
    }
  }
  const int result = RUN_ALL_TESTS();
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  const bool all_skipped = tests.skipped_test_count() > 0 && tests.successful_test_count() == 0;
  return result == 0 && all_skipped ? kAllSkipped : result;
}

}  // namespace
}  // namespace expertd::conformance

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return expertd::conformance::RunTable();
}
