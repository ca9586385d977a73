// Nothing else may be defined here: the tests link their model of the tiles in this file's place.

#include "kernels/cpu/runtime/amx_support.h"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace expertd::cpu {

std::string RequestAmx() {
  constexpr unsigned kBf16TilesAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  unsigned unused = 0;
  unsigned features = 0;
  if (__get_cpuid_count(7, 0, &unused, &unused, &unused, &features) == 0 ||
      (features & kBf16TilesAndInt8) != kBf16TilesAndInt8) {
    return "this processor lacks AMX";
  }
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which headers before Linux 5.16 lack.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return "";
  return "Linux refuses the tile registers: " + std::generic_category().message(errno);
}

}  // namespace expertd::cpu
