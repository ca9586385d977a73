#include "kernels/gpu/common/self_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "kernels/abi/base/fp8.h"
#include "kernels/abi/base/half.h"
#include "kernels/abi/ops/fused_moe.h"
#include "kernels/abi/ops/indexer.h"
#include "kernels/gpu/common/transfer.h"

namespace expertd::gpu {
namespace {

// The two kernels multiply the same values, and differ only in the order of their sums.
constexpr double kExpertsBound = 5e-3, kLogitsBound = 1e-4;

ExpertdTensor Dense(void* data, ExpertdDType dtype, std::initializer_list<int64_t> shape) {
  ExpertdTensor tensor = {data, dtype, static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, tensor.shape);
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= tensor.shape[axis--]) {
    tensor.strides[axis] = stride;
  }
  return tensor;
}

// A small problem's memory, as an image on the host and a copy on the device.
class Trial {
 public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the check must repeat.
  Trial(ExpertdDevice* device, ExpertdError* error)
      : device_(device),
        error_(error),
        code_(ThisModule().allocate(device, 2 * kBytes, 0, &memory_, error)) {}
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() {
    if (code_ == EXPERTD_OK) ThisModule().release(device_, &memory_);
  }

  ExpertdCode code() const { return code_; }

  // On the device; element i is value(i).
  template <typename Value>
  ExpertdTensor Filled(ExpertdDType dtype, std::initializer_list<int64_t> shape, Value value) {
    const ExpertdTensor tensor = Dense(static_cast<char*>(memory_.data) + used_, dtype, shape);
    const int64_t count = tensor.shape[0] * tensor.strides[0], size = ElementBytes(dtype);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = Encode(dtype, value(i));
      std::memcpy(&image_[used_ + i * size], &bits, size);
    }
    used_ += RoundUp(count * size, 256);
    return tensor;
  }

  ExpertdTensor Random(ExpertdDType dtype, std::initializer_list<int64_t> shape, float limit = 1) {
    std::uniform_real_distribution<float> uniform(-limit, limit);
    return Filled(dtype, shape, [&](int64_t) { return uniform(engine_); });
  }

  ExpertdTensor Blank(std::initializer_list<int64_t> shape) {
    return Filled(EXPERTD_F32, shape, [](int64_t) { return NAN; });
  }

  ExpertdStatusRecord* Status() { return static_cast<ExpertdStatusRecord*>(Blank({8}).data); }

  ExpertdTensor OnHost(ExpertdTensor tensor) {
    tensor.data = &image_[static_cast<char*>(tensor.data) - static_cast<char*>(memory_.data)];
    return tensor;
  }

  // Compares the op's first kernel that accepts with its last, and leaves any mismatch in `fault`.
  ExpertdCode Compare(ExpertdOp op, const void* args, const ExpertdTensor& out, double bound,
                      std::string& fault) {
    const ExpertdKernel *matrix = nullptr, *plain = nullptr;
    ExpertdError cause;
    for (auto* next = ThisModule().kernels(op); *next != nullptr; ++next) {
      plain = *next;
      if (matrix == nullptr && plain->supports(device_, args, &cause) == EXPERTD_OK) matrix = plain;
    }
    if (matrix == nullptr || matrix == plain) return EXPERTD_OK;

    std::vector<float> expected(out.shape[0] * out.shape[1]), actual(expected.size());
    if (const ExpertdCode code = Run(*plain, args, out, expected, error_)) return code;
    if (Run(*matrix, args, out, actual, &cause) == EXPERTD_OK) {
      const double distance = Distance(actual, expected);
      if (distance <= bound) return EXPERTD_OK;
      Fail(&cause, EXPERTD_INTERNAL, "relative error %.2g", distance);
    }
    fault = std::string(matrix->name) + " against " + plain->name + ": " + cause.message;
    return EXPERTD_OK;
  }

 private:
  static constexpr int64_t kBytes = 1 << 20;  // Of the tensors; as much again is scratch.

  static uint32_t Encode(ExpertdDType dtype, float value) {
    if (dtype == EXPERTD_I32) return static_cast<int32_t>(value);
    if (dtype == EXPERTD_F32) return FloatBits(value);
    if (dtype == EXPERTD_BF16) return FloatToBf16(value);
    return dtype == EXPERTD_F16 ? FloatToF16(value) : FloatToFp8(value, dtype);
  }

  static double Distance(std::span<const float> actual, std::span<const float> expected) {
    double apart = 0, size = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      apart += std::pow(actual[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    return std::sqrt(apart / size);
  }

  // Scratch is overwritten too, so that nothing is left there of the other kernel's work.
  ExpertdCode Run(const ExpertdKernel& kernel, const void* args, const ExpertdTensor& out,
                  std::span<float> result, ExpertdError* error) {
    if (kernel.scratch_bytes(device_, args) > kBytes) {
      return Fail(error, EXPERTD_INTERNAL, "%s needs too much scratch for its check", kernel.name);
    }
    Transfer transfer(device_, error);
    transfer.Copy(memory_.data, image_.data(), image_.size());
    transfer.Launch(kernel, args, static_cast<char*>(memory_.data) + kBytes);
    transfer.Copy(result.data(), out.data, result.size_bytes());
    return transfer.code();
  }

  ExpertdDevice* device_;
  ExpertdError* error_;
  ExpertdAllocation memory_ = {};
  ExpertdCode code_;
  std::vector<char> image_ = std::vector<char>(2 * kBytes, -1);
  int64_t used_ = 0;
  std::minstd_rand engine_;
};

// A full tile and a short one, in two steps. Weights are decoded before a product sees them,
// so one format stands for all.
ExpertdCode CheckExperts(Trial& trial, ExpertdDevice* device, ExpertdDType dtype,
                         std::string& fault, ExpertdError* error) {
  constexpr int64_t kTokens = 70, kHidden = 96, kIntermediate = 80;
  const ExpertdModule& module = ThisModule();
  const ExpertdExpertsSpec spec = {.experts = 1,
                                   .hidden = kHidden,
                                   .intermediate = kIntermediate,
                                   .dtype = dtype,
                                   .gated = 1,
                                   .activation = {EXPERTD_SILU, INFINITY}};
  ExpertdExperts* created = nullptr;
  uint64_t bytes = 0;
  if (const auto code = module.create_experts(device, &spec, &created, &bytes, error)) return code;
  const std::unique_ptr<ExpertdExperts, void (*)(ExpertdExperts*)> experts(created,
                                                                           module.destroy_experts);
  const ExpertdExpertSource source = {
      .gate = {trial.OnHost(trial.Random(dtype, {kIntermediate, kHidden}, 0.25))},
      .up = {trial.OnHost(trial.Random(dtype, {kIntermediate, kHidden}, 0.25))},
      .down = {trial.OnHost(trial.Random(dtype, {kHidden, kIntermediate}, 0.25))}};
  if (const auto code = module.store_expert(created, 0, &source, error)) return code;

  const ExpertdMoeSegment segment = {
      .x = trial.Random(dtype, {kTokens, kHidden}),
      .topk_weights = trial.Filled(EXPERTD_F32, {kTokens, 1}, [](int64_t) { return 1; }),
      .topk_ids = trial.Filled(EXPERTD_I32, {kTokens, 1}, [](int64_t) { return 0; }),
      .out = trial.Blank({kTokens, kHidden}),
      .status = trial.Status()};
  const ExpertdMoeSegment* const segments[] = {&segment};
  const ExpertdFusedMoeArgs args = {
      .experts = created, .segments = segments, .segment_count = 1, .global_experts = 1};
  return trial.Compare(EXPERTD_OP_FUSED_MOE, &args, segment.out, kExpertsBound, fault);
}

// All three ops that score keys launch the same body.
ExpertdCode CheckLogits(Trial& trial, std::string& fault) {
  constexpr int64_t kRows = 2, kHeads = 64, kDim = 128, kKeys = 100;
  const ExpertdFp8MqaLogitsArgs args = {
      .q = trial.Random(EXPERTD_F8_E4M3FN, {kRows, kHeads, kDim}),
      .keys = trial.Random(EXPERTD_F8_E4M3FN, {kKeys, kDim}),
      .key_scales = trial.Random(EXPERTD_F32, {kKeys}),
      .weights = trial.Random(EXPERTD_F32, {kRows, kHeads}),
      .row_starts = trial.Filled(EXPERTD_I32, {kRows}, [](int64_t) { return 0; }),
      .row_ends = trial.Filled(EXPERTD_I32, {kRows}, [](int64_t) { return kKeys; }),
      .logits = trial.Blank({kRows, kKeys}),
      .status = trial.Status()};
  return trial.Compare(EXPERTD_OP_FP8_MQA_LOGITS, &args, args.logits, kLogitsBound, fault);
}

}  // namespace

ExpertdCode CheckMatrixKernels(ExpertdDevice* device, Traits& traits, ExpertdError* error) {
  if (traits.matrix.empty()) return EXPERTD_OK;
  Trial trial(device, error);
  ExpertdCode code = trial.code();
  for (const ExpertdDType dtype : {EXPERTD_BF16, EXPERTD_F16}) {
    if (code == EXPERTD_OK) code = CheckExperts(trial, device, dtype, traits.experts_fault, error);
  }
  if (code == EXPERTD_OK) code = CheckLogits(trial, traits.logits_fault);
  if (code != EXPERTD_OK) return code;

  const std::string &experts = traits.experts_fault, &logits = traits.logits_fault;
  if (experts.empty() && logits.empty()) return EXPERTD_OK;
  return Fail(error, EXPERTD_OK, "disabled after a failed check: %.110s%s%.110s", experts.c_str(),
              experts.empty() || logits.empty() ? "" : "; ", logits.c_str());
}

}  // namespace expertd::gpu
