// The digests that tell checkpoints apart. Frontends compare them, so docs/models.md defines them.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FINGERPRINT_H_
#define EXPERTD_SERVICE_CHECKPOINT_FINGERPRINT_H_

#include <cstdint>
#include <map>
#include <string>

#include "service/checkpoint/files/mapped_file.h"
#include "service/checkpoint/settings.h"
#include "service/checkpoint/stored_layer.h"

namespace expertd::service {

// Of the settings and of all but the routed experts, which `layers` must have been found without.
std::string RouterFingerprint(const MoeSettings& settings,
                              const std::map<int64_t, StoredLayer>& layers,
                              const MappedFiles& files);

// Of the whole checkpoint.
std::string Fingerprint(const std::string& router_fingerprint,
                        const std::map<int64_t, StoredLayer>& layers, const MappedFiles& files);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FINGERPRINT_H_
