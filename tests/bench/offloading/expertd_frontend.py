"""A frontend's process. On CUDA its calls are mapped, and otherwise served on CPU tensors."""

import functools

import torch
from offloading.replay import Replayer, serve

import expertd

_CALL_SECONDS = 20


class Frontend(Replayer):
    _client: expertd.Client | None = None

    def connect(self, address: str) -> None:
        self._client = expertd.connect(address, timeout=_CALL_SECONDS)
        if self.device == "cuda":
            for layer in range(self.model.layers):
                if not self._client.map_layer(layer, torch.cuda.current_device()):
                    raise RuntimeError(f"layer {layer} cannot be mapped")
        self._outputs = {name: torch.empty_like(each.x) for name, each in self.inputs.items()}

    def prepare(self, name: str) -> None:
        assert self._client is not None
        outputs, fused_moe = self._outputs[name], self._client.fused_moe
        calls = [
            functools.partial(
                fused_moe, x, expertd.LayerRef(layer), weights, ids, out=out, stream_ordered=True
            )
            for layer, (x, weights, ids, out) in enumerate(
                zip(*self.inputs[name], outputs, strict=True)
            )
        ]

        def step() -> torch.Tensor:
            for call in calls:
                call()
            return outputs

        self.steps[name] = self.in_graph(name, step)

    def check(self) -> None:
        assert self._client is not None
        self._client.check()

    def disconnect(self) -> None:
        self.steps.clear()
        if self._client:
            self._client.close()


if __name__ == "__main__":
    serve(Frontend())
