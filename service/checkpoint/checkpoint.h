// A validated checkpoint, and its MoE layers in host memory. It knows nothing of devices.

#ifndef EXPERTD_SERVICE_CHECKPOINT_CHECKPOINT_H_
#define EXPERTD_SERVICE_CHECKPOINT_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/layer/moe_layer.h"
#include "service/checkpoint/files/mapped_file.h"
#include "service/checkpoint/formats/converter.h"
#include "service/checkpoint/settings.h"
#include "service/checkpoint/shard.h"
#include "service/checkpoint/stored_layer.h"

namespace expertd::service {

// What the Read functions return borrows from the checkpoint and from the converter, whose status
// the caller checks. The files may change meanwhile, so the caller ends with CheckUnchanged.
class Checkpoint {
 public:
  // Checks every MoE tensor's name, shape and dtype. `dtype` and `quantize` are as in ModelOptions.
  // If `root` is given, no file outside that canonical path is read. With `mtp`, the model
  // consists of the layers of multi-token prediction, and of no others.
  static absl::StatusOr<Checkpoint> Open(const std::string& dir,
                                         ExpertdDType dtype = EXPERTD_ABSENT, Shard shard = {},
                                         const std::filesystem::path& root = {},
                                         ExpertdWeightFormat quantize = EXPERTD_WEIGHTS_PLAIN,
                                         bool mtp = false);

  // What router_fingerprint() would be, of files that need not have the routed experts.
  static absl::StatusOr<std::string> ReadRouterFingerprint(const std::string& dir, bool mtp);

  const std::string& name() const { return name_; }
  const MoeSettings& settings() const { return settings_; }
  ExpertdDType dtype() const { return dtype_; }
  const std::map<int64_t, StoredLayer>& layers() const { return layers_; }

  // For the log: where quantised weights cannot stay so.
  const std::vector<std::string>& warnings() const { return warnings_; }

  // The shard's experts.
  ExpertRange held() const { return shard_.Of(settings_.experts); }
  // Some of a layer's `routed`.
  static absl::Span<const StoredExpert> Routed(const StoredLayer& layer, ExpertRange experts) {
    return absl::MakeSpan(layer.routed).subspan(experts.first, experts.count);
  }
  // What the shard's layers, or one with those experts, take on a device, before a module pads
  // them.
  uint64_t Bytes() const;
  uint64_t LayerBytes(const StoredLayer& layer, ExpertRange experts) const;
  // What a frontend holds: about the bytes of all tensors but the routed experts.
  uint64_t dense_bytes() const { return dense_bytes_; }
  // Of a layer's `routed` or `shared`, or some of them.
  ExpertdExpertsSpec Spec(absl::Span<const StoredExpert> experts) const;

  // How ReadLayer lets the experts round, given to what its settings quantise their activations.
  using RoundingRule = std::function<ops::Rounding(ExpertdQuantising declared)>;
  void set_rounding(RoundingRule rule) { rounding_ = std::move(rule); }

  // All but the experts, whose handles are null.
  ops::Layer ReadLayer(const StoredLayer& layer, Converter& converter) const;
  // One of a layer's `routed` or `shared`.
  ExpertdExpertSource ReadExpert(const StoredExpert& stored, Converter& converter) const;

  // These take what has been read out of the process's resident memory.
  void Evict(const StoredLayer& layer) const;
  void Evict(const StoredExpert& stored) const;

  // Fails, naming the file, unless all that has been read so far is of the files as Open found
  // them.
  absl::Status CheckUnchanged() const { return files_.CheckUnchanged(); }

  // 64 hexadecimal digits, as docs/models.md defines them. It ends with CheckUnchanged.
  absl::StatusOr<std::string> Fingerprint() const;
  // Likewise, of all but the routed experts. Open has read it.
  const std::string& router_fingerprint() const { return router_fingerprint_; }

 private:
  ops::Rounding RoundingOf(absl::Span<const StoredExpert> experts) const;
  Checkpoint() = default;
  // Reads the settings and the router fingerprint. Returns all the tensors.
  absl::StatusOr<StoredTensors> OpenRouters(const std::filesystem::path& folder);
  absl::Status Validate(const std::filesystem::path& folder, ExpertdDType dtype,
                        ExpertdWeightFormat quantize);
  absl::Status ReadModelOptSettings(const std::filesystem::path& path);
  void ChooseEncodings(ExpertdWeightFormat quantize);
  ExpertdDType ExactDType(const StoredMatrix& router) const;
  ExpertdTensor ReadRouter(const StoredLayer& layer, Converter& converter) const;

  std::string name_;
  std::string router_fingerprint_;
  MoeSettings settings_ = {};
  ExpertdDType dtype_ = EXPERTD_ABSENT;
  RoundingRule rounding_ = [](ExpertdQuantising) { return ops::Rounding(); };
  Shard shard_;
  bool mtp_ = false;
  uint64_t dense_bytes_ = 0;
  MappedFiles files_;  // config.json, any index, and the weights.
  std::map<int64_t, StoredLayer> layers_;
  std::vector<std::string> warnings_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_CHECKPOINT_H_
