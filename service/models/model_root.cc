#include "service/models/model_root.h"

#include <algorithm>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "service/base/quoted.h"
#include "service/base/status.h"
#include "service/checkpoint/files/folder.h"

namespace expertd::service {
namespace {

constexpr size_t kMaxNameBytes = 255;

// So a folder has one name, links apart, and the log can repeat it.
bool IsPlainName(const std::string& name) {
  for (const absl::string_view part : absl::StrSplit(name, '/')) {
    if (part.empty() || part == "." || part == "..") return false;
  }
  return name.size() <= kMaxNameBytes && std::ranges::none_of(name, absl::ascii_iscntrl);
}

}  // namespace

absl::StatusOr<ModelRoot> ModelRoot::Open(const std::string& dir) {
  std::error_code error;
  std::filesystem::path path = std::filesystem::canonical(dir, error);
  if (!error && std::filesystem::is_directory(path, error)) return ModelRoot(std::move(path));
  return absl::InvalidArgumentError(absl::StrCat("--model_root=", dir, " is not a folder",
                                                 error ? " (" + error.message() + ")" : ""));
}

bool ModelRoot::Contains(const std::filesystem::path& dir) const { return LiesInside(path_, dir); }

absl::StatusOr<ModelSource> ModelRoot::Find(const std::string& name) const {
  if (!IsPlainName(name)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the name is ", Quoted(name), ", but must be a folder in --model_root, such as NAME or ",
        "ORG/NAME: at most ", kMaxNameBytes, " bytes, and no part that is empty, . or .."));
  }
  const auto outside = [&] {
    return absl::PermissionDeniedError(absl::StrCat(Quoted(name), " leads outside --model_root"));
  };
  for (const std::string& entry : {name, "models--" + absl::StrReplaceAll(name, {{"/", "--"}})}) {
    const std::filesystem::path dir = path_ / entry;
    if (!Contains(dir)) return outside();
    if (std::error_code ignored; !std::filesystem::is_directory(dir, ignored)) continue;
    // In the Hub's cache, refs/main names the snapshot.
    if (!Contains(dir / "refs/main") || !Contains(dir / "snapshots")) return outside();
    EXPERTD_ASSIGN_OR_RETURN(const ModelFolder folder, FindModelFolder(dir));
    if (!Contains(folder.path)) return outside();
    ModelSource source(folder.path, name);
    source.root = path_;
    return source;
  }
  return absl::NotFoundError(
      absl::StrCat("--model_root=", path_.string(), " has no folder ", Quoted(name)));
}

}  // namespace expertd::service
