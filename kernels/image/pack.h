// Writing an expert's image, which kernels/abi/base/image.h describes.

#ifndef EXPERTD_KERNELS_IMAGE_PACK_H_
#define EXPERTD_KERNELS_IMAGE_PACK_H_

#include "kernels/abi/base/image.h"

namespace expertd {

// Sets all ImageBytes(spec) of `image`, which is host memory.
void PackImage(const ExpertdExpertsSpec& spec, const ExpertdExpertSource& source, char* image);

}  // namespace expertd

#endif  // EXPERTD_KERNELS_IMAGE_PACK_H_
