#include "service/placement/spread.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace expertd::service {
namespace {

// Measurements vary, and the shares decide a result's last bits. So a rate is taken as the fastest
// card's, halved a whole number of times.
void RoundRates(std::vector<Card>& cards, double GpuRates::* rate) {
  double fastest = 0;
  for (const Card& card : cards) fastest = std::max(fastest, card.rates.*rate);
  for (Card& card : cards)
    card.rates.*rate = fastest * std::exp2(std::round(std::log2(card.rates.*rate / fastest)));
}

// Whether an even split suits it as well as it suits the first card.
bool IsAlike(const Card& card, const Card& first, int64_t count) {
  if (count == 0 || count > card.most ||
      card.rates.memory_bytes_per_s != first.rates.memory_bytes_per_s) {
    return false;
  }
  if (count <= std::min(card.held, first.held)) return true;
  return card.rates.link_bytes_per_s == first.rates.link_bytes_per_s &&
         std::abs(card.held - first.held) <= std::max(card.held, first.held) / 8;
}

}  // namespace

std::vector<ExpertRange> DealExperts(int64_t experts, Shard shard, absl::Span<const Card> measured,
                                     absl::FunctionRef<double(double)> hit_rate) {
  std::vector<Card> cards(measured.begin(), measured.end());
  RoundRates(cards, &GpuRates::memory_bytes_per_s);
  RoundRates(cards, &GpuRates::link_bytes_per_s);
  std::vector<ExpertRange> ranges;
  bool alike = true;
  for (const Card& card : cards) {
    ranges.push_back(shard.Part(std::ssize(ranges), std::ssize(cards)).Of(experts));
    alike &= IsAlike(card, cards.front(), ranges.back().count);
  }
  if (alike) return ranges;

  // For each byte of an expert, if the card took one more.
  const auto next_time = [&](size_t i) -> double {
    const double count = ranges[i].count + 1;
    if (count > cards[i].most) return INFINITY;
    return count / cards[i].rates.memory_bytes_per_s +
           count * (1 - hit_rate(cards[i].held / count)) / cards[i].rates.link_bytes_per_s;
  };
  std::ranges::fill(ranges, ExpertRange());
  const ExpertRange all = shard.Of(experts);
  for (int64_t dealt = 0; dealt < all.count; ++dealt) {
    size_t best = 0;
    for (size_t i = 1; i < cards.size(); ++i) {
      if (next_time(i) < next_time(best)) best = i;
    }
    if (++ranges[best].count > cards[best].most) return {};
  }
  int64_t first = all.first;
  for (ExpertRange& range : ranges) range.first = std::exchange(first, first + range.count);
  return ranges;
}

}  // namespace expertd::service
