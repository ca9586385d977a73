#include "kernels/layer/module.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <span>

#include "absl/strings/str_cat.h"
#include "expertd_abi_hash.h"
#include "kernels/abi/base/support.h"

namespace expertd {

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

std::string BuildIdOf(const ExpertdModule& module) {
  Dl_info file = {};
  if (dladdr(reinterpret_cast<void*>(module.kernels), &file) == 0) return "";
  // A shared library is mapped from the start of its file, and its addresses count from there.
  const auto* const base = static_cast<const char*>(file.dli_fbase);
  const auto& header = *reinterpret_cast<const ElfW(Ehdr)*>(base);
  const auto* const segments = reinterpret_cast<const ElfW(Phdr)*>(base + header.e_phoff);
  for (const ElfW(Phdr) & segment : std::span(segments, header.e_phnum)) {
    if (segment.p_type != PT_NOTE) continue;
    const int64_t alignment = segment.p_align == 8 ? 8 : 4;
    for (uint64_t at = segment.p_vaddr; at < segment.p_vaddr + segment.p_memsz;) {
      const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(base + at);
      at = RoundUp(at + sizeof note + note.n_namesz, alignment);
      if (note.n_type == NT_GNU_BUILD_ID) return {base + at, note.n_descsz};
      at = RoundUp(at + note.n_descsz, alignment);
    }
  }
  return "";
}

absl::StatusOr<int> CountDevices(const ExpertdModule& module) {
  int32_t count = 0;
  if (absl::Status status = CallModule(module.count_devices, &count); !status.ok()) return status;
  return count;
}

}  // namespace expertd
