#include "client/cli/base/output.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"

namespace expertd::cli {

void PrintJson(const Json& json) {
  std::puts(json.dump(-1, ' ', false, Json::error_handler_t::replace).c_str());
}

void PrintTable(Table table) {
  std::vector<int> widths(table.front().size());
  for (auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = absl::Utf8SafeCEscape(row[i]);
      widths[i] = std::max<int>(widths[i], row[i].size());
    }
  }
  for (const auto& row : table) {
    for (size_t i = 0; i + 1 < row.size(); ++i) absl::PrintF("%-*s  ", widths[i], row[i]);
    absl::PrintF("%s\n", row.back());
  }
}

std::string GiB(uint64_t bytes) { return absl::StrFormat("%.2f", bytes / double{1 << 30}); }

}  // namespace expertd::cli
