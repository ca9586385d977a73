// Runs problems on a module, through the daemon's wrapper of it and nothing else.

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/backend.h"
#include "conformance/table.h"
#include "kernels/abi/base/image.h"
#include "kernels/abi/ops/router.h"
#include "kernels/ops/status_record.h"
#include "service/base/status.h"
#include "service/device/device.h"

namespace expertd::conformance {
namespace {

constexpr uint64_t kGuardBytes = 4096;

// What scratch holds before each run. The first is NaN, or -1.
constexpr uint8_t kScratchPoisons[] = {0xff, 0x7b, 0x00};

struct alignas(4096) StatusPage {
  ExpertdStatusRecord records[4096 / sizeof(ExpertdStatusRecord)];
};

// Steps that share a launch: FusedMoe's segments, or else just one.
class Launch {
 public:
  explicit Launch(absl::Span<const ops::Step> steps) : steps_(steps) {
    if (op() != EXPERTD_OP_FUSED_MOE) return;
    for (const ops::Step& step : steps) {
      segments_.push_back(&std::get<ops::FusedMoeCall>(step.arguments()).segment);
    }
    merged_ = std::get<ops::FusedMoeCall>(steps[0].arguments()).args;
    merged_.segments = segments_.data();
    merged_.segment_count = std::ssize(segments_);
  }
  Launch(Launch&&) = default;

  ExpertdOp op() const { return steps_[0].op(); }
  const void* args() const { return segments_.empty() ? steps_[0].args() : &merged_; }
  bool empty() const { return std::ranges::all_of(steps_, &ops::Step::empty); }

 private:
  absl::Span<const ops::Step> steps_;
  std::vector<const ExpertdMoeSegment*> segments_;
  ExpertdFusedMoeArgs merged_ = {};
};

// A problem on a device.
struct Placement {
  service::Buffer memory;
  service::Buffer temporaries;
  service::Buffer images, image_numbers;  // If the routed experts are placed.
  std::optional<service::Experts> routed;
  std::optional<service::Experts> shared;
  std::vector<ops::Step> steps;
  std::vector<Launch> launches;  // Those with tokens.
};

// The same problem on a stream of its own, which is waited for when this goes.
struct Rival {
  static constexpr int kLaunches = 8;

  Placement placement;
  service::Buffer scratch;
  std::optional<service::Stream> stream;
};

class Direct : public Backend {
 public:
  Direct(std::unique_ptr<service::Device> device, service::Stream stream,
         const DirectOptions& options)
      : device_(std::move(device)),
        stream_(std::move(stream)),
        all_ops_(options.all_ops),
        as_cached_(options.as_cached) {}

  absl::Status Pin() {
    EXPERTD_ASSIGN_OR_RETURN(pinning_, device_->Pin(page_.get(), sizeof(StatusPage)));
    return absl::OkStatus();
  }

  absl::Status Run(const Comparator& comparator) override {
    const Problem& problem = comparator.problem();
    const bool indexer = !problem.layer && problem.steps[0].op() > EXPERTD_OP_MOE_SUM;
    if ((!all_ops_ || indexer) && !Offers(problem))
      return absl::CancelledError("this module lacks the op");
    if (as_cached_ && (!problem.routed || problem.routed->spec.dtype == EXPERTD_F32))
      return absl::CancelledError("only experts with 16-bit activations are cached");
    if (problem.routed && problem.routed->spec.dtype == EXPERTD_F32 && !device_->is_host()) {
      return absl::IsUnimplemented(device_->CreateExperts(problem.routed->spec).status())
                 ? absl::CancelledError("only a CPU takes f32 experts")
                 : absl::InternalError("f32 experts were not refused");
    }
    Placement placement;
    EXPERTD_RETURN_IF_ERROR(Place(problem, placement));
    absl::Status verdict;
    reached_.clear();
    std::map<int, std::pair<const ExpertdKernel*, Image>> first_of_class;
    for (const ExpertdKernel* kernel : Candidates(problem, placement)) {
      std::optional<Image> image;
      const auto attempt = [&](int run) {
        absl::StatusOr<Outcome> outcome = Execute(problem, placement, kernel, run);
        if (outcome.ok() && !image && Merges(problem, kernel)) image = outcome->image;
        return outcome;
      };
      absl::Status status = CheckScratch(problem, placement, kernel);
      std::vector<Rival> rivals(problem.rivals);
      for (Rival& rival : rivals) status.Update(StartRival(problem, kernel, rival));
      if (status.ok()) status = comparator.Try(attempt);
      if (status.ok() && image) {
        const auto& [first, bits] =
            first_of_class.try_emplace(kernel->merge_class, kernel, *image).first->second;
        status = *image == bits
                     ? CheckApart(problem, placement, *kernel, bits)
                     : absl::InternalError(absl::StrCat("its bits are not those of ", first->name,
                                                        ", which has the same merge class"));
      }
      verdict.Update(kernel == nullptr ? status : About(kernel->name, status));
    }
    verdict.Update(CheckReached(problem));
    return verdict;
  }

 private:
  static bool Merges(const Problem& problem, const ExpertdKernel* kernel) {
    return problem.routed && problem.error.empty() && kernel != nullptr && kernel->merge_class != 0;
  }

  // Runs merged calls one by one, each on the first kernel of the class that accepts it.
  absl::Status CheckApart(const Problem& problem, Placement& placement,
                          const ExpertdKernel& merging, const Image& merged) {
    if (!problem.merged()) return absl::OkStatus();
    Image image = problem.memory.Snapshot();
    EXPERTD_RETURN_IF_ERROR(stream_.Copy(placement.memory.data(), image.data(), image.size()));
    for (const ops::Step& step : placement.steps) {
      if (step.empty()) continue;
      const auto& args = std::get<ops::FusedMoeCall>(step.arguments()).args;
      EXPERTD_RETURN_IF_ERROR(
          LaunchGuarded(device_->ChooseMergedKernel(step.op(), &args, merging.merge_class)
                            .value_or(service::KernelChoice{
                                &merging, merging.scratch_bytes(device_->handle(), &args)}),
                        &args, kScratchPoisons[0]));
    }
    EXPERTD_RETURN_IF_ERROR(stream_.Copy(image.data(), placement.memory.data(), image.size()));
    EXPERTD_RETURN_IF_ERROR(stream_.Synchronize());
    return image == merged ? absl::OkStatus()
                           : absl::InternalError("calls have other bits merged than alone");
  }

  // Notes the op's kernels that the device never runs, which no case can be asked to reach.
  void Excuse(ExpertdOp op, const void* args) {
    ExpertdError reason;
    for (auto* next = device_->module().kernels(op); *next != nullptr; ++next) {
      if ((*next)->supports(device_->handle(), args, &reason) == EXPERTD_UNAVAILABLE)
        reached_.insert(*next);
    }
  }

  absl::Status CheckReached(const Problem& problem) const {
    for (int op = 0; op <= EXPERTD_OP_ROUTER; ++op) {
      for (auto* next = device_->module().kernels(static_cast<ExpertdOp>(op)); *next; ++next) {
        const auto names_it = [&](const std::string& each) { return Matches(each, (*next)->name); };
        if (!reached_.contains(*next) && std::ranges::any_of(problem.kernels, names_it))
          return absl::InternalError(absl::StrCat("the case did not reach ", (*next)->name));
      }
    }
    return absl::OkStatus();
  }

  bool Offers(const Problem& problem) const {
    const auto has = [&](ExpertdOp op) { return *device_->module().kernels(op) != nullptr; };
    if (problem.layer) return has(EXPERTD_OP_PROJECT) && has(EXPERTD_OP_FUSED_MOE);
    return std::ranges::all_of(problem.steps, has, &ops::Step::op);
  }

  absl::Status Store(const std::optional<Weights>& weights, std::optional<service::Experts>& to) {
    if (!weights) return absl::OkStatus();
    EXPERTD_ASSIGN_OR_RETURN(to, device_->CreateExperts(weights->spec));
    for (int64_t e = 0; e < weights->spec.experts; ++e) {
      EXPERTD_RETURN_IF_ERROR(to->Store(e, weights->Source(e)));
    }
    return absl::OkStatus();
  }

  // As in the slots of a cache: in reverse order, and with a gap after each.
  absl::Status StoreAsCached(const Weights& weights, Placement& placement) {
    const int32_t count = weights.spec.experts;
    EXPERTD_ASSIGN_OR_RETURN(placement.images,
                             device_->Allocate(2 * ImageBytes(weights.spec) * count));
    EXPERTD_RETURN_IF_ERROR(stream_.Fill(placement.images.data(), 0xff, placement.images.bytes()));
    std::vector<int32_t> numbers(count);
    for (int32_t e = 0; e < count; ++e) numbers[e] = 2 * (count - 1 - e);
    EXPERTD_ASSIGN_OR_RETURN(placement.image_numbers, device_->Allocate(sizeof(int32_t) * count));
    EXPERTD_RETURN_IF_ERROR(
        stream_.Copy(placement.image_numbers.data(), numbers.data(), sizeof(int32_t) * count));
    EXPERTD_RETURN_IF_ERROR(stream_.Synchronize());
    ExpertdExpertsSpec slots = weights.spec;
    slots.experts *= 2;
    EXPERTD_ASSIGN_OR_RETURN(service::Experts all,
                             device_->PlaceExperts(slots, placement.images.data()));
    for (int32_t e = 0; e < count; ++e)
      EXPERTD_RETURN_IF_ERROR(all.Store(numbers[e], weights.Source(e)));
    EXPERTD_ASSIGN_OR_RETURN(placement.routed,
                             device_->PlaceExperts(weights.spec, placement.images.data()));
    return absl::OkStatus();
  }

  absl::Status Compose(const LayerCall& call, Placement& placement) {
    ops::Layer layer = call.layer;
    layer.routed.handle = placement.routed->handle();
    if (placement.shared) layer.shared.handle = placement.shared->handle();
    BumpAllocator counter(nullptr);
    ops::LayerSteps(layer, call.args, counter);
    EXPERTD_ASSIGN_OR_RETURN(placement.temporaries,
                             device_->Allocate(counter.bytes() + kGuardBytes));
    BumpAllocator allocator(placement.temporaries.data());
    placement.steps = ops::LayerSteps(layer, call.args, allocator);
    return absl::OkStatus();
  }

  absl::Status Place(const Problem& problem, Placement& placement) {
    EXPERTD_ASSIGN_OR_RETURN(placement.memory, device_->Allocate(problem.memory.bytes()));
    EXPERTD_RETURN_IF_ERROR(as_cached_ && problem.routed ? StoreAsCached(*problem.routed, placement)
                                                         : Store(problem.routed, placement.routed));
    EXPERTD_RETURN_IF_ERROR(Store(problem.shared, placement.shared));
    if (problem.layer) EXPERTD_RETURN_IF_ERROR(Compose(*problem.layer, placement));
    std::vector<ops::Step>& steps = placement.steps;
    for (const ops::Step& step : problem.steps) {
      ops::Step::Arguments arguments = step.arguments();
      if (auto* call = std::get_if<ops::FusedMoeCall>(&arguments)) {
        call->args.experts = placement.routed->handle();
        if (as_cached_)
          call->args.images =
              ops::DenseView(placement.image_numbers.data(), EXPERTD_I32, {call->spec.experts});
      }
      steps.emplace_back(arguments);
    }
    for (size_t i = 0; i < steps.size(); ++i) {
      for (const ops::Operand& operand : steps[i].operands()) {
        *operand.tensor = problem.memory.Rebase(*operand.tensor, placement.memory.data());
      }
      steps[i].set_status(&page_->records[i]);
      EXPERTD_RETURN_IF_ERROR(ops::Check(steps[i]));
    }
    const size_t count = !problem.layer && problem.routed ? steps.size() : 1;
    for (size_t i = 0; i < steps.size(); i += count) {
      Launch launch({&steps[i], count});
      if (!launch.empty()) placement.launches.push_back(std::move(launch));
    }
    return absl::OkStatus();
  }

  bool Accepts(const ExpertdKernel& kernel, const Launch& launch) const {
    ExpertdError reason;
    return kernel.supports(device_->handle(), launch.args(), &reason) == EXPERTD_OK;
  }

  // The kernels to prefer in turn. Null takes each launch's first choice, as a daemon does.
  std::vector<const ExpertdKernel*> Candidates(const Problem& problem,
                                               const Placement& placement) const {
    const auto mixed =
        std::ranges::adjacent_find(placement.launches, std::not_equal_to(), &Launch::op);
    if (mixed != placement.launches.end() || problem.layer || placement.launches.empty())
      return {nullptr};
    std::vector<const ExpertdKernel*> kernels;
    for (auto* next = device_->module().kernels(placement.launches[0].op()); *next; ++next) {
      const auto accepted = [&](const Launch& launch) { return Accepts(**next, launch); };
      if (std::ranges::any_of(placement.launches, accepted)) kernels.push_back(*next);
    }
    if (kernels.empty()) return {nullptr};
    return kernels;
  }

  absl::StatusOr<service::KernelChoice> Choose(const Launch& launch, const ExpertdKernel* kernel) {
    if (kernel == nullptr || !Accepts(*kernel, launch)) {
      return device_->ChooseKernel(launch.op(), launch.args());
    }
    return service::KernelChoice{kernel, kernel->scratch_bytes(device_->handle(), launch.args())};
  }

  absl::Status CheckScratch(const Problem& problem, const Placement& placement,
                            const ExpertdKernel* kernel) {
    if (placement.launches.empty()) return absl::OkStatus();
    EXPERTD_ASSIGN_OR_RETURN(const service::KernelChoice choice,
                             Choose(placement.launches[0], kernel));
    if (choice.scratch_bytes <= problem.scratch_limit) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("it asks for ", choice.scratch_bytes,
                                            " bytes of scratch, but may have ",
                                            problem.scratch_limit));
  }

  absl::Status StartRival(const Problem& problem, const ExpertdKernel* kernel, Rival& rival) {
    EXPERTD_RETURN_IF_ERROR(Place(problem, rival.placement));
    const Launch& launch = rival.placement.launches[0];
    EXPERTD_ASSIGN_OR_RETURN(const service::KernelChoice choice, Choose(launch, kernel));
    EXPERTD_ASSIGN_OR_RETURN(rival.scratch, device_->Allocate(choice.scratch_bytes + kGuardBytes));
    EXPERTD_ASSIGN_OR_RETURN(rival.stream, device_->CreateStream());
    const Image image = problem.memory.Snapshot();
    EXPERTD_RETURN_IF_ERROR(
        rival.stream->Copy(rival.placement.memory.data(), image.data(), image.size()));
    EXPERTD_RETURN_IF_ERROR(rival.stream->Synchronize());
    for (int i = 0; i < Rival::kLaunches; ++i) {
      EXPERTD_RETURN_IF_ERROR(
          rival.stream->Launch(*choice.kernel, launch.args(), rival.scratch.data()));
    }
    return absl::OkStatus();
  }

  absl::Status LaunchGuarded(const service::KernelChoice& choice, const void* args,
                             uint8_t poison) {
    const uint64_t bytes = choice.scratch_bytes;
    if (scratch_.bytes() < bytes + kGuardBytes) {
      EXPERTD_ASSIGN_OR_RETURN(scratch_, device_->Allocate(bytes + kGuardBytes));
    }
    std::vector<uint8_t> guard(kGuardBytes);
    EXPERTD_RETURN_IF_ERROR(stream_.Fill(scratch_.data(), poison, bytes + kGuardBytes));
    EXPERTD_RETURN_IF_ERROR(stream_.Launch(*choice.kernel, args, scratch_.data()));
    EXPERTD_RETURN_IF_ERROR(stream_.Copy(guard.data(), scratch_.data() + bytes, kGuardBytes));
    EXPERTD_RETURN_IF_ERROR(stream_.Synchronize());
    if (guard == std::vector<uint8_t>(kGuardBytes, poison)) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("it wrote past its ", bytes, " bytes of scratch"));
  }

  // What a caller does in place of a launch.
  absl::Status FillEmptyOutputs(ops::Step& step) {
    for (const ops::Operand& operand : step.operands()) {
      const uint64_t bytes =
          ops::ElementCount(*operand.tensor) * ElementBytes(operand.tensor->dtype);
      if (operand.output && !operand.partial && bytes > 0)
        EXPERTD_RETURN_IF_ERROR(stream_.Fill(operand.tensor->data, operand.empty_fill, bytes));
    }
    return absl::OkStatus();
  }

  // Runs the first two launches as one Router, if they are a layer's and the device can.
  absl::StatusOr<bool> LaunchRouter(absl::Span<const Launch> launches) {
    if (launches.size() < 2 || launches[0].op() != EXPERTD_OP_PROJECT ||
        launches[1].op() != EXPERTD_OP_ROUTE)
      return false;
    const ExpertdRouterArgs args = {static_cast<const ExpertdProjectArgs*>(launches[0].args()),
                                    static_cast<const ExpertdRouteArgs*>(launches[1].args())};
    const auto choice = device_->ChooseKernel(EXPERTD_OP_ROUTER, &args);
    Excuse(EXPERTD_OP_ROUTER, &args);
    if (!choice.ok()) return false;
    reached_.insert(choice->kernel);
    EXPERTD_ASSIGN_OR_RETURN(const service::Buffer scratch,
                             device_->Allocate(choice->scratch_bytes + kGuardBytes));
    EXPERTD_RETURN_IF_ERROR(stream_.Launch(*choice->kernel, &args, scratch.data()));
    EXPERTD_RETURN_IF_ERROR(stream_.Synchronize());
    return true;
  }

  // Odd runs try the Router, so its bits are held to those of the two ops.
  absl::Status Enqueue(Placement& placement, const ExpertdKernel* kernel, int run, Image& image) {
    const uint8_t poison = kScratchPoisons[run % std::size(kScratchPoisons)];
    EXPERTD_RETURN_IF_ERROR(stream_.Copy(placement.memory.data(), image.data(), image.size()));
    if (const service::Buffer& temporaries = placement.temporaries; temporaries.bytes() > 0) {
      EXPERTD_RETURN_IF_ERROR(stream_.Fill(temporaries.data(), poison, temporaries.bytes()));
    }
    for (ops::Step& step : placement.steps) {
      if (step.empty()) EXPERTD_RETURN_IF_ERROR(FillEmptyOutputs(step));
    }
    absl::Span<const Launch> launches = placement.launches;
    if (run % 2 == 1) {
      EXPERTD_ASSIGN_OR_RETURN(const bool routed, LaunchRouter(launches));
      if (routed) launches.remove_prefix(2);
    }
    for (const Launch& launch : launches) {
      EXPERTD_ASSIGN_OR_RETURN(const service::KernelChoice choice, Choose(launch, kernel));
      EXPERTD_RETURN_IF_ERROR(LaunchGuarded(choice, launch.args(), poison));
      reached_.insert(choice.kernel);
      Excuse(launch.op(), launch.args());
    }
    return stream_.Copy(image.data(), placement.memory.data(), image.size());
  }

  absl::StatusOr<Outcome> Execute(const Problem& problem, Placement& placement,
                                  const ExpertdKernel* kernel, int run) {
    Outcome outcome = {problem.memory.Snapshot()};
    for (ExpertdStatusRecord& record : page_->records) ops::ResetStatus(record);
    absl::Status status = Enqueue(placement, kernel, run, outcome.image);
    status.Update(stream_.Synchronize());
    EXPERTD_RETURN_IF_ERROR(status);
    for (const Launch& launch : placement.launches) {
      EXPERTD_ASSIGN_OR_RETURN(const service::KernelChoice choice, Choose(launch, kernel));
      outcome.quantising = std::max(
          outcome.quantising, static_cast<ExpertdQuantising>(choice.kernel->quantises_activations));
    }
    outcome.statuses.resize(problem.layer ? 1 : placement.steps.size());
    for (size_t i = 0; i < placement.steps.size(); ++i) {
      outcome.statuses[problem.layer ? 0 : i].Update(
          ops::ToStatus(page_->records[i], placement.steps[i]));
    }
    return outcome;
  }

  std::unique_ptr<service::Device> device_;
  std::unique_ptr<StatusPage> page_ = std::make_unique<StatusPage>();
  service::Pinning pinning_;
  service::Buffer scratch_;
  service::Stream stream_;
  const bool all_ops_, as_cached_;
  std::set<const ExpertdKernel*> reached_;  // By the present case, or excused.
};

// The environment variable's value if it is set, or else `value`.
std::string Overridden(const char* variable, const std::string& value) {
  const char* const set = std::getenv(variable);
  return set == nullptr ? value : set;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenDirect(const DirectOptions& options) {
  // Several threads, so that work is split even on a machine with one core.
  const auto open = [&](const std::string& directory, const std::string& max_isa) {
    const int threads = std::clamp<int>(std::thread::hardware_concurrency(), 2, 8);
    return service::Device::Open(directory, options.device, {threads, max_isa});
  };
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<service::Device> device,
                           open(options.module_directory, ""));
  const std::string directory = Overridden("EXPERTD_TEST_MODULE_DIR", options.module_directory);
  const std::string max_isa = Overridden("EXPERTD_TEST_ISA", options.max_isa);
  if (!max_isa.empty()) {
    const std::string own = device->info().isa;
    EXPERTD_ASSIGN_OR_RETURN(device, open(directory, max_isa));
    if (own == device->info().isa) {
      return absl::CancelledError(absl::StrCat("the device uses ", own, " without the cap too"));
    }
    if (max_isa != device->info().isa) {
      return absl::CancelledError(absl::StrCat("the device lacks ", max_isa));
    }
  }
  EXPERTD_ASSIGN_OR_RETURN(service::Stream stream, device->CreateStream());
  auto direct = std::make_unique<Direct>(std::move(device), std::move(stream), options);
  EXPERTD_RETURN_IF_ERROR(direct->Pin());
  return direct;
}

}  // namespace expertd::conformance
