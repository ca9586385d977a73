// What the commands print: a table for people, or one JSON document.

#ifndef EXPERTD_CLIENT_CLI_PRINT_H_
#define EXPERTD_CLIENT_CLI_PRINT_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/cli/base/output.h"
#include "client/cli/commands.h"

namespace expertd::cli {

void PrintHealth(Format format, const std::string& address, const absl::Status& health);
void PrintUnloaded(Format format, const std::string& model);
void Print(Format format, const DeviceList& list);
void Print(Format format, const std::vector<ModelInfo>& models);
void Print(Format format, const Routing& routing);
void Print(Format format, const std::vector<Timing>& timings);
void Print(Format format, const Load& load);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_PRINT_H_
