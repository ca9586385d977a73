// What planning takes for granted where it has no measurement.

#ifndef EXPERTD_SERVICE_MODELS_ASSUMPTIONS_H_
#define EXPERTD_SERVICE_MODELS_ASSUMPTIONS_H_

#include "service/checkpoint/settings.h"

namespace expertd::service {

// The defaults are those of a desktop: a 24 GB card on 16 lanes of PCIe 4, and two channels of
// DDR5.
struct AssumedRates {
  double gpu_bytes_per_s = 900e9;
  double link_bytes_per_s = 25e9;
  double host_bytes_per_s = 70e9;
  double layer_seconds = 5e-6;  // For launches.
};

// The hit rate of a cache in which the share `cached` of the experts have slots.
double HitRate(double cached, const MoeSettings& settings);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_ASSUMPTIONS_H_
