#include "service/device/module.h"

#include <dlfcn.h>

#include <cstddef>
#include <filesystem>

#include "absl/strings/str_cat.h"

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
  if (module->abi_version != EXPERTD_ABI_VERSION) {
    return absl::FailedPreconditionError(
        absl::StrCat(path, " has interface version ", module->abi_version,
                     ", but this build needs ", int{EXPERTD_ABI_VERSION}));
  }
  constexpr size_t kRequired = offsetof(ExpertdModule, signal);
  if (module->struct_size < kRequired) {
    return absl::FailedPreconditionError(absl::StrCat(path, " has a table of ", module->struct_size,
                                                      " bytes, but this build needs ", kRequired));
  }
  return module;
}

absl::StatusOr<int> CountDevices(const ExpertdModule& module) {
  int32_t count = 0;
  if (absl::Status status = CallModule(module.count_devices, &count); !status.ok()) return status;
  return count;
}

}  // namespace expertd::service
