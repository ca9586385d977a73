// Whether this process can use Intel's AMX tiles.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_AMX_SUPPORT_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_AMX_SUPPORT_H_

#include <string>

namespace expertd::cpu {

// Asks Linux for the tile registers. Returns why they cannot be had, or nothing.
std::string RequestAmx();

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_AMX_SUPPORT_H_
