"""mapped_rank.py RANK ADDRESS FOLDER: one of two ranks, which sum a layer's shares over gloo.

It reads x.pt from the folder, and leaves its own part and the sum in RANK.pt.
"""

import sys
from pathlib import Path

import torch

import expertd

rank, address, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
with expertd.connect(address, launch="mapped", timeout=20) as client:
    share = expertd.LayerRef(client.models()[0].layers[-1].layer, shard=(rank, 2))
    x = torch.load(folder / "x.pt").cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = client.moe_layer(x, share, skip_shared_experts=rank > 0, out_dtype=torch.float32)
    graph.replay()
    part, total = out.cpu(), out.cpu()
    client.check()
torch.distributed.all_reduce(total)
torch.save((part, total), folder / f"{rank}.pt")
torch.distributed.destroy_process_group()
