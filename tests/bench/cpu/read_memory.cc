// Reads memory as fast as one thread can, for cpu_experts.py's measure of the bandwidth.

#include <cstdint>

namespace {

using Line = uint64_t __attribute__((vector_size(64)));

constexpr int kBurst = 4;

template <int kStreams>
uint64_t Read(const Line* lines, int64_t bytes, int64_t ahead) {
  const int64_t run = bytes / kStreams / sizeof(Line);
  const int64_t lines_ahead = ahead / sizeof(Line);
  Line all = {};
  for (int64_t i = 0; i < run; i += kBurst / kStreams) {
    for (int j = 0; j < kBurst; ++j) {
      const Line* const line = lines + j % kStreams * run + i + j / kStreams;
      if (ahead > 0) __builtin_prefetch(line + lines_ahead, 0, /*locality=*/2);
      all ^= *line;
    }
  }
  uint64_t folded = 0;
  for (int i = 0; i < 8; ++i) folded ^= all[i];
  return folded;
}

}  // namespace

// Reads `bytes` as 1, 2 or 4 equal runs side by side, prefetching `ahead` bytes into each.
// Processors differ in which of those is fastest.
extern "C" uint64_t ReadMemory(const Line* lines, int64_t bytes, int streams, int64_t ahead) {
  return (streams == 1 ? Read<1> : streams == 2 ? Read<2> : Read<4>)(lines, bytes, ahead);
}
