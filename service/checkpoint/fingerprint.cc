#include "service/checkpoint/fingerprint.h"

#include <openssl/sha.h>
#include <sys/mman.h>

#include <initializer_list>

#include "absl/strings/escaping.h"

namespace expertd::service {
namespace {

constexpr size_t kSampleBytes = 512;

std::string Sha256(const std::string& bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

template <typename... Numbers>
std::string Floats(Numbers... numbers) {
  const float values[] = {static_cast<float>(numbers)...};
  return {reinterpret_cast<const char*>(values), sizeof values};
}

// Those that few families have; empty for the others.
std::string RareSettings(const MoeSettings& settings) {
  std::string bytes;
  if (settings.routing.softcap != 0) bytes += Floats(settings.routing.softcap);
  if (settings.latent_epsilon != 0) bytes += Floats(settings.latent_epsilon);
  for (const auto& [layer, limit] : settings.layer_limits) bytes += Floats(layer, limit);
  for (const auto& [layer, limit] : settings.shared_layer_limits) bytes += Floats(layer, -limit);
  return bytes;
}

void AppendSamples(std::string_view piece, std::string& samples) {
  if (piece.size() <= 3 * kSampleBytes) {
    samples += piece;
    return;
  }
  for (const size_t offset : {size_t{0}, piece.size() / 2, piece.size() - kSampleBytes}) {
    samples += piece.substr(offset, kSampleBytes);
  }
}

}  // namespace

std::string Fingerprint(const MoeSettings& settings, const std::map<int64_t, StoredLayer>& layers,
                        const MappedFiles& files) {
  const ExpertdRouteArgs& routing = settings.routing;
  std::string summary =
      Floats(settings.hidden, settings.latent, settings.intermediate, settings.shared_intermediate,
             settings.experts, settings.top_k, settings.activation.kind, routing.scoring,
             routing.renormalize, routing.scale, routing.n_group, routing.topk_group,
             settings.rms_epsilon) +
      RareSettings(settings);

  // Read-ahead around each sample would fetch a good part of the checkpoint.
  files.Advise(MADV_RANDOM);
  for (const auto& [number, layer] : layers) {
    std::string samples;
    for (const std::string_view piece : layer.pieces) {
      AppendSamples(piece, samples);
      files.Evict(piece);
    }
    summary += Floats(number) + Sha256(samples);
  }
  files.Advise(MADV_NORMAL);
  return absl::BytesToHexString(Sha256(summary));
}

}  // namespace expertd::service
