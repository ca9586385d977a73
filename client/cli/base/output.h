// The two forms of output: tables for people, and JSON.

#ifndef EXPERTD_CLIENT_CLI_BASE_OUTPUT_H_
#define EXPERTD_CLIENT_CLI_BASE_OUTPUT_H_

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace expertd::cli {

enum class Format { kText, kJson };

using Json = nlohmann::ordered_json;
using Table = std::vector<std::vector<std::string>>;  // The first row has the headings.

// On one line.
void PrintJson(const Json& json);
// It escapes the cells.
void PrintTable(Table table);

std::string GiB(uint64_t bytes);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_BASE_OUTPUT_H_
