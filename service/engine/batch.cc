#include "service/engine/batch.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/layer/router.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/device/staging.h"

namespace expertd::service {
namespace {

const ops::FusedMoeCall* ExpertsOf(const Stage& stage) {
  return stage.step() == nullptr ? nullptr : stage.step()->experts();
}

bool CanShareLaunch(const ops::FusedMoeCall& a, const ops::FusedMoeCall& b) {
  return a.args.experts == b.args.experts && a.args.first_expert == b.args.first_expert &&
         a.args.global_experts == b.args.global_experts &&
         a.args.weight_on_input == b.args.weight_on_input &&
         a.segment.topk_ids.shape[1] == b.segment.topk_ids.shape[1];
}

// Each enqueues a stage that has no kernel.

absl::Status EnqueueWork(Stream& stream, const CopyIn& copy) {
  for (const StagedTensor& tensor : copy.tensors) {
    if (tensor.start == StagedTensor::Start::kContents) {
      EXPERTD_RETURN_IF_ERROR(CopyTensor(stream, *tensor.view, tensor.host));
    } else if (tensor.start == StagedTensor::Start::kZeros) {
      EXPERTD_RETURN_IF_ERROR(stream.Fill(tensor.view->data, 0, LayOutCopy(tensor.host).bytes));
    }
  }
  return absl::OkStatus();
}

absl::Status EnqueueWork(Stream& stream, const CopyOut& copy) {
  for (const StagedTensor& tensor : copy.tensors) {
    if (tensor.output) EXPERTD_RETURN_IF_ERROR(CopyTensor(stream, tensor.host, *tensor.view));
  }
  return absl::OkStatus();
}

// A step without tokens may still have outputs to fill.
absl::Status EnqueueWork(Stream& stream, ops::Step& step) {
  for (const ops::Operand& operand : step.operands()) {
    if (!operand.output || operand.partial) continue;
    const ExpertdTensor& tensor = *operand.tensor;
    EXPERTD_RETURN_IF_ERROR(stream.Fill(tensor.data, operand.empty_fill,
                                        ops::ElementCount(tensor) * ElementBytes(tensor.dtype)));
  }
  return absl::OkStatus();
}

// A report to one of the records then also sets the job's failure flag.
void ResetRecordsOf(Job& job, std::span<ExpertdStatusRecord> records) {
  const CompletionFlag* const completion_flag = job.completion_flag();
  for (ExpertdStatusRecord& record : records) {
    ops::ResetStatus(record);
    if (completion_flag != nullptr)
      record.failure_flag = reinterpret_cast<uint64_t>(completion_flag->failure_flag);
  }
}

}  // namespace

absl::Status Batch::Pin() {
  constexpr uint64_t kBytes = RoundUp(sizeof(Pinned), 64 << 10);  // Whole pages, at any page size.
  EXPERTD_ASSIGN_OR_RETURN(pages_, AllocateHostPages("status records", kBytes));
  EXPERTD_ASSIGN_OR_RETURN(pinning_, device_.Pin(pages_.get(), kBytes));
  pinned_ = reinterpret_cast<Pinned*>(pages_.get());
  ops::ResetStatus(pinned_->unread);
  return absl::OkStatus();
}

void Batch::Reset(const Jobs& jobs) {
  jobs_ = jobs;
  members_.resize(jobs.size());
}

void Batch::Expand(const Job& job, Member& member, BumpAllocator& allocator) {
  member.stages.clear();
  member.placed = 0;
  member.kernels.clear();
  member.sampler.Reset();
  member.status = absl::OkStatus();
  for (const Part* const part : job.parts()) {
    const absl::Span<const StagedTensor> staged = part->staged();
    for (const StagedTensor& tensor : staged) {
      const StagedLayout layout = LayOutCopy(tensor.host);
      *tensor.view = layout.view;
      tensor.view->data = allocator.Take<char>(layout.bytes);
    }
    if (!staged.empty()) member.stages.push_back({CopyIn{staged}});
    part->AppendStages(allocator, member.stages);
    if (!staged.empty()) member.stages.push_back({CopyOut{staged}});
  }
}

const ops::Step* Batch::NextExperts(const Member& member) {
  if (member.placed == member.stages.size()) return nullptr;
  const Stage& stage = member.stages[member.placed];
  return ExpertsOf(stage) == nullptr || stage.step()->empty() ? nullptr : stage.step();
}

const ExpertdKernel* Batch::NextRouter(const Member& member) {
  if (member.placed + 2 > member.stages.size()) return nullptr;
  const ops::Step* const step = member.stages[member.placed].step();
  const ops::Step* const next = member.stages[member.placed + 1].step();
  const auto router = step && next ? layer::AsRouter(*step, *next) : std::nullopt;
  if (!router) return nullptr;
  const absl::StatusOr<KernelChoice> choice = device_.ChooseKernel(EXPERTD_OP_ROUTER, &*router);
  return choice.ok() ? choice->kernel : nullptr;
}

// Of the kernel that the call has alone. 0 also if none takes the call, which then fails alone.
uint8_t Batch::MergeClass(size_t member, const ops::Step& step) {
  // The job's cost has it for the routed experts, unless the job runs them in several launches.
  const JobCost& cost = jobs_[member].job->cost();
  if (step.experts()->args.experts == cost.experts.handle && step.tokens() == cost.tokens)
    return cost.experts.merge_class;
  const absl::StatusOr<KernelChoice> alone = device_.ChooseKernel(step);
  return alone.ok() ? alone->kernel->merge_class : 0;
}

// Each round runs every member up to its next Router, and then launches those.
void Batch::PlaceUpToExperts() {
  while (true) {
    Instruction routers = {.routes = true};
    for (size_t i = 0; i < members_.size(); ++i) {
      Member& member = members_[i];
      while (member.placed < member.stages.size() && !NextExperts(member)) {
        const ExpertdKernel* const router = NextRouter(member);
        if (router == nullptr) {
          program_.emplace_back().shares.push_back({i, member.placed++});
          continue;
        }
        if (routers.shares.empty() || routers.kernel == router) {
          routers.kernel = router;
          routers.shares.push_back({i, std::exchange(member.placed, member.placed + 2)});
        }
        break;
      }
    }
    if (routers.shares.empty()) return;
    program_.push_back(std::move(routers));
  }
}

// Each round runs every member up to its next FusedMoe, and then launches one of those.
void Batch::Interleave() {
  program_.clear();
  const auto experts_ahead = [](const Member& member) {
    return std::count_if(member.stages.begin() + member.placed, member.stages.end(),
                         [](const Stage& stage) { return ExpertsOf(stage) != nullptr; });
  };
  while (true) {
    PlaceUpToExperts();
    // Shared experts come first, so a job that skips them waits at the routed ones.
    const auto leader = std::ranges::max_element(members_, {}, experts_ahead);
    const ops::Step* const experts = NextExperts(*leader);
    if (experts == nullptr) return;
    Instruction& launch = program_.emplace_back();
    if (members_.size() > 1) launch.merge_class = MergeClass(leader - members_.begin(), *experts);
    for (size_t i = 0; i < members_.size(); ++i) {
      const ops::Step* const own = NextExperts(members_[i]);
      if (own == experts || (launch.merge_class != 0 && own != nullptr &&
                             CanShareLaunch(*own->experts(), *experts->experts()) &&
                             MergeClass(i, *own) == launch.merge_class)) {
        launch.shares.push_back({i, members_[i].placed++});
      }
    }
  }
}

// Calls `use` with the op and the argument struct of an instruction of steps.
template <typename Use>
auto Batch::WithArguments(const Instruction& instruction, Use use) {
  const Stage& first = StageOf(instruction.shares[0]);
  if (instruction.routes) {
    ExpertdRouterArgs routers[EXPERTD_MAX_SEGMENTS];
    for (size_t i = 0; i < instruction.shares.size(); ++i) {
      const Stage* const stages = &StageOf(instruction.shares[i]);
      routers[i] = layer::RouterOf(*stages[0].step(), *stages[1].step());
      if (i > 0) routers[i - 1].next = &routers[i];
    }
    return use(EXPERTD_OP_ROUTER, routers);
  }
  if (instruction.shares.size() == 1) return use(first.step()->op(), first.step()->args());
  const ExpertdMoeSegment* segments[EXPERTD_MAX_SEGMENTS];
  ExpertdFusedMoeArgs merged = ExpertsOf(first)->args;
  merged.segments = segments;
  merged.segment_count = 0;
  for (const Instruction::Share& share : instruction.shares) {
    segments[merged.segment_count++] = &ExpertsOf(StageOf(share))->segment;
  }
  return use(EXPERTD_OP_FUSED_MOE, &merged);
}

absl::StatusOr<uint64_t> Batch::LayOut(char* workspace) {
  BumpAllocator allocator(workspace);
  for (size_t i = 0; i < jobs_.size(); ++i) Expand(*jobs_[i].job, members_[i], allocator);
  if (stage_count() > kMaxStages) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a launch has at most ", kMaxStages, " stages"));
  }
  for (ExpertdStatusRecord* record = pinned_->records; Member & member : members_) {
    member.records = record;
    for (Stage& stage : member.stages) {
      if (ops::Step* const step = stage.step()) step->set_status(record);
      ++record;
    }
  }

  Interleave();
  uint64_t scratch_bytes = 0;
  for (Instruction& instruction : program_) {
    const ops::Step* const step = StageOf(instruction.shares[0]).step();
    if (step == nullptr || step->empty()) continue;
    const auto find_kernel = [&](ExpertdOp op, const void* args) {
      if (instruction.shares.size() == 1 || instruction.routes)
        return device_.ChooseKernel(op, args, step->rounding());
      return device_.ChooseMergedKernel(op, args, instruction.merge_class);
    };
    EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice, WithArguments(instruction, find_kernel));
    instruction.kernel = choice.kernel;
    for (const Instruction::Share& share : instruction.shares) {
      const char* const label = StageOf(share).reported_as;
      members_[share.member].kernels.push_back(label == nullptr ? choice.kernel->name : label);
    }
    scratch_bytes = std::max(scratch_bytes, choice.scratch_bytes);
  }
  scratch_ = allocator.Take<char>(scratch_bytes);
  return allocator.bytes();
}

absl::Status Batch::FitPeers(Workspaces& workspaces) {
  for (auto& [gpu, peer] : peers_) peer.used = false;
  for (const Member& member : members_) {
    for (const Stage& stage : member.stages) {
      for (const auto [gpu, bytes] : stage.peers) {
        if (!peers_.contains(gpu)) {
          EXPERTD_ASSIGN_OR_RETURN(Stream stream, gpu->CreateStream());
          peers_.emplace(gpu, Peer{std::move(stream)});
        }
        Workspace& workspace = workspaces.On(*gpu);
        EXPERTD_RETURN_IF_ERROR(workspace.Fit(bytes));
        Peer& peer = peers_.at(gpu);
        peer.used = true;
        peer.memory = workspace.data();
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Batch::CheckPeers() {
  for (auto& [gpu, peer] : peers_) {
    if (!peer.used) continue;
    const absl::StatusOr<uint64_t> token = peer.stream.Record();
    const absl::Status status = token.ok() ? peer.stream.Wait(*token, {}).status() : token.status();
    if (!status.ok())
      return {status.code(), absl::StrCat("its peer ", gpu->name(), ": ", status.message())};
  }
  return absl::OkStatus();
}

size_t Batch::stage_count() const {
  size_t count = 0;
  for (const Member& member : members_) count += member.stages.size();
  return count;
}

absl::Status Batch::Enqueue(Stream& stream, const Instruction& instruction,
                            const std::function<absl::Status()>& pause) {
  Stage& stage = StageOf(instruction.shares[0]);
  if (instruction.kernel == nullptr)
    return std::visit([&](auto& work) { return EnqueueWork(stream, work); }, stage.work);
  if (stage.launch) {
    std::vector<KernelLaunch::Peer> peers;
    for (const Stage::Peer& used : stage.peers) {
      Peer& peer = peers_.at(used.gpu);
      peers.push_back({&peer.stream, peer.memory});
    }
    return stage.launch({stream, *instruction.kernel, scratch_, pause, peers, &pinned_->unread},
                        *stage.step());
  }
  return WithArguments(instruction, [&](ExpertdOp, const void* args) {
    return stream.Launch(*instruction.kernel, args, scratch_);
  });
}

const ExpertdTensor* Batch::RoutedIds(size_t member, const Stage& stage) const {
  const ops::FusedMoeCall* const call = ExpertsOf(stage);
  if (call == nullptr || call->args.experts != jobs_[member].job->cost().experts.handle)
    return nullptr;
  return &call->segment.topk_ids;
}

void Batch::StartSampling() {
  const uint64_t share = sizeof pinned_->samples / std::bit_ceil(members_.size());
  for (size_t i = 0; i < members_.size(); ++i) {
    uint64_t bytes = 0;
    for (const Stage& stage : members_[i].stages) {
      if (const ExpertdTensor* const ids = RoutedIds(i, stage)) bytes += IdSampler::Bytes(*ids);
    }
    members_[i].sampler.Reset({pinned_->samples + i * share, share}, bytes);
  }
}

void Batch::ResetRecords(size_t stages) {
  ResetRecordsOf(*jobs_[0].job, {pinned_->records, stages});
}

void Batch::Launch(Stream& stream, double sample_weight,
                   const std::function<absl::Status()>& pause) {
  for (size_t i = 0; i < members_.size(); ++i) {
    ResetRecordsOf(*jobs_[i].job, {members_[i].records, members_[i].stages.size()});
  }
  sample_weight_ = sample_weight;
  if (sample_weight > 0) StartSampling();
  for (Instruction& instruction : program_) {
    // What a failed job has not copied in is another client's data, so it goes no further.
    auto& shares = instruction.shares;
    shares.erase(
        std::remove_if(shares.begin(), shares.end(),
                       [&](const auto& share) { return !members_[share.member].status.ok(); }),
        shares.end());
    if (shares.empty()) continue;
    absl::Status status = pause ? pause() : absl::OkStatus();
    if (status.ok()) status = Enqueue(stream, instruction, pause);
    for (const Instruction::Share& share : shares) {
      Member& member = members_[share.member];
      member.status = status;
      if (!status.ok()) {
        if (const CompletionFlag* const completion_flag =
                jobs_[share.member].job->completion_flag())
          std::atomic_ref(*completion_flag->failure_flag) = 1;
      } else if (sample_weight > 0) {
        if (const ExpertdTensor* const ids = RoutedIds(share.member, StageOf(share)))
          member.sampler.Copy(stream, *ids);
      }
    }
  }
}

absl::Status Batch::Repeat(Stream& stream) {
  for (const Member& member : members_) EXPERTD_RETURN_IF_ERROR(member.status);
  for (const Instruction& instruction : program_)
    EXPERTD_RETURN_IF_ERROR(Enqueue(stream, instruction));
  return absl::OkStatus();
}

void Batch::Complete(const absl::Status& failure, Clock::time_point began,
                     Clock::time_point ended) {
  for (size_t i = 0; i < jobs_.size(); ++i) {
    const Member& member = members_[i];
    Outcome outcome = {.status = failure.ok() ? member.status : failure,
                       .kernels = member.kernels,
                       .batch_jobs = std::ssize(jobs_),
                       .queued = began - jobs_[i].arrived,
                       .on_device = ended - began};
    for (size_t stage = 0; stage < member.stages.size() && outcome.status.ok(); ++stage) {
      if (const ops::Step* const step = member.stages[stage].step())
        outcome.status = ops::ToStatus(member.records[stage], *step);
    }
    std::vector<int64_t> ids;
    if (outcome.status.ok()) ids = member.sampler.Read();
    outcome.experts = {ids, sample_weight_ * member.sampler.stride()};
    jobs_[i].job->Complete(outcome);
  }
  jobs_.clear();
}

}  // namespace expertd::service
