// The NUMA nodes that a device's threads and weights are spread over.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_NUMA_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_NUMA_H_

#include <sched.h>

#include <span>
#include <string>
#include <vector>

namespace expertd::cpu {

struct Node {
  cpu_set_t cpus;  // Those that the process may use. Unused where there is only one node.
  int threads;
};

// Deals out `threads` in proportion to the nodes' CPUs within `allowed`, and leaves out the
// nodes that get none. Where `folder` describes no node, the machine counts as one.
std::vector<Node> SpreadThreads(int threads, const cpu_set_t& allowed,
                                const std::string& folder = "/sys/devices/system/node");

// Keeps the calling thread on the node's CPUs, if the kernel allows it.
void MoveTo(const Node& node);

// The index of the node on which the calling thread runs, or else 0.
int CurrentNode(std::span<const Node> nodes);

// Backs each piece of untouched memory with pages of the node of the same index. They are
// touched from that node, which needs no privilege and respects a policy set with numactl.
void PlaceOnNodes(std::span<const Node> nodes, std::span<const std::span<char>> pieces);

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_NUMA_H_
