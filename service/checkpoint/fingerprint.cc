#include "service/checkpoint/fingerprint.h"

#include <openssl/sha.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <string_view>
#include <vector>

#include "absl/strings/escaping.h"

namespace expertd::service {
namespace {

constexpr size_t kSampleBytes = 512;
// Each sample may cost a read from a disk. So a layer's pieces share this many, unless they are so
// many that each gets the fewest.
constexpr size_t kSamplesPerLayer = 2048;
constexpr size_t kFewestSamples = 8;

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
  if (settings.shared_weight != 1) bytes += Floats(settings.shared_weight);
  for (const auto& [layer, limit] : settings.layer_limits) bytes += Floats(layer, limit);
  for (const auto& [layer, limit] : settings.shared_layer_limits) bytes += Floats(layer, -limit);
  return bytes;
}

// One from each of `count` equal stretches. Their places within the stretches look random, so that
// no pattern of rows, columns or experts falls between them all.
std::vector<std::string_view> ChooseSamples(std::string_view piece, size_t count,
                                            std::minstd_rand& random) {
  const size_t stretch = piece.size() / count;
  if (stretch <= kSampleBytes) return {piece};
  std::vector<std::string_view> samples(count);
  for (size_t i = 0; i < count; ++i) {
    samples[i] = piece.substr(i * stretch + random() % (stretch - kSampleBytes + 1), kSampleBytes);
  }
  return samples;
}

// Starts reading the pages of a mapped range, and does not wait for them.
void Prefetch(std::string_view range) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  const size_t before = reinterpret_cast<uintptr_t>(range.data()) % page;
  madvise(const_cast<char*>(range.data()) - before, before + range.size(), MADV_WILLNEED);
}

std::string DigestOfLayer(int64_t number, const StoredLayer& layer, const MappedFiles& files) {
  const size_t count = std::max(kFewestSamples, kSamplesPerLayer / layer.pieces.size());
  std::minstd_rand random(number + 1);
  std::vector<std::vector<std::string_view>> samples;  // By piece.
  // All reads are started first: a disk serves many at once in little more time than one.
  for (const std::string_view piece : layer.pieces) {
    std::ranges::for_each(samples.emplace_back(ChooseSamples(piece, count, random)), Prefetch);
  }
  std::string bytes;
  for (size_t i = 0; i < samples.size(); ++i) {
    for (const std::string_view sample : samples[i]) bytes += sample;
    files.Evict(layer.pieces[i]);
  }
  return Sha256(bytes);
}

std::string DigestOfLayers(std::string summary, const std::map<int64_t, StoredLayer>& layers,
                           const MappedFiles& files) {
  // Read-ahead around each sample would fetch a good part of the checkpoint.
  files.Advise(MADV_RANDOM);
  for (const auto& [number, layer] : layers) {
    summary += Floats(number) + DigestOfLayer(number, layer, files);
  }
  files.Advise(MADV_NORMAL);
  return absl::BytesToHexString(Sha256(summary));
}

}  // namespace

std::string RouterFingerprint(const MoeSettings& settings,
                              const std::map<int64_t, StoredLayer>& layers,
                              const MappedFiles& files) {
  const ExpertdActivation& activation = settings.activation;
  const ExpertdRouteArgs& routing = settings.routing;
  return DigestOfLayers(
      Floats(settings.hidden, settings.latent, settings.intermediate, settings.shared_intermediate,
             settings.experts, settings.top_k, activation.kind, routing.scoring,
             routing.renormalize, routing.scale, routing.n_group, routing.topk_group,
             settings.rms_epsilon, activation.limit, activation.alpha, activation.beta,
             activation.lambda) +
          RareSettings(settings),
      layers, files);
}

std::string Fingerprint(const std::string& router_fingerprint,
                        const std::map<int64_t, StoredLayer>& layers, const MappedFiles& files) {
  return DigestOfLayers(router_fingerprint, layers, files);
}

}  // namespace expertd::service
