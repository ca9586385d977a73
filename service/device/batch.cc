#include "service/device/batch.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "kernels/abi/router.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"
#include "service/device/staging.h"
#include "service/device/status.h"

namespace expertd::service {
namespace {

const ops::FusedMoeCall* AsExperts(const ops::Step& step) {
  return std::get_if<ops::FusedMoeCall>(&step.arguments());
}

// With null for a step of another op.
ExpertdRouterArgs RouterOf(const ops::Step& project, const ops::Step& route) {
  return {sizeof(ExpertdRouterArgs), std::get_if<ExpertdProjectArgs>(&project.arguments()),
          std::get_if<ExpertdRouteArgs>(&route.arguments())};
}

bool CanShareLaunch(const ops::FusedMoeCall& a, const ops::FusedMoeCall& b) {
  return a.args.experts == b.args.experts && a.args.first_expert == b.args.first_expert &&
         a.args.global_experts == b.args.global_experts &&
         a.args.weight_on_input == b.args.weight_on_input &&
         a.segment.topk_ids.shape[1] == b.segment.topk_ids.shape[1];
}

absl::Status CopyIn(Stream& stream, const Part& part) {
  for (const StagedTensor& tensor : part.staged()) {
    if (tensor.start == StagedTensor::Start::kContents) {
      EXPERTD_RETURN_IF_ERROR(CopyTensor(stream, *tensor.view, tensor.host));
    } else if (tensor.start == StagedTensor::Start::kZeros) {
      EXPERTD_RETURN_IF_ERROR(stream.Fill(tensor.view->data, 0, LayOutCopy(tensor.host).bytes));
    }
  }
  return absl::OkStatus();
}

absl::Status CopyOut(Stream& stream, const Part& part) {
  for (const StagedTensor& tensor : part.staged()) {
    if (tensor.output) EXPERTD_RETURN_IF_ERROR(CopyTensor(stream, tensor.host, *tensor.view));
  }
  return absl::OkStatus();
}

absl::Status FillEmptyOutputs(Stream& stream, ops::Step& step) {
  for (const ops::Operand& operand : step.operands()) {
    if (!operand.output || operand.partial) continue;
    const ExpertdTensor& tensor = *operand.tensor;
    EXPERTD_RETURN_IF_ERROR(stream.Fill(tensor.data, operand.empty_fill,
                                        ops::ElementCount(tensor) * ElementBytes(tensor.dtype)));
  }
  return absl::OkStatus();
}

std::vector<int64_t> ReadIds(const ExpertdTensor& tensor) {
  std::vector<int64_t> ids;
  for (int64_t token = 0; token < tensor.shape[0]; ++token) {
    for (int64_t slot = 0; slot < tensor.shape[1]; ++slot) {
      const int64_t at = token * tensor.strides[0] + slot;
      ids.push_back(tensor.dtype == EXPERTD_I64 ? static_cast<const int64_t*>(tensor.data)[at]
                                                : static_cast<const int32_t*>(tensor.data)[at]);
    }
  }
  return ids;
}

}  // namespace

void Batch::Reset(const Jobs& jobs) {
  jobs_ = jobs;
  members_.resize(jobs.size());
}

void Batch::Expand(const Job& job, Member& member, ScratchCarver& carver) {
  member.steps.clear();
  member.actions.clear();
  member.placed = 0;
  member.kernels.clear();
  member.sample_weight = 0;
  member.status = absl::OkStatus();
  for (size_t index = 0; index < job.parts().size(); ++index) {
    const Part& part = *job.parts()[index];
    for (const StagedTensor& tensor : part.staged()) {
      const StagedLayout layout = LayOutCopy(tensor.host);
      *tensor.view = layout.view;
      tensor.view->data = carver.Take<char>(layout.bytes);
    }
    if (!part.staged().empty()) member.actions.push_back({Action::Kind::kCopyIn, index});
    for (const ops::Step& step : part.Steps(carver)) {
      member.actions.push_back({Action::Kind::kStep, member.steps.size()});
      member.steps.push_back(step);
    }
    if (!part.staged().empty()) member.actions.push_back({Action::Kind::kCopyOut, index});
  }
}

const ops::FusedMoeCall* Batch::NextExperts(const Member& member) const {
  if (member.placed == member.actions.size()) return nullptr;
  const Action& action = member.actions[member.placed];
  if (action.kind != Action::Kind::kStep || member.steps[action.index].empty()) return nullptr;
  return AsExperts(member.steps[action.index]);
}

void Batch::Interleave() {
  program_.clear();
  const auto take = [this](size_t index) {
    Member& member = members_[index];
    return Instruction::Share{index, member.actions[member.placed++]};
  };
  const auto experts_ahead = [](const Member& member) {
    return std::count_if(
        member.actions.begin() + member.placed, member.actions.end(), [&](const Action& action) {
          return action.kind == Action::Kind::kStep && AsExperts(member.steps[action.index]);
        });
  };
  while (true) {
    for (size_t i = 0; i < members_.size(); ++i) {
      while (members_[i].placed < members_[i].actions.size() && !NextExperts(members_[i])) {
        program_.push_back({{take(i)}});
      }
    }
    // Shared experts come first, so a job that skips them waits at the routed ones.
    const auto leader = std::ranges::max_element(members_, {}, experts_ahead);
    const ops::FusedMoeCall* const experts = NextExperts(*leader);
    if (experts == nullptr) return;
    Instruction& launch = program_.emplace_back();
    for (size_t i = 0; i < members_.size(); ++i) {
      const ops::FusedMoeCall* const own = NextExperts(members_[i]);
      if (own != nullptr && CanShareLaunch(*own, *experts)) launch.shares.push_back(take(i));
    }
  }
}

// A few tokens' router is all launch, so its two steps become one where the device can do that.
void Batch::JoinRouters(const KernelChooser& choose) {
  constexpr int64_t kFewTokens = 16;
  for (Member& member : members_) {
    for (size_t i = 0; i + 1 < member.actions.size(); ++i) {
      Action& action = member.actions[i];
      const Action& next = member.actions[i + 1];
      if (action.kind != Action::Kind::kStep || next.kind != Action::Kind::kStep) continue;
      const ExpertdRouterArgs router =
          RouterOf(member.steps[action.index], member.steps[next.index]);
      if (router.project == nullptr || router.route == nullptr) continue;
      const ExpertdTensor &made = router.project->out, &read = router.route->logits;
      if (made.shape[0] == 0 || made.shape[0] > kFewTokens ||
          std::memcmp(&made, &read, sizeof made) != 0 || !choose(EXPERTD_OP_ROUTER, &router).ok()) {
        continue;
      }
      action.routes = true;
      member.actions.erase(member.actions.begin() + i + 1);
    }
  }
}

// Calls `use` with the op and the argument struct of an instruction of steps.
template <typename Use>
auto Batch::WithArguments(const Instruction& instruction, Use use) {
  const auto step_of = [this](const Instruction::Share& share) -> const ops::Step& {
    return members_[share.member].steps[share.action.index];
  };
  const ops::Step& first = step_of(instruction.shares[0]);
  if (instruction.shares[0].action.routes) {
    const ExpertdRouterArgs router = RouterOf(first, (&first)[1]);
    return use(EXPERTD_OP_ROUTER, &router);
  }
  if (instruction.shares.size() == 1) return use(first.op(), first.args());
  const ExpertdMoeSegment* segments[EXPERTD_MAX_SEGMENTS];
  ExpertdFusedMoeArgs merged = AsExperts(first)->args;
  merged.segments = segments;
  merged.segment_count = 0;
  for (const Instruction::Share& share : instruction.shares) {
    segments[merged.segment_count++] = &AsExperts(step_of(share))->segment;
  }
  return use(first.op(), &merged);
}

absl::StatusOr<uint64_t> Batch::LayOut(const KernelChooser& choose, char* workspace) {
  ScratchCarver carver(workspace);
  for (size_t i = 0; i < jobs_.size(); ++i) Expand(*jobs_[i].job, members_[i], carver);
  JoinRouters(choose);
  Interleave();
  uint64_t scratch_bytes = 0;
  for (Instruction& instruction : program_) {
    const auto& [member, action] = instruction.shares[0];
    if (action.kind != Action::Kind::kStep || members_[member].steps[action.index].empty())
      continue;
    EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice,
                             WithArguments(instruction, [&](ExpertdOp op, const void* args) {
                               return choose(op, args);
                             }));
    instruction.kernel = choice.kernel;
    for (const Instruction::Share& share : instruction.shares) {
      members_[share.member].kernels.push_back(choice.kernel);
    }
    scratch_bytes = std::max(scratch_bytes, choice.scratch_bytes);
  }
  scratch_ = carver.Take<char>(scratch_bytes);
  return carver.bytes();
}

size_t Batch::record_count() const {
  size_t count = 0;
  for (const Member& member : members_) count += member.steps.size();
  return count;
}

absl::Status Batch::Run(Stream& stream, const Instruction& instruction) {
  if (instruction.kernel != nullptr) {
    return WithArguments(instruction, [&](ExpertdOp, const void* args) {
      return stream.Launch(*instruction.kernel, args, scratch_);
    });
  }
  const auto& [member, action] = instruction.shares[0];
  if (action.kind == Action::Kind::kStep) {
    return FillEmptyOutputs(stream, members_[member].steps[action.index]);
  }
  const Part& part = *jobs_[member].job->parts()[action.index];
  return action.kind == Action::Kind::kCopyIn ? CopyIn(stream, part) : CopyOut(stream, part);
}

void Batch::Sample(Stream& stream, const Instruction::Share& share, Sampling sampling) {
  constexpr int64_t kShare = kSampleBytes / EXPERTD_MAX_SEGMENTS;
  Member& member = members_[share.member];
  const ops::FusedMoeCall* const call = AsExperts(member.steps[share.action.index]);
  if (call == nullptr || call->args.experts != jobs_[share.member].job->demand().experts.handle)
    return;
  ExpertdTensor ids = call->segment.topk_ids;
  const int64_t tokens = ids.shape[0];
  if (member.sample_weight > 0) {  // The first step's sample stands for the later ones too.
    member.sample_weight += sampling.weight * tokens / member.sample.shape[0];
    return;
  }
  ids.shape[0] = std::min<int64_t>(tokens, kShare / (ids.shape[1] * ElementBytes(ids.dtype)));
  ExpertdTensor copy = LayOutCopy(ids).view;
  copy.data = sampling.memory + share.member * kShare;
  if (!CopyTensor(stream, copy, ids).ok()) return;
  member.sample = copy;
  member.sample_weight = sampling.weight * tokens / ids.shape[0];
}

void Batch::Attach(ExpertdStatusRecord* records) {
  for (Member& member : members_) {
    member.records = records;
    for (ops::Step& step : member.steps) step.set_status(records++);
  }
}

void Batch::Launch(Stream& stream, Sampling sampling) {
  for (Instruction& instruction : program_) {
    // What a failed job has not copied in is another client's data, so it goes no further.
    auto& shares = instruction.shares;
    shares.erase(
        std::remove_if(shares.begin(), shares.end(),
                       [&](const auto& share) { return !members_[share.member].status.ok(); }),
        shares.end());
    if (shares.empty()) continue;
    const absl::Status status = Run(stream, instruction);
    for (const Instruction::Share& share : shares) {
      members_[share.member].status = status;
      if (sampling.memory != nullptr && instruction.kernel != nullptr)
        Sample(stream, share, sampling);
    }
  }
}

absl::Status Batch::Repeat(Stream& stream) {
  for (const Member& member : members_) EXPERTD_RETURN_IF_ERROR(member.status);
  for (const Instruction& instruction : program_) EXPERTD_RETURN_IF_ERROR(Run(stream, instruction));
  return absl::OkStatus();
}

void Batch::Complete(const absl::Status& device, Clock::time_point began, Clock::time_point ended) {
  for (size_t i = 0; i < jobs_.size(); ++i) {
    const Member& member = members_[i];
    Outcome outcome = {.status = device.ok() ? member.status : device,
                       .kernels = member.kernels,
                       .batch_jobs = std::ssize(jobs_),
                       .queued = began - jobs_[i].arrived,
                       .on_device = ended - began};
    for (size_t step = 0; step < member.steps.size() && outcome.status.ok(); ++step) {
      outcome.status = ops::ToStatus(member.records[step], member.steps[step]);
    }
    std::vector<int64_t> ids;
    if (member.sample_weight > 0 && outcome.status.ok()) ids = ReadIds(member.sample);
    outcome.experts = {ids, member.sample_weight};
    jobs_[i].job->Complete(outcome);
  }
  jobs_.clear();
}

}  // namespace expertd::service
