#include "service/placement/model_options.h"

#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace expertd::service {
namespace {

using Halves = std::pair<std::string, std::string>;

Halves SplitAt(const std::string& text, char separator) {
  return absl::StrSplit(text, absl::MaxSplits(separator, 1));
}

absl::Status BadItem(const char* flag, const std::string& item, const char* why) {
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " has \"", absl::CHexEscape(item), "\", ", why));
}

}  // namespace

absl::StatusOr<ExpertdDType> ParseModelDType(const std::string& text) {
  if (text == "auto") return EXPERTD_ABSENT;
  if (text == "bf16" || text == "bfloat16") return EXPERTD_BF16;
  if (text == "f16" || text == "float16") return EXPERTD_F16;
  if (text == "f32" || text == "float32") return EXPERTD_F32;
  return absl::InvalidArgumentError(
      absl::StrCat("the dtype is \"", text, "\", but must be auto, bf16, f16 or f32"));
}

absl::StatusOr<ExpertdWeightFormat> ParseQuantize(const std::string& text) {
  if (text == "off") return EXPERTD_WEIGHTS_PLAIN;
  if (text == "fp8") return EXPERTD_WEIGHTS_FP8;
  if (text == "int4") return EXPERTD_WEIGHTS_INT4;
  return BadItem("--quantize", text, "but must be off, fp8 or int4");
}

absl::StatusOr<std::optional<ExpertdQuantising>> ParseActivations(const std::string& text) {
  if (text == "auto") return std::nullopt;
  if (text == "exact") return EXPERTD_QUANTISES_NOTHING;
  if (text == "fp8") return EXPERTD_QUANTISES_TO_FP8;
  if (text == "int8") return EXPERTD_QUANTISES_TO_INT8;
  return BadItem("--activations", text, "but must be auto, exact, fp8 or int8");
}

absl::StatusOr<Shard> ParseShard(const std::string& text) {
  const bool modulo = text.find('%') != std::string::npos;
  const Halves halves = SplitAt(text, modulo ? '%' : '/');
  uint32_t index = 0, count = 0;
  if (!absl::SimpleAtoi(halves.first, &index) || !absl::SimpleAtoi(halves.second, &count) ||
      count == 0 || (index >= count && !modulo)) {
    return BadItem("--shard", text, "but must be I/N with I from 0 to N - 1, or I%N");
  }
  return Shard{index % count, count};
}

absl::StatusOr<Budgets> ParseBudgets(const std::vector<std::string>& items) {
  Budgets budgets;
  for (const std::string& item : items) {
    const bool named = item.find('=') != std::string::npos;
    const Halves halves = named ? SplitAt(item, '=') : Halves("", item);
    uint32_t mib = 0;
    if (!absl::SimpleAtoi(halves.second, &mib) || (named && halves.first.empty())) {
      return BadItem("--budget_mib", item, "but takes items such as 20000 and cuda:0=20000");
    }
    if (!budgets.emplace(halves.first, uint64_t{mib} << 20).second) {
      return BadItem("--budget_mib", item, "which is a second budget for the same devices");
    }
  }
  return budgets;
}

absl::StatusOr<std::vector<Pin>> ParsePins(const std::vector<std::string>& items) {
  std::vector<Pin> pins;
  for (const std::string& item : items) {
    const auto [device, layers] = SplitAt(item, '=');
    const bool range = layers.find('-') != std::string::npos;
    const Halves ends = range ? SplitAt(layers, '-') : Halves(layers, layers);
    uint32_t first = 0, last = 0;
    if (!absl::SimpleAtoi(ends.first, &first) || !absl::SimpleAtoi(ends.second, &last) ||
        last < first) {
      return BadItem("--placement", item, "but takes items such as cuda:0=0-11 and cpu=12");
    }
    for (const Pin& earlier : pins) {
      if (first > earlier.last || last < earlier.first) continue;
      return BadItem("--placement", item, "which overlaps an earlier item");
    }
    pins.push_back({first, last, device});
  }
  return pins;
}

absl::StatusOr<std::vector<RankGroup>> ParseRanks(const std::vector<std::string>& items) {
  std::vector<RankGroup> groups;
  std::set<std::string> named;
  for (const std::string& item : items) {
    const auto [devices, layers] = SplitAt(item, '=');
    RankGroup group = {.devices = absl::StrSplit(devices, '+')};
    if (item.find('=') != std::string::npos) {
      const auto [first, last] = SplitAt(layers, '-');
      const bool open = layers.ends_with('-') && last.empty();
      if (!absl::SimpleAtoi(first, &group.first) ||
          !(open || absl::SimpleAtoi(last.empty() ? first : last, &group.last)) ||
          group.last < group.first) {
        return BadItem("--ranks", item,
                       "but takes items such as cuda:0+cuda:1, cuda:0=0-11 and cuda:1=12-");
      }
    }
    for (const std::string& device : group.devices) {
      if (!named.insert(device).second)
        return BadItem("--ranks", item, "which names a device for the second time");
      if (device == "cpu" && group.devices.size() > 1)
        return BadItem("--ranks", item, "but only GPUs share a layer");
    }
    for (const RankGroup& earlier : groups) {
      if (group.first <= earlier.last && group.last >= earlier.first)
        return BadItem("--ranks", item, "whose layers overlap an earlier item's; + joins GPUs");
    }
    groups.push_back(std::move(group));
  }
  return groups;
}

}  // namespace expertd::service
