"""Checks an installed wheel: it runs a layer, and uses only libraries of its own.

It needs nothing but the wheel's dependencies. With --beside it also needs torch and grpcio, which
bring their own Protobuf, Abseil and gRPC into the process.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 16, 256, 128, 32
BUNDLED = re.compile(r"/\S*/lib(?:absl|grpc|gpr|protobuf|spdlog|prometheus|microhttpd)\S*")


def check_layer(client, as_tensor):
    random = np.random.default_rng(0)
    w13 = random.normal(0, 0.1, (EXPERTS, 2 * INTERMEDIATE, HIDDEN)).astype(np.float16)
    w2 = random.normal(0, 0.1, (EXPERTS, HIDDEN, INTERMEDIATE)).astype(np.float16)
    x = random.normal(size=(TOKENS, HIDDEN)).astype(np.float16)
    logits = random.normal(size=(TOKENS, EXPERTS)).astype(np.float32)
    routing = client.topk_softmax(as_tensor(logits), k=2)
    y = client.fused_moe(as_tensor(x), client.load_experts(w13, w2), *routing)

    scores = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    ids = np.argsort(-scores)[:, :2]
    gate, up = np.split(np.einsum("tkrh,th->tkr", w13[ids], x, dtype=np.float64), 2, axis=-1)
    inner = gate / (1 + np.exp(-gate)) * up
    expected = np.einsum("tk,tkhi,tki->th", np.take_along_axis(scores, ids, -1), w2[ids], inner)
    error = np.linalg.norm(np.array(y.tolist()) - expected) / np.linalg.norm(expected)
    assert error < 1e-2, error
    return error


def check_libraries(pid):
    libraries = set(BUNDLED.findall(Path(f"/proc/{pid}/maps").read_text()))
    assert libraries and {Path(path).parent.name for path in libraries} == {"expertd.libs"}


def check_health_by_grpcio(address):
    import grpc

    with grpc.insecure_channel(address) as channel:
        serving = b"\x08\x01"
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == serving


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--beside", choices=["before", "after"], help="when to import those two")
    options = parser.parse_args()
    if options.beside != "before":
        import expertd
    if options.beside:
        import grpc  # noqa: F401
        import torch
    import expertd

    def as_tensor(array):
        return torch.from_numpy(array).to(options.device) if options.beside else array

    with expertd.launch(devices=options.device) as client:
        error = check_layer(client, as_tensor)
        check_libraries("self")
        check_libraries(client.pid)
        if options.beside:
            check_health_by_grpcio(client.address)
        expertctl = Path(expertd.__file__).with_name("bin") / "expertctl"
        subprocess.run([expertctl, f"--address={client.address}", "health"], check=True)
    print(f"Python {sys.version.split()[0]}, {options.device}: relative error {error:.1e}")


if __name__ == "__main__":
    main()
