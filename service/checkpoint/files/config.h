// Typed reading of config.json.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FILES_CONFIG_H_
#define EXPERTD_SERVICE_CHECKPOINT_FILES_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace expertd::service {

// The language model's settings: those under text_config, if there is one, which in an omni model
// lies under thinker_config. A key that is absent
// or null gives the fallback. A bad value gives a harmless one, and the first is kept in status().
class Config {
 public:
  static absl::StatusOr<Config> Read(const std::filesystem::path& path);

  // Of the whole checkpoint, which may wrap the language model.
  const std::string& model_type() const { return model_type_; }

  // The object under `key`, empty if there is none. It shares this one's status.
  Config Section(const char* key) const;
  // The same for quantization_config: that of the whole checkpoint, or else the language model's.
  Config Quantization() const;

  // A copy with a status of its own, which starts clean.
  Config Apart() const;

  std::vector<std::string> Keys() const;
  bool Has(const char* key) const;
  bool IsNull(const char* key) const;  // There, but null.
  bool IsList(const char* key) const;
  // A fallback outside [min, max] makes the key required.
  int64_t Integer(const char* key, int64_t fallback, int64_t min, int64_t max);
  double Number(const char* key, double fallback);
  bool Flag(const char* key, bool fallback);  // Null is false, as None is in Python.
  std::string Text(const char* key, const std::string& fallback);
  // One of `choices`, of which the first is the fallback.
  std::string Choice(const char* key, const std::vector<std::string>& choices);
  std::optional<std::vector<int64_t>> Integers(const char* key);
  std::optional<std::vector<double>> Numbers(const char* key);  // A null among them is 0.
  std::optional<std::vector<std::string>> Texts(const char* key);

  // Records "`key` is <its value>, but <cost>".
  void Refuse(const char* key, const std::string& cost);
  const absl::Status& status() const { return *status_; }

 private:
  Config() = default;

  template <typename T>
  std::optional<std::vector<T>> List(const char* key, bool (*accepts)(const nlohmann::json&),
                                     const char* cost);

  std::string place_;  // What precedes a key in errors: the path, and any enclosing keys.
  std::string model_type_;
  std::shared_ptr<const nlohmann::json> root_;
  const nlohmann::json* settings_ = nullptr;  // Within root_, or JSON's null.
  std::shared_ptr<absl::Status> status_ = std::make_shared<absl::Status>();
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FILES_CONFIG_H_
