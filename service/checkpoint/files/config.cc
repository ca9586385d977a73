#include "service/checkpoint/files/config.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "service/base/status.h"
#include "service/checkpoint/files/json.h"

namespace expertd::service {
namespace {

bool IsText(const Json& value) { return value.is_string(); }

// 8.0 is one too.
bool IsInteger(const Json& value) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::trunc(number) && std::abs(number) <= 0x1p53;
}

}  // namespace

absl::StatusOr<Config> Config::Read(const std::filesystem::path& path) {
  EXPERTD_ASSIGN_OR_RETURN(Json json, ReadJsonObject(path));
  Config config;
  config.place_ = path.string() + ": ";
  config.root_ = std::make_shared<const Json>(std::move(json));
  config.settings_ = config.root_.get();
  config.model_type_ = config.Text("model_type", "");
  for (const char* key : {"thinker_config", "text_config"}) {
    const Json& nested = Member(*config.settings_, key);
    if (nested.is_object()) config.settings_ = &nested;
  }
  return config;
}

Config Config::Section(const char* key) const {
  Config section = *this;
  const Json& value = Member(*settings_, key);
  if (!value.is_object() && !value.is_null()) section.Refuse(key, "must be an object");
  absl::StrAppend(&section.place_, absl::CHexEscape(key), ".");
  section.settings_ = &value;
  return section;
}

Config Config::Quantization() const {
  Config owner = *this;
  if (!Member(*root_, "quantization_config").empty()) owner.settings_ = root_.get();
  return owner.Section("quantization_config");
}

Config Config::Apart() const {
  Config copy = *this;
  copy.status_ = std::make_shared<absl::Status>();
  return copy;
}

std::vector<std::string> Config::Keys() const {
  std::vector<std::string> keys;
  if (!settings_->is_object()) return keys;
  for (const auto& member : settings_->items()) keys.push_back(member.key());
  return keys;
}

bool Config::Has(const char* key) const { return !Member(*settings_, key).is_null(); }

bool Config::IsNull(const char* key) const { return settings_->contains(key) && !Has(key); }

bool Config::IsList(const char* key) const { return Member(*settings_, key).is_array(); }

int64_t Config::Integer(const char* key, int64_t fallback, int64_t min, int64_t max) {
  const Json& value = Member(*settings_, key);
  if (value.is_null() || IsInteger(value)) {
    const int64_t number = value.is_null() ? fallback : value.get<int64_t>();
    if (number >= min && number <= max) return number;
  }
  Refuse(key, min == max ? absl::StrCat("only ", min, " is supported")
                         : absl::StrCat("must be a whole number from ", min, " to ", max));
  return min;
}

double Config::Number(const char* key, double fallback) {
  const Json& value = Member(*settings_, key);
  if (value.is_number()) return value.get<double>();
  const Json& special = Member(value, "__float__");
  double number = 0;
  if (special.is_string() && absl::SimpleAtod(special.get<std::string>(), &number)) return number;
  if (!value.is_null()) Refuse(key, "must be a number");
  return fallback;
}

bool Config::Flag(const char* key, bool fallback) {
  if (!settings_->contains(key)) return fallback;
  const Json& value = Member(*settings_, key);
  if (value.is_boolean()) return value.get<bool>();
  if (!value.is_null()) Refuse(key, "must be true or false");
  return false;
}

std::string Config::Text(const char* key, const std::string& fallback) {
  const Json& value = Member(*settings_, key);
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_null()) Refuse(key, "must be a string");
  return fallback;
}

std::string Config::Choice(const char* key, const std::vector<std::string>& choices) {
  std::string choice = Text(key, choices.front());
  if (std::find(choices.begin(), choices.end(), choice) != choices.end()) return choice;
  Refuse(key, absl::StrCat("only ", absl::StrJoin(choices, " or "), " is supported"));
  return choices.front();
}

template <typename T>
std::optional<std::vector<T>> Config::List(const char* key, bool (*accepts)(const Json&),
                                           const char* cost) {
  const Json& list = Member(*settings_, key);
  if (list.is_array() && std::all_of(list.begin(), list.end(), accepts)) {
    return list.get<std::vector<T>>();
  }
  if (!list.is_null()) Refuse(key, cost);
  return std::nullopt;
}

std::optional<std::vector<int64_t>> Config::Integers(const char* key) {
  return List<int64_t>(key, IsInteger, "must be a list of whole numbers");
}

std::optional<std::vector<double>> Config::Numbers(const char* key) {
  const Json& list = Member(*settings_, key);
  if (list.is_null()) return std::nullopt;
  const auto accepts = [](const Json& item) { return item.is_number() || item.is_null(); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), accepts)) {
    Refuse(key, "must be a list of numbers");
    return std::nullopt;
  }
  std::vector<double> numbers;
  for (const Json& item : list) numbers.push_back(item.is_null() ? 0 : item.get<double>());
  return numbers;
}

std::optional<std::vector<std::string>> Config::Texts(const char* key) {
  return List<std::string>(key, IsText, "must be a list of strings");
}

void Config::Refuse(const char* key, const std::string& cost) {
  const Json& value = Member(*settings_, key);
  const Json& special = Member(value, "__float__");
  const std::string text =
      settings_->contains(key) ? JsonText(special.is_null() ? value : special) : "missing";
  status_->Update(absl::InvalidArgumentError(
      absl::StrCat(place_, absl::CHexEscape(key), " is ", text, ", but ", cost)));
}

}  // namespace expertd::service
