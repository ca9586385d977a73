#include "kernels/cpu/runtime/numa.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <system_error>
#include <thread>

#include "kernels/abi/base/support.h"

namespace expertd::cpu {
namespace {

// The numbers in a file such as "0-3,8,10-11".
std::vector<int> ReadList(const std::string& path) {
  std::vector<int> numbers;
  std::ifstream file(path);
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int i = first; i <= std::min(last, CPU_SETSIZE - 1); ++i) numbers.push_back(i);
  }
  return numbers;
}

}  // namespace

std::vector<Node> SpreadThreads(int threads, const cpu_set_t& allowed, const std::string& folder) {
  std::vector<Node> nodes;
  int64_t all_cpus = 0;
  for (const int id : ReadList(folder + "/online")) {
    Node& node = nodes.emplace_back();
    for (const int cpu : ReadList(folder + "/node" + std::to_string(id) + "/cpulist")) {
      if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &node.cpus);
    }
    all_cpus += CPU_COUNT(&node.cpus);
  }
  if (all_cpus == 0) return {{allowed, threads}};
  int64_t cpus = 0;
  int dealt = 0;
  for (Node& node : nodes) {
    cpus += CPU_COUNT(&node.cpus);
    node.threads = CeilDiv(threads * cpus, all_cpus) - dealt;
    dealt += node.threads;
  }
  std::erase_if(nodes, [](const Node& node) { return node.threads == 0; });
  return nodes;
}

void MoveTo(const Node& node) { sched_setaffinity(0, sizeof node.cpus, &node.cpus); }

int CurrentNode(std::span<const Node> nodes) {
  if (nodes.size() == 1) return 0;
  const int cpu = sched_getcpu();
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (CPU_ISSET(cpu, &nodes[i].cpus)) return i;
  }
  return 0;
}

void PlaceOnNodes(std::span<const Node> nodes, std::span<const std::span<char>> pieces) {
  if (nodes.size() == 1) return;
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  std::vector<std::jthread> touchers;
  touchers.reserve(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    const auto touch = [piece = pieces[i], page_bytes] {
      for (size_t byte = 0; byte < piece.size(); byte += page_bytes) piece[byte] = 0;
    };
    try {
      touchers.emplace_back([&node = nodes[i], touch] {
        MoveTo(node);
        touch();
      });
    } catch (const std::system_error&) {
      touch();  // Without a thread the pages lie on this one's node, which is only slower.
    }
  }
}

}  // namespace expertd::cpu
