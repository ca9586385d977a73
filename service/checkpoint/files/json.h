// JSON as Python writes it.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FILES_JSON_H_
#define EXPERTD_SERVICE_CHECKPOINT_FILES_JSON_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace expertd::service {

using Json = nlohmann::json;

// `what` names the text in errors. The bare words Infinity, -Infinity and NaN become
// {"__float__": "Infinity"} and so on, which is how transformers 5 saves them.
absl::StatusOr<Json> ParseJsonObject(std::string_view text, const std::string& what);
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

// Null if `object` lacks the key, or is not an object.
const Json& Member(const Json& object, std::string_view key);

// For messages: short, and with control characters escaped.
std::string JsonText(const Json& value);

inline constexpr size_t kMaxJsonBytes = 100'000'000;  // The limit of a safetensors header.

// `text` with U+FFFD in place of bytes that are not UTF-8.
std::string ValidUtf8(const std::string& text);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FILES_JSON_H_
