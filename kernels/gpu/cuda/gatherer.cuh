// One launch for the like kernels of merged calls. Each further launch would add 2 us.

#ifndef EXPERTD_KERNELS_GPU_CUDA_GATHERER_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_GATHERER_CUH_

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/gpu/cuda/launcher.cuh"

namespace expertd::cuda {

inline constexpr size_t kParameterBytes = 4096;  // The most that every driver takes.

// Passes on a body's mark: see RunBody.
template <typename Body>
struct EndsOpAs {};
template <typename Body>
  requires requires { typename Body::EndsOp; }
struct EndsOpAs<Body> {
  using EndsOp = void;
};

// As many calls' bodies as fit a launch's parameters.
template <typename Body>
struct SideBySide : EndsOpAs<Body> {
  static constexpr int kThreads = Body::kThreads, kResidentBlocks = ResidentBlocks<Body>();
  using Local = typename Body::Local;

  alignas(Body) char bodies[kParameterBytes / sizeof(Body)][sizeof(Body)];

  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    (*reinterpret_cast<const Body*>(bodies[blockIdx.y]))(wave, local);
  }
};

// Stands in for a Launcher. It gathers consecutive bodies of one type, and launches them together,
// so none may depend on another. Flush launches the last ones.
class Gatherer {
 public:
  enum class Blocks { kIndependent, kClustered };  // Those of one body.

  Gatherer(Launcher& launcher, Blocks kind) : launcher_(launcher), kind_(kind) {}

  Launcher& launcher() const { return launcher_; }

  template <typename Body>
  void Run(int64_t blocks, const Body& body) {
    if (launch_ != &Gatherer::Launch<Body> || (count_ + 1) * sizeof body > sizeof bodies_) Flush();
    launch_ = &Gatherer::Launch<Body>;
    std::memcpy(bodies_ + count_++ * sizeof body, &body, sizeof body);
    blocks_ = std::max(blocks_, blocks);  // A body ignores the blocks that it has no work for.
  }

  void Flush() {
    if (count_ > 0) (this->*launch_)();
    count_ = blocks_ = 0;
  }

 private:
  template <typename Body>
  void Launch() {
    const unsigned cluster = kind_ == Blocks::kClustered ? blocks_ : 1;
    const Grid grid = {
        .blocks = blocks_, .threads = Body::kThreads, .cluster_blocks = cluster, .copies = count_};
    if (count_ == 1) {
      launcher_.Launch<RunBody<Body>>(grid, *reinterpret_cast<const Body*>(bodies_));
    } else {
      using Several = SideBySide<Body>;
      launcher_.Launch<RunBody<Several>>(grid, *reinterpret_cast<const Several*>(bodies_));
    }
  }

  Launcher& launcher_;
  const Blocks kind_;
  void (Gatherer::*launch_)() = nullptr;
  unsigned count_ = 0;
  int64_t blocks_ = 0;
  alignas(16) char bodies_[kParameterBytes];
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_GATHERER_CUH_
