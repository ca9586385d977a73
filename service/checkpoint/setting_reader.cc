#include "service/checkpoint/setting_reader.h"

#include <cmath>
#include <optional>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace expertd::service {
namespace {

// The object that holds a dotted key, and the key's last part.
struct KeyPlace {
  KeyPlace(const Config& config, const std::string& path) : owner(config), name(path) {
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.')) {
      owner = owner.Section(name.substr(0, dot).c_str());
      name.erase(0, dot + 1);
    }
  }

  const char* key() const { return name.c_str(); }
  bool Present() const { return owner.Has(key()); }
  void Refuse(const std::string& cost) { owner.Refuse(key(), cost); }

  Config owner;
  std::string name;
};

// Calls `read` for each key that is there, or else for the first, which gives the fallback.
template <typename T, typename Read>
T ReadSynonyms(Config& config, const Setting<T>& setting, Read read) {
  if (setting.keys.empty()) return setting.fallback;
  std::optional<T> found;
  std::string first;
  for (const std::string& key : setting.keys) {
    KeyPlace place(config, key);
    if (!place.Present()) continue;
    const T value = read(place);
    if (!found) {
      found = value;
      first = key;
    } else if (value != *found) {
      place.Refuse(absl::StrCat(first, " gives ", *found));
    }
  }
  if (found) return *found;
  KeyPlace place(config, setting.keys.front());
  return read(place);
}

void RefuseAllBut(KeyPlace& place, const absl::AlphaNum& supported) {
  place.Refuse(absl::StrCat("only ", supported, " is supported in this family"));
}

}  // namespace

int64_t ReadSize(Config& config, const Size& size, int64_t min, int64_t max) {
  return ReadSynonyms(config, size, [&](KeyPlace& place) {
    if (!place.owner.IsList(place.key()))
      return place.owner.Integer(place.key(), size.fallback, min, max);
    const auto each = place.owner.Integers(place.key()).value_or(std::vector<int64_t>());
    if (!each.empty() && absl::c_count(each, each[0]) == std::ssize(each) && each[0] >= min &&
        each[0] <= max) {
      return each[0];
    }
    place.Refuse(
        absl::StrCat("all layers must have the same whole number from ", min, " to ", max));
    return min;
  });
}

bool ReadFlag(Config& config, const Setting<bool>& setting) {
  return ReadSynonyms(config, setting, [&](KeyPlace& place) {
    return place.owner.Flag(place.key(), setting.fallback);
  });
}

double ReadNumber(Config& config, const Setting<double>& setting) {
  return ReadSynonyms(config, setting, [&](KeyPlace& place) {
    return place.owner.Number(place.key(), setting.fallback);
  });
}

float ReadPositive(Config& config, const Setting<double>& setting) {
  const double value = ReadNumber(config, setting);
  const auto rounded = static_cast<float>(value);
  if (rounded > 0 && (std::isfinite(rounded) || value == setting.fallback)) return rounded;
  Refuse(config, setting.keys, "must be finite and above 0");
  return 1;
}

std::string ReadChoice(Config& config, const Setting<std::string>& setting, const Names& choices) {
  return ReadSynonyms(config, setting, [&](KeyPlace& place) {
    std::string choice = place.owner.Text(place.key(), setting.fallback);
    if (absl::c_linear_search(choices, choice)) return choice;
    RefuseAllBut(place, absl::StrJoin(choices, " or "));
    return setting.fallback;
  });
}

void ExpectFlag(Config& config, const std::string& key, bool value) {
  KeyPlace place(config, key);
  if (place.owner.Flag(place.key(), value) != value) RefuseAllBut(place, value ? "true" : "false");
}

void ExpectNumber(Config& config, const std::string& key, double value) {
  KeyPlace place(config, key);
  if (static_cast<float>(place.owner.Number(place.key(), value)) != static_cast<float>(value))
    RefuseAllBut(place, value);
}

void ExpectText(Config& config, const std::string& key, const Names& values) {
  ReadChoice(config, {values.front(), {key}}, values);
}

bool IsNull(const Config& config, const std::string& key) {
  const KeyPlace place(config, key);
  return place.owner.IsNull(place.key());
}

void Refuse(Config& config, const Names& keys, const std::string& cost) {
  const auto given = absl::c_find_if(
      keys, [&](const std::string& key) { return KeyPlace(config, key).Present(); });
  KeyPlace(config, given != keys.end() ? *given : keys.front()).Refuse(cost);
}

}  // namespace expertd::service
