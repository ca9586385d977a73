#include "conformance/compare.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "conformance/arena.h"
#include "kernels/reference/route.h"

namespace expertd::conformance {
namespace {

using ops::Row;

template <typename... Pieces>
absl::Status Fault(const Pieces&... message) {
  return absl::InternalError(absl::StrCat(message...));
}

std::string ElementText(const ExpertdTensor& row, int64_t i) {
  if (row.dtype > EXPERTD_BF16) return absl::StrCat(ops::LoadInt(row, {i}));
  return absl::StrCat(ops::LoadFloat(row, {i}));
}

double Squares(const Row& row) {
  return std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
}

double Distance(Row a, const Row& b) {
  ops::AddRow(a, b, -1);
  return std::sqrt(Squares(a));
}

bool AllNan(const Row& row) {
  return !row.empty() && std::ranges::all_of(row, [](double value) { return std::isnan(value); });
}

double TypicalRowNorm(const ExpertdTensor& matrix, const std::vector<int64_t>& tokens) {
  double sum = 0;
  for (const int64_t t : tokens) sum += Squares(ops::LoadRow(ops::Select(matrix, t)));
  return std::sqrt(sum / std::max<size_t>(tokens.size(), 1));
}

std::vector<int64_t> IntRow(const ExpertdTensor& matrix, int64_t t) {
  std::vector<int64_t> row(matrix.shape[1]);
  for (int64_t k = 0; k < matrix.shape[1]; ++k) row[k] = ops::LoadInt(matrix, {t, k});
  return row;
}

// The orders of one token's experts that a kernel working in f32 may arrive at.
class Ranking {
 public:
  Ranking(const ExpertdRouteArgs& args, int64_t t)
      : args_(args),
        logits_(ops::LoadRow(ops::Select(args.logits, t))),
        bias_(ops::LoadRow(args.bias)),
        scores_(ops::Score(args, logits_)),
        group_size_(std::ssize(logits_) / std::max(args.n_group, 1)) {}

  const ops::Scores& scores() const { return scores_; }

  bool Allows(const std::vector<int64_t>& picks) const {
    std::set<int64_t> picked;
    std::set<int64_t> groups;
    for (const int64_t pick : picks) {
      if (pick < 0 || pick >= std::ssize(logits_)) return false;
      const auto precedes = [&](int64_t earlier) { return MayPrecede(earlier, pick); };
      if (!std::ranges::all_of(picked, precedes) || !picked.insert(pick).second) return false;
      groups.insert(pick / group_size_);
    }
    if (args_.n_group > 1 && !CompleteGroups(groups)) return false;
    for (int64_t other = 0; other < std::ssize(logits_); ++other) {
      if (picked.contains(other) || !groups.contains(other / group_size_)) continue;
      const auto precedes = [&](int64_t pick) { return MayPrecede(pick, other); };
      if (!std::ranges::all_of(picks, precedes)) return false;
    }
    return true;
  }

 private:
  static constexpr double kFewUlps = 8 * 0x1p-23;

  static bool Precedes(const Row& keys, int64_t a, int64_t b) {
    const auto [low, high] = std::minmax(a, b);
    return (ops::Rank({keys[low], keys[high]})[0] == 0) == (a == low);
  }

  bool MayPrecede(int64_t a, int64_t b) const {
    const Row& keys = scores_.keys;
    if (Precedes(keys, a, b)) return true;
    if (logits_[a] == logits_[b] && (bias_.empty() || bias_[a] == bias_[b])) return false;
    const double size = std::abs(scores_.p[a]) + std::abs(keys[a]);
    return keys[b] - keys[a] < kFewUlps * size;
  }

  // Adds the best of the other groups, and says whether those kept could then have won.
  bool CompleteGroups(std::set<int64_t>& kept) const {
    const Row& keys = scores_.group_keys;
    for (const int64_t group : ops::Rank(keys)) {
      if (std::ssize(kept) < args_.topk_group) kept.insert(group);
    }
    for (int64_t dropped = 0; dropped < args_.n_group; ++dropped) {
      if (kept.contains(dropped)) continue;
      for (const int64_t group : kept) {
        const double gap = keys[dropped] - keys[group];
        const bool near = gap > 0 && gap < kFewUlps * std::abs(keys[group]);
        if (!near && !Precedes(keys, group, dropped)) return false;
      }
    }
    return std::ssize(kept) == args_.topk_group;
  }

  const ExpertdRouteArgs& args_;
  const Row logits_;
  const Row bias_;
  const ops::Scores scores_;
  const int64_t group_size_;
};

// The weights that go with `ids`, if a near tie excuses their difference from `wanted`.
std::optional<Row> Excuse(const ExpertdRouteArgs& args, int64_t t, std::vector<int64_t> ids,
                          const std::vector<int64_t>& wanted) {
  const auto picks = std::ssize(ids) - args.shared_slots;
  if (wanted[0] == -1 || Present(args.tid2eid)) return std::nullopt;
  if (!std::equal(ids.begin() + picks, ids.end(), wanted.begin() + picks)) return std::nullopt;
  ids.resize(picks);
  const Ranking ranking(args, t);
  if (!ranking.Allows(ids)) return std::nullopt;
  return ops::Weigh(args, ranking.scores(), ids);
}

}  // namespace

absl::Status SameBits(const ExpertdTensor& actual, const ExpertdTensor& expected) {
  std::vector<const char*> wanted;
  ForEachRow(expected,
             [&](const ExpertdTensor& row) { wanted.push_back(static_cast<char*>(row.data)); });
  absl::Status status;
  int64_t rows = 0;
  ForEachRow(actual, [&](const ExpertdTensor& a) {
    const ExpertdTensor b = ops::DenseView(wanted[rows++], a.dtype, ops::Shape(a));
    if (!status.ok() || std::memcmp(a.data, b.data, RowBytes(a)) == 0) return;
    int64_t i = 0;
    while (std::memcmp(ops::Address(a, {i}), ops::Address(b, {i}), ElementBytes(a.dtype)) == 0) ++i;
    status = Fault(ops::PositionText(actual, (rows - 1) * a.shape[0] + i), " is ",
                   ElementText(a, i), ", whose bits are not those of ", ElementText(b, i));
  });
  return status;
}

absl::Status SameScores(const ExpertdTensor& actual, const ExpertdTensor& expected) {
  Row got;
  Row wanted;
  std::vector<int64_t> positions;
  const int64_t width = expected.shape[1];
  for (int64_t i = 0; i < ops::ElementCount(expected); ++i) {
    const float a = *static_cast<const float*>(ops::Address(actual, {i / width, i % width}));
    const float b = *static_cast<const float*>(ops::Address(expected, {i / width, i % width}));
    if (std::isfinite(b)) {
      got.push_back(a);
      wanted.push_back(b);
      positions.push_back(i);
    } else if (std::bit_cast<uint32_t>(a) != std::bit_cast<uint32_t>(b)) {
      return Fault(ops::PositionText(actual, i), " is ", a, ", but lies outside its window");
    }
  }
  const double norm = std::sqrt(Squares(wanted));
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double size = std::max(std::abs(wanted[i]), norm / std::sqrt(wanted.size()));
    if (std::abs(got[i] - wanted[i]) <= 10 * kScoresTolerance * size) continue;
    return Fault(ops::PositionText(actual, positions[i]), " is ", got[i], ", not ", wanted[i]);
  }
  const double distance = Distance(got, wanted);
  if (distance <= kScoresTolerance * norm) return absl::OkStatus();
  return Fault("the relative error is ", distance / norm, ", above ", kScoresTolerance);
}

absl::Status Near(const ExpertdTensor& actual, const ExpertdTensor& expected, double tolerance,
                  ops::TokenSubset tokens) {
  std::vector<int64_t> listed;
  for (const int64_t t : ops::ListTokens(tokens, expected.shape[0])) {
    if (!AllNan(ops::LoadRow(ops::Select(expected, t)))) {
      listed.push_back(t);
    } else if (!AllNan(ops::LoadRow(ops::Select(actual, t)))) {
      return Fault("row ", t, " holds a number, but must be all NaN");
    }
  }
  if (listed.empty()) return absl::OkStatus();
  const double typical = TypicalRowNorm(expected, listed);
  for (const int64_t t : listed) {
    const Row wanted = ops::LoadRow(ops::Select(expected, t));
    const double norm = std::sqrt(Squares(wanted));
    const double distance = Distance(ops::LoadRow(ops::Select(actual, t)), wanted);
    if (distance <= (norm == 0 ? 0 : 4 * tolerance * std::max(norm, typical))) continue;
    return Fault("row ", t, " is ", distance, " away from a row of norm ", norm);
  }
  const double error = ops::RelativeError(actual, expected, listed);
  if (error <= tolerance) return absl::OkStatus();
  return Fault("the relative error is ", error, ", above ", tolerance);
}

absl::Status RoundedOnce(const ExpertdTensor& actual, const ExpertdTensor& expected,
                         ops::TokenSubset tokens) {
  if (actual.dtype == EXPERTD_F32) return Near(actual, expected, kRoutingTolerance, tokens);
  const std::vector<int64_t> listed = ops::ListTokens(tokens, expected.shape[0]);
  const double half_ulp = actual.dtype == EXPERTD_BF16 ? 0x1p-8 : 0x1p-11;
  const double summing = 1e-4 * TypicalRowNorm(expected, listed) / std::sqrt(expected.shape[1]);
  for (const int64_t t : listed) {
    const Row got = ops::LoadRow(ops::Select(actual, t));
    const Row wanted = ops::LoadRow(ops::Select(expected, t));
    for (size_t i = 0; i < got.size(); ++i) {
      if (std::abs(got[i] - wanted[i]) <= half_ulp * std::abs(wanted[i]) + summing) continue;
      return Fault("[", t, ",", i, "] is ", got[i], ", not ", wanted[i], " rounded");
    }
  }
  return absl::OkStatus();
}

absl::Status SameRouting(const ExpertdRouteArgs& actual, const ExpertdRouteArgs& expected) {
  for (int64_t t = 0; t < expected.logits.shape[0]; ++t) {
    const std::vector<int64_t> ids = IntRow(actual.topk_ids, t);
    const std::vector<int64_t> wanted = IntRow(expected.topk_ids, t);
    const std::optional<Row> weights = ids == wanted
                                           ? ops::LoadRow(ops::Select(expected.topk_weights, t))
                                           : Excuse(expected, t, ids, wanted);
    if (!weights) {
      return Fault("token ", t, " has ids ", ops::ShapeText(ids), ", not ", ops::ShapeText(wanted));
    }
    const Row got = ops::LoadRow(ops::Select(actual.topk_weights, t));
    if (AllNan(got) && AllNan(*weights)) continue;
    if (Distance(got, *weights) <= kRoutingTolerance * std::sqrt(Squares(*weights))) continue;
    return Fault("token ", t, " has weights ", absl::StrJoin(got, " "), ", not ",
                 absl::StrJoin(*weights, " "));
  }
  return absl::OkStatus();
}

}  // namespace expertd::conformance
