#include "service/observe/log.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

bool json_log = false;

std::string JsonLine(std::chrono::system_clock::time_point time, std::string_view level,
                     std::string_view message, const absl::Status& fields = {}) {
  nlohmann::ordered_json line = {
      {"time",
       absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::FromChrono(time), absl::UTCTimeZone())},
      {"level", level},
      {"message", message}};
  fields.ForEachPayload([&](absl::string_view key, const absl::Cord& value) {
    line[std::string(key)] = std::string(value);
  });
  return line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

class JsonFormatter final : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& entry, spdlog::memory_buf_t& out) override {
    out.append(JsonLine(entry.time, spdlog::level::to_string_view(entry.level).data(),
                        {entry.payload.data(), entry.payload.size()}));
  }
  std::unique_ptr<formatter> clone() const override { return std::make_unique<JsonFormatter>(); }
};

// A library's message may repeat what a client sent.
void Forward(spdlog::logger& logger, spdlog::level::level_enum level, const char* library,
             absl::string_view message) {
  constexpr size_t kLongest = 2048;
  logger.log(level, "{}: {}{}", library, absl::CHexEscape(message.substr(0, kLongest)),
             message.size() > kLongest ? "..." : "");
}

void CaptureLibraryLogs() {
  namespace pb = google::protobuf;
  // gRPC's threads may outlive spdlog's registry.
  static auto* const logger = new std::shared_ptr(spdlog::default_logger());
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Forward(**logger, spdlog::level::warn, "gRPC", entry->message);
  });
  // Protobuf's errors are about bad requests, whose senders are told, and could fill the log with
  // them.
  pb::SetLogHandler([](pb::LogLevel level, const char*, int, const std::string& message) {
    Forward(**logger, level == pb::LOGLEVEL_FATAL ? spdlog::level::critical : spdlog::level::debug,
            "Protobuf", message);
  });
}

}  // namespace

absl::Status StartLog(const std::string& level, const std::string& format) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("expertd"));
  if (format != "text" && format != "json") {
    return absl::InvalidArgumentError(
        absl::StrCat("--log_format is \"", format, "\", but must be text or json"));
  }
  json_log = format == "json";
  if (json_log) spdlog::set_formatter(std::make_unique<JsonFormatter>());
  if (spdlog::level::from_str(level) == spdlog::level::off && level != "off") {
    return absl::InvalidArgumentError(absl::StrCat(
        "--log_level is \"", level, "\", but must be debug, info, warning, error or off"));
  }
  spdlog::set_level(spdlog::level::from_str(level));
  CaptureLibraryLogs();
  return absl::OkStatus();
}

void LogFailure(const absl::Status& cause) {
  const std::string message(cause.message());
  std::cerr << (json_log ? JsonLine(std::chrono::system_clock::now(), "critical", message, cause)
                         : absl::StrCat("expertd: ", message, "\n"));
}

}  // namespace expertd::service
