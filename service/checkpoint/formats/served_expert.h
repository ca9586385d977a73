// From an expert as a checkpoint stores it to one as a module takes it.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_SERVED_EXPERT_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_SERVED_EXPERT_H_

#include <string>

#include "absl/types/span.h"
#include "service/checkpoint/formats/converter.h"
#include "service/checkpoint/formats/stored_matrix.h"

namespace expertd::service {

struct StoredExpert {
  StoredMatrix gate;  // Its views are absent if there is no gate.
  StoredMatrix up;
  StoredMatrix down;
  ExpertdTensor gate_bias;
  ExpertdTensor up_bias;
  ExpertdTensor down_bias;
  ExpertdActivation activation = {};
  // ChooseEncoding sets these.
  Encoding served;        // Of all three matrices.
  bool quantise = false;  // Whether the stored weights are rounded to it.
};

// A module holds a layer's experts in one encoding. This gives them the most compact one that holds
// their weights exactly, or `quantize` if that is a quantised format of fewer bits. If quantised
// weights are then to be served unquantised, it returns why.
std::string ChooseEncoding(absl::Span<StoredExpert> experts, ExpertdWeightFormat quantize);

// `spec` has the encoding in `stored.served`. Values are borrowed from the files where they can be.
// A quantised weight or a scale that is not finite fails the converter.
ExpertdExpertSource ServeExpert(const StoredExpert& stored, const ExpertdExpertsSpec& spec,
                                Converter& converter);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_SERVED_EXPERT_H_
