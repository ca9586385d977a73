// Inputs that the cases of several ops share.

#ifndef EXPERTD_CONFORMANCE_INPUTS_H_
#define EXPERTD_CONFORMANCE_INPUTS_H_

#include <cstdint>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "conformance/problem.h"
#include "conformance/quantised_weights.h"

namespace expertd::conformance {

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// T, K and H whose product passes 2^31.
inline constexpr int64_t kLargeTokens = 37450;
inline constexpr int64_t kLargeK = 8;
inline constexpr int64_t kLargeHidden = 7168;

// Of variance 1.
ExpertdTensor Activations(Arena& arena, ExpertdDType dtype, ops::Dims shape);
// Gives each 128 columns of each row of x [T, H] a size of their own, from 1/8 to 2 times what
// it was, so that no two share an FP8 scale. Row 3 becomes zeros.
void MakeUneven(Arena& arena, const ExpertdTensor& x);
// Keeps the variance of what it multiplies, times gain^2.
ExpertdTensor Matrix(Arena& arena, ExpertdDType dtype, ops::Dims shape, double gain = 1);

enum class Spread {
  kEven,     // Distinct within a token, as far as there are experts.
  kOne,      // Every slot names the last expert.
  kSkewed,   // A few experts take most slots, and some tokens name one twice.
  kHoles,    // A third of the slots are -1, and so is all of token 1.
  kNothing,  // Every slot is -1.
};

// Row-major positions and the values to put there.
using Edits = std::vector<std::pair<int64_t, int64_t>>;

// Of an integer tensor of rank 1 or 2.
void Apply(const Edits& edits, const ExpertdTensor& tensor);

struct IdsRecipe {
  int64_t tokens;
  int64_t k;
  int64_t experts;
  ExpertdDType dtype;
  Spread spread;
};

ExpertdTensor Ids(Arena& arena, const IdsRecipe& recipe);

// [global] i32: each local expert once, at a random place, and -1 elsewhere.
ExpertdTensor ExpertMap(Arena& arena, int64_t global, int64_t local);

// 0 to count - 1 in a random order.
std::vector<int64_t> Shuffled(Arena& arena, int64_t count);

struct WeightsRecipe {
  int64_t experts = 8;
  int64_t hidden = 128;
  int64_t intermediate = 64;
  ExpertdDType dtype = EXPERTD_BF16;
  ops::GateLayout gate = ops::GateLayout::kGateFirst;
  ops::ActivationOptions activation;
  ExpertdDType b13 = EXPERTD_ABSENT;
  ExpertdDType b2 = EXPERTD_ABSENT;
  double gain = 1;  // Of w13, to reach an activation's limit.
  Quantisation quantisation;
};

Weights RandomWeights(Arena& arena, const WeightsRecipe& recipe);

// The choices of a seeded property test.
class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}

  // Both ends included.
  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool OneIn(int64_t n) { return Between(1, n) == 1; }

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, std::ssize(choices) - 1)];
  }

  ExpertdDType AnyFloat() { return OneOf({EXPERTD_F32, EXPERTD_F16, EXPERTD_BF16}); }
  ExpertdDType AnyHalf() { return OneOf({EXPERTD_F16, EXPERTD_BF16}); }
  ExpertdDType AnyId() { return OneOf({EXPERTD_I32, EXPERTD_U32, EXPERTD_I64}); }
  Layout AnyLayout() { return OneOf({Layout::kDense, Layout::kPadded, Layout::kUnaligned}); }
  Spread AnySpread() { return OneOf({Spread::kEven, Spread::kSkewed, Spread::kHoles}); }

 private:
  std::mt19937_64 random_;
};

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_INPUTS_H_
