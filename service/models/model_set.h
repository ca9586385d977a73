// The models that a daemon serves: what calls name them by, and how long they last.

#ifndef EXPERTD_SERVICE_MODELS_MODEL_SET_H_
#define EXPERTD_SERVICE_MODELS_MODEL_SET_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "service/models/model.h"

namespace expertd::service {

// A model as calls see it.
struct ServedModel {
  const Model& model;
  std::atomic<bool> withdrawn = false;  // No further call may start on it.
};

// Keeps a model's memory, and makes its unload wait.
using ModelHold = std::shared_ptr<const ServedModel>;

// A lease whose frontend maps some of a model's weights.
struct Mapper {
  uint64_t lease;
  std::string name;  // For messages.
  std::function<bool()> alive;
};

// Fingerprints by name. The empty name is that of a daemon's only model.
using ModelNames = std::map<std::string, std::string, std::less<>>;

// A request is bytes that can be sent again at any time: by a plan, a CUDA graph, or a frontend
// that holds the rest of one model. So within a lease, a name stands for good for the first weights
// that had it. Safe to use from several threads.
class ModelSet {
 public:
  // A model that no new call can find. Destroy it off the serving threads, as that frees the model.
  struct Withdrawn {
    std::shared_ptr<const Model> model;
    std::shared_future<void> idle;  // Ready once the last hold has gone.
  };

  // Its name must be free.
  ModelHold Add(Model model);
  bool Has(absl::string_view name) const;
  absl::StatusOr<Withdrawn> Withdraw(absl::string_view name);

  // A mapped model cannot be withdrawn, as that would not free its memory. NOT_FOUND if it has
  // been.
  absl::Status NoteMapped(const Model& model, Mapper mapper);
  void NoteUnmapped(uint64_t lease);

  // Fixes the names of the lease with this number for as long as `alive` lives: first the
  // `inherited` ones, then those of the models that are here or come later. For a lease that it
  // knows, it changes nothing. Returns the names so far.
  ModelNames BindNames(uint64_t lease, std::weak_ptr<const void> alive, ModelNames inherited);
  ModelNames NamesOf(uint64_t lease) const;

  // `name` may be empty, or a fingerprint. `fingerprint` is optional, and overrides what the name
  // stands for in `lease`. That is 0 for a caller without one, who gets what has the name now.
  absl::StatusOr<ModelHold> Find(absl::string_view name, absl::string_view fingerprint,
                                 uint64_t lease) const;
  // In the order of loading, but first the model that the empty name stands for in `lease`.
  std::vector<ModelHold> List(uint64_t lease = 0) const;

 private:
  struct Entry {
    const Model* operator->() const { return parting.model.get(); }

    std::shared_ptr<ServedModel> served;
    Withdrawn parting;  // What Withdraw will return.
    std::vector<Mapper> mappers;
  };
  struct LeaseNames {
    std::weak_ptr<const void> alive;
    ModelNames names;
  };

  // These need the lock.
  void AddNamesTo(ModelNames& names) const;
  absl::string_view BoundTo(absl::string_view name, uint64_t lease) const;
  std::string Listing() const;
  absl::Status NoSuchModel(absl::string_view name) const;
  absl::Status Missing(absl::string_view name, absl::string_view fingerprint, bool stated) const;

  mutable std::mutex mutex_;  // Guards the rest.
  std::vector<Entry> entries_;
  std::map<uint64_t, LeaseNames> leases_;
  std::set<std::string, std::less<>> unloaded_;  // The fingerprints of all that have gone.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_MODEL_SET_H_
