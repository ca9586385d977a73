#include "service/cache/dispatcher.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "kernels/abi/base/image.h"
#include "kernels/ops/limits.h"
#include "service/engine/cost.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

std::vector<int32_t> TokensOf(std::span<const CachePolicy::Need> needs) {
  std::vector<int32_t> tokens(needs.size());
  std::ranges::transform(needs, tokens.begin(), &CachePolicy::Need::tokens);
  return tokens;
}

}  // namespace

Dispatcher::Dispatcher(Parts parts)
    : shape_(parts.shape),
      layers_(parts.layers),
      image_bytes_(ImageBytes(layers_[0].experts.spec())),
      stream_tokens_(parts.stream_tokens),
      batch_invariant_(parts.batch_invariant),
      cpu_(parts.cpu),
      policy_({static_cast<int32_t>(layers_.size()), static_cast<int32_t>(shape_.experts),
               static_cast<int32_t>(shape_.slots)}),
      split_(image_bytes_),
      fetcher_(std::move(parts.link), parts.slots, image_bytes_, split_) {
  for (const HostLayer& layer : layers_) counts_.layers.push_back({.number = layer.number});
}

void Dispatcher::CloseAbandoned() {
  for (Caller& caller : callers_) caller.mailbox->CloseIfAbandoned();
}

bool Dispatcher::busy() const {
  return (link_status_.ok() && !fetcher_.idle()) ||
         std::ranges::any_of(callers_, [](const Caller& each) { return each.share != nullptr; });
}

absl::StatusOr<bool> Dispatcher::Poll() {
  bool changed = false;
  const bool link_worked = link_status_.ok();
  if (link_worked && !fetcher_.idle()) {
    link_status_ = fetcher_.Advance([&](int32_t slot) {
      policy_.Filled(slot);
      policy_.Release(slot);
      changed = true;
    });
  }
  for (auto caller = callers_.begin(); caller != callers_.end();) {
    if (link_status_.ok() && !caller->mailbox->closed()) {
      changed |= Advance(*caller++);
      continue;
    }
    // Its call fails, so it no longer matters what that reads from the slots.
    caller->mailbox->Close();
    Release(*caller, EXPERTD_MAX_ROUNDS);
    caller = callers_.erase(caller);
  }
  if (link_worked && !link_status_.ok()) return link_status_;
  return changed;
}

bool Dispatcher::Advance(Caller& caller) {
  ExpertdMailboxHead& head = caller.mailbox->head();
  bool changed = EndShare(caller);
  if (const uint64_t call = LoadMark(head.asked) >> 8; call != caller.call) {
    // The worker may have told the caller of its sums before it has told this thread.
    if (caller.share != nullptr) return changed;
    Release(caller, EXPERTD_MAX_ROUNDS);
    caller.call = call;
    caller.active = Read(caller);
    if (caller.active) Begin(caller);
    return true;
  }
  if (!caller.active) return changed;

  const uint64_t passed = LoadMark(head.passed);
  const int32_t rounds = passed >> 8 == caller.call ? passed & 0xff : 0;
  changed |= std::min(rounds, caller.granted) > caller.released;
  Release(caller, std::min(rounds, caller.granted));
  changed |= StageRounds(caller);
  changed |= Grant(caller);
  StartShare(caller);
  if (caller.staged == caller.request.rounds && caller.share == nullptr &&
      !std::exchange(caller.summed, true)) {
    StoreMark(head.summed, caller.call, caller.has_sums ? 2 : 1);
  }
  caller.active = caller.released < caller.request.rounds || !caller.summed;
  return changed;
}

// Copies the request and its ids, which the caller could rewrite. False if they make no sense.
bool Dispatcher::Read(Caller& caller) {
  const ExpertdMailbox& mailbox = caller.mailbox->parts();
  ExpertdCacheRequest& request = caller.request;
  std::memcpy(&request, &mailbox.head->request, sizeof request);
  const auto* const layer =
      std::ranges::lower_bound(layers_, request.layer, {}, &HostLayer::number);
  const int64_t picks = int64_t{request.tokens} * request.k;
  if (layer == layers_.end() || layer->number != request.layer || request.tokens < 1 ||
      request.tokens > mailbox.tokens || request.k < 1 || request.k > ops::kMaxTopK ||
      picks > mailbox.picks || request.rounds < 2 || request.rounds > EXPERTD_MAX_ROUNDS ||
      (batch_invariant_ && request.rounds != 1 + layer::FixedRounds(shape_)) ||
      (request.weight_on_input != 0 && request.k != 1)) {
    spdlog::warn("a frontend's call to the expert cache makes no sense, so its mailbox is closed");
    caller.mailbox->Close();
    return false;
  }
  caller.layer = layer - layers_.begin();
  caller.bulk = layer::IsBulk(picks, shape_.experts);
  caller.ids.assign(mailbox.ids, mailbox.ids + picks);
  return true;
}

// The CPU and the GPU are set to work before the slower business of starting copies.
void Dispatcher::Begin(Caller& caller) {
  caller.staged = 1;
  caller.granted = caller.released = caller.reserved = 0;
  caller.has_sums = caller.summed = false;
  caller.for_cpu.clear();
  if (batch_invariant_ && caller.request.cpu_only == 0) {
    DealFixedRounds(caller);
    StageRounds(caller);
    Grant(caller);
    return;
  }
  CacheCounts::Layer& counts = counts_.layers[caller.layer];
  std::vector<Need> misses;
  size_t under_way = 0;
  for (const Need& need : policy_.Acquire(caller.layer, caller.ids)) {
    if (need.slot != kNoSlot && policy_.IsFilled(need.slot) && caller.request.cpu_only == 0) {
      caller.rounds[0].push_back(need);
    } else {
      misses.push_back(need);
      under_way += need.slot != kNoSlot;
    }
  }
  counts.hits += caller.rounds[0].size();
  const double seconds = SplitMisses(caller, misses, under_way);
  StageRounds(caller);
  StartShare(caller);
  Grant(caller);
  if (caller.request.cpu_only == 0) FetchWhileIdle(caller, misses, seconds);
}

// Deals the fetched ones out to the rounds, and leaves in `misses` those of the CPU.
double Dispatcher::SplitMisses(Caller& caller, std::vector<Need>& misses, size_t under_way) {
  // With few tokens, the CPU takes as long for any expert, and so gets those least worth a slot.
  if (caller.bulk)
    std::ranges::stable_sort(std::span(misses).subspan(under_way), std::greater(), &Need::tokens);
  const std::vector<int32_t> tokens = TokensOf(misses);
  Split::Choice choice = {0, split_.CpuSeconds(tokens)};
  if (caller.request.cpu_only == 0 && !stream_tokens_) {
    Split::Backlog backlog = {.link = fetcher_.Backlog(caller.bulk)};
    for (const Caller& other : callers_) {
      if (other.share != nullptr)
        backlog.cpu += std::max(Seconds(other.share_due - Clock::now()).count(), 0.0);
    }
    choice = split_.Choose(tokens, under_way, backlog);
  } else if (caller.request.cpu_only == 0 && caller.request.tokens >= stream_tokens_) {
    choice.fetched = misses.size();
  }

  // Equal rounds. Any empty ones come first, and so run during the fetches.
  const size_t rounds = caller.request.rounds - 1;
  for (size_t i = 0; i < choice.fetched; ++i)
    caller.rounds[CeilDiv((i + 1) * rounds, choice.fetched)].push_back(misses[i]);
  misses.erase(misses.begin(), misses.begin() + choice.fetched);
  for (const Need& need : misses) {
    if (need.slot != kNoSlot) policy_.Release(need.slot);
    caller.for_cpu.push_back(need);
  }
  return choice.seconds;
}

// A hit gives up its pin until its round is staged, or it could keep an earlier round from a slot.
void Dispatcher::DealFixedRounds(Caller& caller) {
  for (Need need : policy_.Acquire(caller.layer, caller.ids)) {
    if (need.slot != kNoSlot) policy_.Release(std::exchange(need.slot, kNoSlot));
    caller.rounds[1 + need.expert / layer::FixedRoundExperts(shape_)].push_back(need);
  }
}

// Promises the next fixed round all its slots or none, so that calls cannot wait for each other's.
// A round's worth is kept for the GPU's queue, which must not wait for a caller that has stopped.
bool Dispatcher::Reserve(Caller& caller) {
  if (caller.reserved == caller.staged) return true;
  const int64_t wanted = std::ssize(caller.rounds[caller.staged]);
  const int64_t kept = caller.mailbox->blocks_queue ? 0 : layer::FixedRoundExperts(shape_);
  if (wanted > 0 && reserved_slots_ + wanted + kept > shape_.slots) return false;
  reserved_slots_ += wanted;
  caller.reserved = caller.staged;
  return true;
}

// Two rounds of fetches have slots at a time: the GPU runs one while the next arrives.
bool Dispatcher::StageRounds(Caller& caller) {
  const int32_t before = caller.staged;
  while (caller.staged < caller.request.rounds &&
         caller.staged < std::max(caller.released, 1) + 2 &&
         (!batch_invariant_ || Reserve(caller)) && Stage(caller, caller.rounds[caller.staged]))
    ++caller.staged;
  if (caller.staged == before) return false;
  if (caller.staged == caller.request.rounds && caller.bulk) FetchNextLayer(caller);
  return true;
}

bool Dispatcher::Stage(Caller& caller, std::vector<Need>& round) {
  // Those with slots first, so that the others do not displace them.
  for (Need& need : round) {
    if (need.slot == kNoSlot) need.slot = policy_.Find(caller.layer, need.expert);
    if (need.slot != kNoSlot && !caller.bulk) fetcher_.Hasten(need.slot);
  }
  for (Need& need : round) {
    if (need.slot != kNoSlot) continue;
    need.slot = policy_.Displace(caller.layer, need.expert);
    if (need.slot == kNoSlot) continue;
    policy_.Pin(need.slot);  // The fetch has a pin of its own, as it may outlast the call.
    QueueFetch(caller.layer, need.expert, need.slot, caller.bulk);
  }
  fetcher_.EndGroup(caller.bulk);
  const auto lacks_slot = [](const Need& need) { return need.slot == kNoSlot; };
  CacheCounts::Layer& counts = counts_.layers[caller.layer];
  if (batch_invariant_) {
    // The slots that it was promised are pinned only by fetches, which will land.
    if (std::ranges::any_of(round, lacks_slot)) return false;
    for (const Need& need : round) ++(policy_.IsFilled(need.slot) ? counts.hits : counts.fetched);
    return true;
  }
  std::ranges::copy_if(round, std::back_inserter(caller.for_cpu), lacks_slot);
  std::erase_if(round, lacks_slot);
  counts.fetched += round.size();
  return true;
}

// The CPU takes these misses now. Those that deserve a slot are also fetched for later calls, as
// long as the link would else stand idle. An idle link takes one however slow it is, or else a
// cache behind it would never fill.
void Dispatcher::FetchWhileIdle(const Caller& caller, std::span<const Need> misses,
                                double seconds) {
  for (const Need& need : misses) {
    const double half_done = fetcher_.Backlog(/*bulk=*/true) + split_.FetchSeconds() / 2;
    if (half_done > seconds && !fetcher_.idle()) return;
    if (policy_.Holds(caller.layer, need.expert)) continue;
    const int32_t slot = policy_.Admit(caller.layer, need.expert);
    if (slot != kNoSlot) QueueFetch(caller.layer, need.expert, slot, caller.bulk);
  }
}

// A bulk call is followed by one as large on the next layer, which will pick nearly every expert.
// One round of those keeps the link busy while the frontend runs its attention.
void Dispatcher::FetchNextLayer(const Caller& caller) {
  const int32_t next = caller.layer + 1;
  if (next == std::ssize(layers_)) return;
  std::vector<int32_t> absent = policy_.Absent(next);
  absent.resize(std::min(absent.size(), caller.rounds[caller.staged - 1].size()));
  for (const int32_t expert : absent) {
    const int32_t slot = policy_.Displace(next, expert);
    if (slot == kNoSlot) return;
    QueueFetch(next, expert, slot, /*bulk=*/true);
  }
}

void Dispatcher::QueueFetch(int32_t layer, int32_t expert, int32_t slot, bool bulk) {
  fetcher_.Add({slot, layers_[layer].images.data() + expert * image_bytes_}, bulk);
  ++counts_.copies;
}

bool Dispatcher::Grant(Caller& caller) {
  const auto landed = [this](const Need& need) { return policy_.IsFilled(need.slot); };
  const int32_t before = caller.granted;
  for (;
       caller.granted < caller.staged && std::ranges::all_of(caller.rounds[caller.granted], landed);
       ++caller.granted) {
    int32_t* const slots = caller.mailbox->parts().slots + caller.granted * shape_.experts;
    std::fill_n(slots, shape_.experts, kNoSlot);
    for (const Need& need : caller.rounds[caller.granted]) slots[need.expert] = need.slot;
  }
  if (caller.granted == before) return false;
  StoreMark(caller.mailbox->head().granted, caller.call, caller.granted);
  return true;
}

void Dispatcher::StartShare(Caller& caller) {
  if (caller.share != nullptr || caller.for_cpu.empty()) return;
  std::vector<bool> taken(shape_.experts);
  for (const Need& need : caller.for_cpu) taken[need.expert] = true;
  const auto share = caller.share = std::make_shared<CpuShare>();
  share->mailbox = caller.mailbox;
  share->experts = &layers_[caller.layer].experts;
  share->rounding = {.batch_invariant = batch_invariant_};
  share->request = caller.request;
  share->ids = caller.ids;
  for (int32_t& id : share->ids) {
    if (id < 0 || id >= shape_.experts || !taken[id]) id = -1;
  }
  share->adds = std::exchange(caller.has_sums, true);
  caller.summed = caller.staged == caller.request.rounds;
  share->ends_call = caller.summed ? caller.call : 0;
  cpu_.Add(share);

  const auto has_share = [](const Caller& each) { return each.share != nullptr; };
  caller.share_began.reset();
  if (std::ranges::count_if(callers_, has_share) == 1) caller.share_began = Clock::now();
  caller.share_tokens = TokensOf(caller.for_cpu);
  caller.share_due = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                        Seconds(split_.CpuSeconds(caller.share_tokens)));
  counts_.layers[caller.layer].on_cpu += caller.for_cpu.size();
  caller.for_cpu.clear();
}

bool Dispatcher::EndShare(Caller& caller) {
  if (caller.share == nullptr || !caller.share->done) return false;
  const std::shared_ptr<CpuShare> share = std::exchange(caller.share, nullptr);
  if (share->status.ok()) {
    // On busy cores, the worker and this thread may also have waited for their turns.
    const bool alone = caller.share_began && !caller.bulk;
    split_.NoteCpu(caller.share_tokens,
                   alone ? Seconds(Clock::now() - *caller.share_began).count() : share->seconds);
  } else {
    spdlog::error("the CPU's share of a call failed: {}", std::string(share->status.message()));
    caller.mailbox->Close();
  }
  return true;
}

// Up to so many of its rounds.
void Dispatcher::Release(Caller& caller, int32_t rounds) {
  for (; caller.released < rounds; ++caller.released) {
    for (const Need& need : caller.rounds[caller.released]) {
      if (need.slot != kNoSlot) policy_.Release(need.slot);
    }
    if (batch_invariant_ && caller.released <= caller.reserved)
      reserved_slots_ -= std::ssize(caller.rounds[caller.released]);
    caller.rounds[caller.released].clear();
  }
}

CacheCounts Dispatcher::Counts() const {
  CacheCounts counts = counts_;
  for (int32_t layer = 0; layer < std::ssize(layers_); ++layer) {
    for (int32_t expert = 0; expert < shape_.experts; ++expert)
      counts.layers[layer].held.push_back(policy_.Holds(layer, expert));
  }
  counts.fetch_seconds = split_.FetchSeconds();
  const int32_t one_token[] = {1};
  counts.cpu_seconds = split_.CpuSeconds(one_token);
  return counts;
}

}  // namespace expertd::service
