// The digest that tells checkpoints apart. Frontends compare it, so docs/models.md defines it and
// it never changes for a checkpoint that loads.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FINGERPRINT_H_
#define EXPERTD_SERVICE_CHECKPOINT_FINGERPRINT_H_

#include <cstdint>
#include <map>
#include <string>

#include "service/checkpoint/files/mapped_file.h"
#include "service/checkpoint/settings.h"
#include "service/checkpoint/stored_layer.h"

namespace expertd::service {

std::string Fingerprint(const MoeSettings& settings, const std::map<int64_t, StoredLayer>& layers,
                        const MappedFiles& files);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FINGERPRINT_H_
