// An amount of memory, for an error.

#ifndef EXPERTD_SERVICE_BASE_SIZE_TEXT_H_
#define EXPERTD_SERVICE_BASE_SIZE_TEXT_H_

#include <cmath>
#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"

namespace expertd::service {

// To four digits, such as "612.5 MiB" or "2.25 GiB".
inline std::string SizeText(uint64_t bytes) {
  constexpr const char* kUnits[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  int unit = 0;
  for (uint64_t rest = bytes; rest >= 1024; rest /= 1024) ++unit;
  return absl::StrFormat("%.4g %s", std::ldexp(bytes, -10 * unit), kUnits[unit]);
}

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_SIZE_TEXT_H_
