// The one table of cases that every back end runs.

#ifndef EXPERTD_CONFORMANCE_TABLE_H_
#define EXPERTD_CONFORMANCE_TABLE_H_

#include <fnmatch.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "conformance/problem.h"

namespace expertd::conformance {

// Named "Op/what". A `what` that starts with "heavy_" is too slow under a sanitizer, and
// one that starts with "large_" takes gigabytes; "large_gpu_" also takes too long on a CPU.
struct Case {
  std::string name;
  std::function<void(Problem&)> build;
  bool has_rpc;
  std::vector<std::string> kernels;  // See Table::MustReach.
};

// `pattern` has a shell's wildcards.
inline bool Matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

class Table {
 public:
  // `recipe` has a method Build(Problem&).
  template <typename Recipe>
  void Add(std::string name, Recipe recipe) {
    cases_.push_back({std::move(name), std::bind_front(&Recipe::Build, std::move(recipe)), true});
  }

  // For what no RPC can ask.
  template <typename Recipe>
  void AddDirect(std::string name, Recipe recipe) {
    Add(std::move(name), std::move(recipe));
    cases_.back().has_rpc = false;
  }

  // Run on a module, each of the cases fails unless it has reached each of the kernels that the
  // module lists and the device runs. Both are patterns.
  void MustReach(const std::string& cases, const std::string& kernels) {
    bool found = false;
    for (Case& entry : cases_) {
      if (!Matches(cases, entry.name)) continue;
      entry.kernels.push_back(kernels);
      found = true;
    }
    if (!found) throw std::invalid_argument("no case is named " + cases);
  }

  const std::vector<Case>& cases() const { return cases_; }

 private:
  std::vector<Case> cases_;
};

void AddRouteCases(Table& table);
void AddProjectCases(Table& table);
void AddSortCases(Table& table);
void AddSumCases(Table& table);
void AddFusedMoeCases(Table& table);
void AddQuantisedCases(Table& table);
void AddBatchSizeCases(Table& table);
void AddMoeLayerCases(Table& table);
void AddKeysCases(Table& table);
void AddLogitsCases(Table& table);
void AddTopKCases(Table& table);
void AddIndexerSelectCases(Table& table);
// After the others, some of which it names.
void AddKernelCases(Table& table);

inline Table WholeTable() {
  Table table;
  for (const auto add :
       {AddRouteCases, AddProjectCases, AddSortCases, AddSumCases, AddFusedMoeCases,
        AddQuantisedCases, AddBatchSizeCases, AddMoeLayerCases, AddKeysCases, AddLogitsCases,
        AddTopKCases, AddIndexerSelectCases, AddKernelCases}) {
    add(table);
  }
  return table;
}

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_TABLE_H_
