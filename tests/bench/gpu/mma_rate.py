"""How fast this card multiplies f16 with mma.sync, which on Hopper is well below wgmma's rate."""

import time

import torch
from harness import time_in_graph

THREADS, CHAINS, ROUNDS = 256, 8, 2048
FLOPS = 2 * 16 * 8 * 16  # Of one instruction.

# Each warp keeps several independent sums going, on operands that stay in its registers.
SOURCE = f"""
extern "C" __global__ void Multiply(const int* operands, float* out) {{
  int a[4], b[{CHAINS}][2];
  const int* mine = operands + threadIdx.x * {4 + 2 * CHAINS};
  for (int& word : a) word = *mine++;
  for (auto& pair : b) pair[0] = *mine++, pair[1] = *mine++;
  float sums[{CHAINS}][4] = {{}};
#pragma unroll 8
  for (int round = 0; round < {ROUNDS}; ++round) {{
#pragma unroll
    for (int i = 0; i < {CHAINS}; ++i) {{
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                   "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
                   : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i][0]), "r"(b[i][1]));
    }}
  }}
  float total = 0;
  for (auto& sum : sums) total += sum[0] + sum[1] + sum[2] + sum[3];
  out[blockIdx.x * {THREADS} + threadIdx.x] = total;
}}
"""


def flops_per_us() -> float:
    """The best of several occupancies, on random values. A harness.Device must be open."""
    kernel = torch.cuda._compile_kernel(SOURCE, "Multiply")
    operands = torch.randn(THREADS, 8 + 4 * CHAINS, device="cuda").half().view(torch.int32)
    rates = []
    for each in (1, 2, 4):
        blocks = each * torch.cuda.get_device_properties().multi_processor_count
        out = torch.empty(blocks * THREADS, device="cuda")

        def launch(blocks=blocks, out=out):
            kernel(grid=(blocks, 1, 1), block=(THREADS, 1, 1), args=[operands, out])

        time.sleep(0.2)  # A hot card is slower.
        micros = time_in_graph([launch] * 4, replays=7)
        rates.append(blocks * THREADS // 32 * CHAINS * ROUNDS * FLOPS / micros)
    return max(rates)
