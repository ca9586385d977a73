"""What splitting a served layer in two adds to it, with one GPU opened as two devices.

Both halves read the same memory, so this shows the cost of the copies, the waits and the sum, and
no gain. Run it through tests/python/mps.py for the figures in a graph under MPS.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from graphs import CALLS, HIDDEN, LAYERS, time_layers
from random_model import write_model

import expertd


def in_a_graph(client: expertd.Client, inputs: torch.Tensor) -> tuple[float, torch.Tensor]:
    x, out = client.empty((2, *inputs.shape[1:]), inputs.dtype, "cuda")
    took = time_layers(lambda layer: client.moe_layer(x, layer, out=out), x, inputs)
    client.check()
    return took, out.clone()


def blocking(client: expertd.Client, inputs: torch.Tensor) -> tuple[float, torch.Tensor]:
    rows = client.empty(inputs.shape, inputs.dtype, "cuda").copy_(inputs).unbind()
    out = client.empty(inputs.shape[1:], inputs.dtype, "cuda")
    torch.cuda.synchronize()
    times = []
    for _ in range(41):
        began = time.perf_counter()
        for index, x in enumerate(rows):
            client.moe_layer(x, index % LAYERS, out=out)
        times.append((time.perf_counter() - began) / CALLS * 1e6)
    return statistics.median(times), out.clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no GPU to split.")
        return
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), LAYERS)
        torch.set_default_device("cuda")
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.

        def launch(devices: str, *flags: str) -> expertd.Client:
            return expertd.launch(
                devices=devices, model=folder, flags=flags, timeout=20, launch="served"
            )

        with launch("cuda:0") as one, launch("cuda:0,cuda:0.1", "--ranks=cuda:0+cuda:0.1") as two:
            print(f"{'µs a layer':12}{'tokens':>7}{'one':>9}{'two':>9}{'added':>9}")
            for way in in_a_graph, blocking:
                for tokens in options.tokens:
                    inputs = torch.randn(CALLS, tokens, HIDDEN, dtype=torch.bfloat16)
                    runs = [
                        [way(each, inputs) for each in (one, two)] for _ in range(options.rounds)
                    ]
                    (_, expected), (_, out) = runs[-1]
                    if (out - expected).float().norm() > 2**-7 * expected.float().norm():
                        raise SystemExit("the two halves do not add up to the whole layer")
                    whole, split = (statistics.median(run[i][0] for run in runs) for i in (0, 1))
                    print(
                        f"{way.__name__:12}{tokens:7}{whole:9.1f}{split:9.1f}{split - whole:+9.1f}"
                    )


if __name__ == "__main__":
    main()
