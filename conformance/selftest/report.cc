#include "conformance/selftest/report.h"

#include <cstdio>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace expertd::selftest {

int Report::Passes() const {
  int count = 0;
  for (const auto& [op, tally] : ops) count += tally.passed;
  return count;
}

void PrintText(const Report& report) {
  constexpr size_t kMostShown = 20;
  const DeviceInfo& device = report.device;
  absl::PrintF("%s: %s, %s; expertd %s\n\n", device.name, device.description, device.isa,
               report.version);
  absl::PrintF("%-24s  passed  failed  kernels\n", "op");
  for (const auto& [op, tally] : report.ops) {
    absl::PrintF("%-24s  %6d  %6d  %s\n", op, tally.passed, tally.failed,
                 absl::StrJoin(tally.kernels, " "));
  }
  std::puts("");
  for (size_t i = 0; i < std::min(report.failures.size(), kMostShown); ++i) {
    absl::PrintF("%s: %s\n", report.failures[i].name, report.failures[i].cause);
  }
  if (report.failures.size() > kMostShown) std::puts("There are more; --json lists them all.");
  if (!report.complete) std::puts("The daemon stopped serving, so the other cases did not run.");
  absl::PrintF("%s: %d passed, %d failed, in %.1f s\n", report.Passed() ? "PASS" : "FAIL",
               report.Passes(), report.failures.size(), report.seconds);
}

void PrintJson(const Report& report) {
  using Json = nlohmann::ordered_json;
  Json json = {{"passed", report.Passed()},    {"complete", report.complete},
               {"device", report.device.name}, {"description", report.device.description},
               {"isa", report.device.isa},     {"version", report.version},
               {"seconds", report.seconds},    {"ops", Json::object()},
               {"failures", Json::object()}};
  for (const auto& [op, tally] : report.ops) {
    json["ops"][op] = {
        {"passed", tally.passed}, {"failed", tally.failed}, {"kernels", tally.kernels}};
  }
  for (const auto& [name, cause] : report.failures) json["failures"][name] = cause;
  std::puts(json.dump(-1, ' ', false, Json::error_handler_t::replace).c_str());
}

}  // namespace expertd::selftest
