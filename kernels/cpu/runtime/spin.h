// The short busy wait that comes before every sleep.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_SPIN_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_SPIN_H_

#include <chrono>

namespace expertd::cpu {

// About what a sleep and a wake-up cost, so spinning at worst doubles the price
// of a wait, however busy the machine is.
inline constexpr std::chrono::microseconds kSpinTime{50};

// Whether `ready()` became true within kSpinTime.
template <typename Ready>
bool SpinUntil(const Ready& ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // "yield" does nothing on most cores.
#endif
    if (ready()) return true;
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_SPIN_H_
