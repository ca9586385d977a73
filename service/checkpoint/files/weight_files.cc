#include "service/checkpoint/files/weight_files.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/status.h"
#include "service/checkpoint/files/json.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;

constexpr char kSingleFile[] = "model.safetensors";
constexpr char kIndexFile[] = "model.safetensors.index.json";
constexpr char kIndexSuffix[] = ".safetensors.index.json";

template <typename... Parts>
absl::Status Refuse(const fs::path& path, const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(path.string(), parts...));
}

// Only the name is judged. Links may lead anywhere: those of the Hub's cache all leave the folder.
bool IsNameInFolder(const Json& name) {
  if (!name.is_string()) return false;
  const fs::path path = name.get<std::string>();
  return !path.empty() && path.is_relative() && std::count(path.begin(), path.end(), "..") == 0 &&
         path.native().find('\0') == std::string::npos;
}

// A dangling link counts, so that the error is about it.
bool HasEntry(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// The name of the one file, or of the index.
absl::StatusOr<std::string> ChooseWeights(const fs::path& folder, std::string_view config_text) {
  const fs::path path = folder / "config.json";
  EXPERTD_ASSIGN_OR_RETURN(const Json config, ParseJsonObject(config_text, path.string()));
  if (config.contains("configuration_files")) {
    return Refuse(path, " has configuration_files, from which transformers picks other settings ",
                  "by its own version; save those that you want as config.json, without that key");
  }
  if (const Json& named = Member(config, "transformers_weights"); !named.is_null()) {
    const auto refuse = [&](const char* cost) {
      return Refuse(path, ": transformers_weights is ", JsonText(named), ", but must ", cost);
    };
    if (!IsNameInFolder(named)) return refuse("name a file in the folder, by a path without ..");
    auto name = named.get<std::string>();
    if (name.ends_with(".safetensors") || name.ends_with(kIndexSuffix)) return name;
    return refuse("end in .safetensors or .safetensors.index.json");
  }
  for (const char* name : {kSingleFile, kIndexFile}) {
    if (HasEntry(folder / name)) return name;
  }
  return absl::NotFoundError(absl::StrCat(folder.string(), " has neither ", kSingleFile, " nor ",
                                          kIndexFile, "; .bin, .pt and .gguf files are not read"));
}

// transformers takes only the shards' names from the index. It loads all their tensors, listed or
// not, in the order of those names, and so keeps the last copy of one that several shards have.
// A shard that is missing matters only once one of its tensors is needed.
absl::StatusOr<StoredTensors> OpenShards(const fs::path& folder, const fs::path& index_path,
                                         MappedFiles& files) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string_view text, files.Add(index_path));
  EXPERTD_ASSIGN_OR_RETURN(const Json index, ParseJsonObject(text, index_path.string()));
  files.Evict(text);
  const Json& weight_map = Member(index, "weight_map");
  if (!weight_map.is_object()) return Refuse(index_path, " has no weight_map");

  std::map<std::string, StoredTensors> shards;
  std::set<std::string> missing;
  for (const auto& [name, file] : weight_map.items()) {
    if (!IsNameInFolder(file)) {
      return Refuse(index_path, " puts ", JsonText(name), " in ", JsonText(file),
                    ", not a file in the folder");
    }
    const auto [shard, is_new] = shards.try_emplace(file.get<std::string>());
    if (is_new && HasEntry(folder / shard->first)) {
      EXPERTD_ASSIGN_OR_RETURN(shard->second, OpenSafetensors(folder / shard->first, files));
    } else if (is_new) {
      missing.insert(shard->first);
    }
  }

  StoredTensors tensors;
  for (auto& [file, shard] : shards) {
    tensors.merge(shard);  // It leaves those that an earlier shard has too.
    for (auto& [name, tensor] : shard) {
      if (Member(weight_map, name) != file) {
        tensor.fault = absl::StrCat("is in several shards: transformers would load the one in ",
                                    JsonText(file), ", where ", index_path.filename().string(),
                                    " does not put it");
      }
      tensors[name] = std::move(tensor);
    }
  }
  for (const auto& [name, file] : weight_map.items()) {
    if (!missing.contains(file.get<std::string>())) continue;
    tensors[name] = {.fault = absl::StrCat("is in ", JsonText(file), ", which is missing")};
  }
  return tensors;
}

}  // namespace

absl::StatusOr<StoredTensors> OpenWeights(const fs::path& folder, std::string_view config,
                                          MappedFiles& files) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string name, ChooseWeights(folder, config));
  return name.ends_with(kIndexSuffix) ? OpenShards(folder, folder / name, files)
                                      : OpenSafetensors(folder / name, files);
}

}  // namespace expertd::service
