#include "service/device/batch.h"

#include <algorithm>
#include <atomic>
#include <bit>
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

// 0 also if no kernel takes the call, which then fails alone.
uint8_t MergeClass(const KernelChooser& choose, const ops::FusedMoeCall& call) {
  const absl::StatusOr<KernelChoice> alone = choose(EXPERTD_OP_FUSED_MOE, &call.args);
  return alone.ok() ? alone->kernel->merge_class : 0;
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
  member.sampler.Reset();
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

void Batch::Interleave(const KernelChooser& choose) {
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
    const size_t lead = leader - members_.begin();
    Instruction& launch = program_.emplace_back();
    if (members_.size() > 1) launch.merge_class = MergeClass(choose, *experts);
    for (size_t i = 0; i < members_.size(); ++i) {
      const ops::FusedMoeCall* const own = NextExperts(members_[i]);
      if (i == lead ||
          (launch.merge_class != 0 && own != nullptr && CanShareLaunch(*own, *experts) &&
           MergeClass(choose, *own) == launch.merge_class)) {
        launch.shares.push_back(take(i));
      }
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

absl::StatusOr<uint64_t> Batch::LayOut(const Device& device, const KernelChooser& choose,
                                       char* workspace) {
  ScratchCarver carver(workspace);
  for (size_t i = 0; i < jobs_.size(); ++i) Expand(*jobs_[i].job, members_[i], carver);
  JoinRouters(choose);
  Interleave(choose);
  uint64_t scratch_bytes = 0;
  for (Instruction& instruction : program_) {
    const auto& [member, action] = instruction.shares[0];
    if (action.kind != Action::Kind::kStep || members_[member].steps[action.index].empty())
      continue;
    const auto find_kernel = [&](ExpertdOp op, const void* args) {
      if (instruction.shares.size() == 1) return choose(op, args);
      return device.ChooseMergedKernel(*static_cast<const ExpertdFusedMoeArgs*>(args),
                                       instruction.merge_class);
    };
    EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice, WithArguments(instruction, find_kernel));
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

const ExpertdTensor* Batch::RoutedIds(size_t member, const ops::Step& step) const {
  const ops::FusedMoeCall* const call = AsExperts(step);
  if (call == nullptr || call->args.experts != jobs_[member].job->demand().experts.handle)
    return nullptr;
  return &call->segment.topk_ids;
}

void Batch::StartSampling(Sampling sampling) {
  sample_weight_ = sampling.weight;
  const uint64_t share = kSampleBytes / std::bit_ceil(members_.size());
  for (size_t i = 0; i < members_.size(); ++i) {
    uint64_t bytes = 0;
    for (const ops::Step& step : members_[i].steps) {
      if (const ExpertdTensor* const ids = RoutedIds(i, step)) bytes += IdSampler::Bytes(*ids);
    }
    members_[i].sampler.Reset({sampling.memory + i * share, share}, bytes);
  }
}

void Batch::Attach(ExpertdStatusRecord* records) {
  for (Member& member : members_) {
    member.records = records;
    for (ops::Step& step : member.steps) step.set_status(records++);
  }
}

void Batch::ResetRecords(Job& job, std::span<ExpertdStatusRecord> records) {
  const Gate* const gate = job.gate();
  for (ExpertdStatusRecord& record : records) {
    ops::ResetStatus(record);
    if (gate != nullptr) record.failure_flag = reinterpret_cast<uint64_t>(gate->failure_flag);
  }
}

void Batch::ResetRecords() {
  for (size_t i = 0; i < members_.size(); ++i) {
    ResetRecords(*jobs_[i].job, {members_[i].records, members_[i].steps.size()});
  }
}

void Batch::Launch(Stream& stream, Sampling sampling) {
  if (sampling.memory != nullptr) StartSampling(sampling);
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
      Member& member = members_[share.member];
      member.status = status;
      if (!status.ok()) {
        if (const Gate* const gate = jobs_[share.member].job->gate())
          std::atomic_ref(*gate->failure_flag) = 1;
      } else if (sampling.memory != nullptr && instruction.kernel != nullptr) {
        if (const auto* const ids = RoutedIds(share.member, member.steps[share.action.index]))
          member.sampler.Copy(stream, *ids);
      }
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
    if (outcome.status.ok()) ids = member.sampler.Read();
    outcome.experts = {ids, sample_weight_ * member.sampler.stride()};
    jobs_[i].job->Complete(outcome);
  }
  jobs_.clear();
}

}  // namespace expertd::service
