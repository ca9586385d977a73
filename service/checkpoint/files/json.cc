#include "service/checkpoint/files/json.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "service/base/status.h"
#include "service/checkpoint/files/mapped_file.h"

namespace expertd::service {
namespace {

std::string_view LeadingSpecialFloat(std::string_view text) {
  for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
    if (text.starts_with(word)) return word;
  }
  return {};
}

std::string WrapSpecialFloats(std::string_view text) {
  std::string wrapped;
  wrapped.reserve(text.size());
  bool in_string = false;
  while (!text.empty()) {
    std::string_view token = in_string ? std::string_view() : LeadingSpecialFloat(text);
    if (token.empty()) {
      token = text.substr(0, in_string && text[0] == '\\' ? 2 : 1);
      in_string ^= token == "\"";
      wrapped += token;
    } else {
      wrapped.append(R"({"__float__":")").append(token).append("\"}");
    }
    text.remove_prefix(token.size());
  }
  return wrapped;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text, const std::string& what) {
  if (text.size() > kMaxJsonBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(what, " has ", text.size(), " bytes; the limit is ", kMaxJsonBytes));
  }
  try {
    Json json = Json::parse(WrapSpecialFloats(text));
    if (json.is_object()) return json;
    return absl::InvalidArgumentError(absl::StrCat(what, " is not a JSON object"));
  } catch (const Json::exception& error) {
    const std::string message = error.what();  // "[json.exception.kind.number] cause"
    return absl::InvalidArgumentError(
        absl::StrCat(what, " is not valid JSON:", message.substr(message.find(']') + 1, 300)));
  }
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  EXPERTD_ASSIGN_OR_RETURN(const auto file, MappedFile::Open(path));
  absl::StatusOr<Json> json = ParseJsonObject(file->bytes(), path.string());
  EXPERTD_RETURN_IF_ERROR(file->CheckUnchanged());
  return json;
}

const Json& Member(const Json& object, std::string_view key) {
  static const Json kNull;
  const auto member = object.find(key);
  return member == object.end() ? kNull : *member;
}

std::string ValidUtf8(const std::string& text) {
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string JsonText(const Json& value) {
  const auto is_number = [](const Json& item) { return item.is_number(); };
  const bool numbers = value.is_array() && std::all_of(value.begin(), value.end(), is_number);
  if (value.is_structured() && !numbers) return absl::StrCat("an ", value.type_name());
  constexpr size_t kLongest = 200;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

}  // namespace expertd::service
