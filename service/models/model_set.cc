#include "service/models/model_set.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "service/base/quoted.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

bool AnswersTo(const Model& model, absl::string_view name) {
  return name.empty() || name == model.name || name == model.fingerprint;
}

// Every reason for which a model must stay. No call can find the model while this is asked.
absl::Status CheckUnloadable(const Model& model, absl::Span<const Mapper> mappers) {
  if (!model.in_root) {
    return absl::FailedPreconditionError(
        absl::StrCat(Quoted(model.name), " was loaded from outside --model_root, and so stays"));
  }
  std::vector<std::string> names;
  for (const Mapper& mapper : mappers) {
    if (mapper.alive()) names.push_back(mapper.name);
  }
  if (names.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(Quoted(model.name), " is mapped by ",
                                                    absl::StrJoin(names, ", "),
                                                    ", and stays until those clients have closed"));
}

}  // namespace

ModelHold ModelSet::Add(Model model) {
  auto owner = std::make_shared<const Model>(std::move(model));
  const auto idle = std::make_shared<std::promise<void>>();
  // The last hold may go on a device's thread, which must leave the freeing to the unload.
  const auto release = [owner, idle](const ServedModel* unused) mutable {
    delete unused;
    owner.reset();
    idle->set_value();
  };
  std::shared_ptr<ServedModel> served(new ServedModel{*owner}, release);
  const std::lock_guard lock(mutex_);
  entries_.push_back({served, {std::move(owner), idle->get_future()}});
  for (auto& [number, lease] : leases_) AddNamesTo(lease.names);
  return served;
}

bool ModelSet::Has(absl::string_view name) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(entries_, [&](const Entry& entry) { return entry->name == name; });
}

absl::StatusOr<ModelSet::Withdrawn> ModelSet::Withdraw(absl::string_view name) {
  const std::lock_guard lock(mutex_);
  const auto entry =
      std::ranges::find_if(entries_, [&](const Entry& each) { return each->name == name; });
  if (entry == entries_.end()) return NoSuchModel(name);
  EXPERTD_RETURN_IF_ERROR(CheckUnloadable(entry->served->model, entry->mappers));
  entry->served->withdrawn = true;
  Withdrawn withdrawn = std::move(entry->parting);
  entries_.erase(entry);
  unloaded_.insert(withdrawn.model->fingerprint);
  for (auto& [number, lease] : leases_) AddNamesTo(lease.names);  // One model may be left alone.
  return withdrawn;
}

absl::Status ModelSet::NoteMapped(const Model& model, Mapper mapper) {
  const std::lock_guard lock(mutex_);
  const auto entry = std::ranges::find_if(
      entries_, [&](const Entry& each) { return &each.served->model == &model; });
  if (entry == entries_.end()) return NoSuchModel(model.name);
  std::erase_if(entry->mappers,
                [&](const Mapper& each) { return each.lease == mapper.lease || !each.alive(); });
  entry->mappers.push_back(std::move(mapper));
  return absl::OkStatus();
}

void ModelSet::NoteUnmapped(uint64_t lease) {
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_)
    std::erase_if(entry.mappers, [&](const Mapper& each) { return each.lease == lease; });
}

void ModelSet::AddNamesTo(ModelNames& names) const {
  for (const Entry& entry : entries_) names.try_emplace(entry->name, entry->fingerprint);
  if (entries_.size() == 1) names.try_emplace("", entries_.front()->fingerprint);
}

ModelNames ModelSet::BindNames(uint64_t lease, std::weak_ptr<const void> alive,
                               ModelNames inherited) {
  const std::lock_guard lock(mutex_);
  std::erase_if(leases_, [](const auto& each) { return each.second.alive.expired(); });
  const auto entry = leases_.try_emplace(lease, LeaseNames{std::move(alive), std::move(inherited)});
  ModelNames& names = entry.first->second.names;
  AddNamesTo(names);
  return names;
}

ModelNames ModelSet::NamesOf(uint64_t lease) const {
  const std::lock_guard lock(mutex_);
  const auto known = leases_.find(lease);
  return known == leases_.end() ? ModelNames() : known->second.names;
}

// Empty if the name stands for nothing yet.
absl::string_view ModelSet::BoundTo(absl::string_view name, uint64_t lease) const {
  const auto known = leases_.find(lease);
  if (known == leases_.end()) return {};
  const auto bound = known->second.names.find(name);
  return bound == known->second.names.end() ? absl::string_view() : bound->second;
}

absl::StatusOr<ModelHold> ModelSet::Find(absl::string_view name, absl::string_view fingerprint,
                                         uint64_t lease) const {
  const std::lock_guard lock(mutex_);
  const absl::string_view wanted = fingerprint.empty() ? BoundTo(name, lease) : fingerprint;
  if (name.empty() && wanted.empty() && entries_.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("the call names no model, but the daemon has several: ", Listing()));
  }
  for (const Entry& entry : entries_) {
    if (AnswersTo(entry.served->model, name) && (wanted.empty() || wanted == entry->fingerprint))
      return entry.served;
  }
  return Missing(name, wanted, /*stated=*/!fingerprint.empty());
}

std::vector<ModelHold> ModelSet::List(uint64_t lease) const {
  const std::lock_guard lock(mutex_);
  std::vector<ModelHold> models;
  models.reserve(entries_.size());
  for (const Entry& entry : entries_) models.push_back(entry.served);
  const absl::string_view unnamed = BoundTo("", lease);
  std::ranges::stable_partition(
      models, [&](const ModelHold& each) { return each->model.fingerprint == unnamed; });
  return models;
}

std::string ModelSet::Listing() const {
  return absl::StrJoin(entries_, ", ",
                       [](std::string* text, const Entry& entry) { *text += Quoted(entry->name); });
}

absl::Status ModelSet::NoSuchModel(absl::string_view name) const {
  if (!entries_.empty()) {
    return absl::NotFoundError(
        absl::StrCat("there is no model ", Quoted(name), ": the daemon has ", Listing()));
  }
  return absl::NotFoundError(
      absl::StrCat("the daemon has no model", name.empty() ? "" : " " + Quoted(name) + " or other",
                   ": models come from --model=DIR, or are loaded from --model_root"));
}

// `stated` says that the call gave `fingerprint`, and not its lease.
absl::Status ModelSet::Missing(absl::string_view name, absl::string_view fingerprint,
                               bool stated) const {
  const auto other = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return AnswersTo(entry.served->model, name); });
  if (other == entries_.end()) return NoSuchModel(name);
  if (!stated) {
    return absl::NotFoundError(
        absl::StrCat("the weights that this lease knows as ",
                     name.empty() ? "the daemon's only model" : Quoted(name),
                     " are no longer loaded; for ", Quoted((*other)->name),
                     " as it is now, connect anew, or give its fingerprint in place of a name"));
  }
  return {unloaded_.contains(fingerprint) ? absl::StatusCode::kNotFound
                                          : absl::StatusCode::kFailedPrecondition,
          absl::StrCat("the call is for the checkpoint ", Quoted(fingerprint),
                       ", but the daemon has ", Quoted((*other)->fingerprint))};
}

}  // namespace expertd::service
