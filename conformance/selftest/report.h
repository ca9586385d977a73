// What a self-test found, as a table for people or as one JSON document.

#ifndef EXPERTD_CONFORMANCE_SELFTEST_REPORT_H_
#define EXPERTD_CONFORMANCE_SELFTEST_REPORT_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "expertd/info.h"

namespace expertd::selftest {

struct Tally {
  int passed = 0;
  int failed = 0;
  std::set<std::string> kernels;
};

struct Failure {
  std::string name;
  std::string cause;
};

struct Report {
  DeviceInfo device;
  std::string version;  // The daemon's.
  std::map<std::string, Tally> ops;
  std::vector<Failure> failures;
  bool complete = true;  // False if the daemon stopped serving.
  double seconds = 0;

  int Passes() const;
  bool Passed() const { return failures.empty(); }
};

void PrintText(const Report& report);
void PrintJson(const Report& report);

}  // namespace expertd::selftest

#endif  // EXPERTD_CONFORMANCE_SELFTEST_REPORT_H_
