#include "service/main/gpu_presence.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string_view>

namespace expertd::service {
namespace {

uint32_t ReadHex(const std::filesystem::path& path) {
  uint32_t number = 0;
  std::ifstream(path) >> std::hex >> number;
  return number;
}

}  // namespace

bool NvidiaDriverHasGpu() {
  // The usual ways to hide all GPUs. A broken driver would fail before it looked at them.
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || visible == std::string_view("-1"))) return false;
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return false;
  const auto init = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  if (init == nullptr) return false;
  constexpr int kStubLibrary = 34, kNoDevice = 100;
  const int result = init(0);
  return result != kStubLibrary && result != kNoDevice;
}

std::vector<std::string> GpuKindsOnBus() {
  constexpr uint32_t kDisplay = 0x03, kAccelerator = 0x12;  // PCI's base classes.
  constexpr uint32_t kNvidia = 0x10de, kAmd = 0x1002;
  std::vector<std::string> kinds;
  std::error_code ignored;
  for (const auto& card : std::filesystem::directory_iterator("/sys/bus/pci/devices", ignored)) {
    const uint32_t base_class = ReadHex(card.path() / "class") >> 16;
    if (base_class != kDisplay && base_class != kAccelerator) continue;
    const uint32_t vendor = ReadHex(card.path() / "vendor");
    if (vendor != kNvidia && vendor != kAmd) continue;
    const char* const kind = vendor == kNvidia ? "cuda" : "hip";
    if (std::ranges::count(kinds, kind) == 0) kinds.emplace_back(kind);
  }
  return kinds;
}

}  // namespace expertd::service
