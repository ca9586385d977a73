#include "service/device/module.h"

#include <dlfcn.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "expertd_abi_hash.h"

namespace expertd::service {

std::string DefaultModuleDirectory() {
  std::error_code ignored;
  const std::filesystem::path executable = std::filesystem::read_symlink("/proc/self/exe", ignored);
  // Absolute even without /proc, so that the working directory is never searched.
  return "/" / executable.parent_path().parent_path() / "lib/expertd";
}

absl::StatusOr<const ExpertdModule*> LoadModule(const std::string& directory,
                                                const std::string& name) {
  const std::string path = absl::StrCat(directory, "/libexpertd_", name, ".so");
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    return absl::NotFoundError(absl::StrCat("there is no ", name, " module at ", path));
  }
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return absl::UnavailableError(dlerror());
  const auto get =
      reinterpret_cast<decltype(&ExpertdGetModule)>(dlsym(library, "ExpertdGetModule"));
  if (get == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat(path, " does not export ExpertdGetModule"));
  }
  const ExpertdModule* const module = get();
  if (module->abi_hash != EXPERTD_ABI_HASH) {
    return absl::FailedPreconditionError(absl::StrCat(
        path, " was built for another version of expertd: use the module that came with this one"));
  }
  return module;
}

absl::StatusOr<int> CountDevices(const ExpertdModule& module) {
  int32_t count = 0;
  if (absl::Status status = CallModule(module.count_devices, &count); !status.ok()) return status;
  return count;
}

}  // namespace expertd::service
