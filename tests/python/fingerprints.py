"""The fingerprints, as docs/models.md defines them."""

import hashlib
import math
import struct

import torch


def _digest(start, layers):
    for number, tensors in layers.items():
        count, x, samples = max(8, 2048 // len(tensors)), number + 1, b""
        for tensor in tensors:
            piece = tensor.view(torch.uint8).numpy().tobytes()
            stretch = len(piece) // count
            if stretch <= 512:
                samples += piece
                continue
            for i in range(count):
                x = 48271 * x % (2**31 - 1)
                offset = i * stretch + x % (stretch - 511)
                samples += piece[offset : offset + 512]
        start += struct.pack("<f", number) + hashlib.sha256(samples).digest()
    return hashlib.sha256(start).hexdigest()


def documented(hidden, intermediate, experts, top_k, layers):
    """Both, for Qwen3-MoE with renormalised weights. `layers` has each one's pieces by number."""
    sizes = hidden, 0, intermediate, 0, experts, top_k
    settings = struct.pack("<17f", *sizes, 0, 0, 1, 1, 0, 0, 0, math.inf, 0, 0, 0)
    routers = _digest(settings, {number: pieces[:1] for number, pieces in layers.items()})
    return routers, _digest(routers.encode(), layers)
