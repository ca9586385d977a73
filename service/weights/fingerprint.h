// The digest that tells checkpoints apart. Frontends compare it, so docs/models.md defines it and
// it never changes for a checkpoint that loads.

#ifndef EXPERTD_SERVICE_WEIGHTS_FINGERPRINT_H_
#define EXPERTD_SERVICE_WEIGHTS_FINGERPRINT_H_

#include <cstdint>
#include <map>
#include <string>

#include "service/weights/mapped_file.h"
#include "service/weights/settings.h"
#include "service/weights/stored_layer.h"

namespace expertd::service {

std::string Fingerprint(const MoeSettings& settings, const std::map<int64_t, StoredLayer>& layers,
                        const MappedFiles& files);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_WEIGHTS_FINGERPRINT_H_
