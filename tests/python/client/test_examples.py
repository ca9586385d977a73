"""The examples run. test_vllm.py runs the one for vLLM."""

from pathlib import Path

import torch
from families import CASES, make_model, save_tokenizer

import expertd

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples/python"


def test_experts(python):
    assert float(python(EXAMPLES / "experts.py").split()[-1]) < 1e-2


def test_layer(python, client):
    output = python(EXAMPLES / "layer.py", EXPERTD_ADDRESS=client.address)
    assert output.startswith("layer 0 gave [16, 64] on cpu with ")


def test_stock_client(python, client, tmp_path):
    outputs = (f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}")
    protos = (ROOT / "proto/expertd/v1").glob("*.proto")
    python("-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *outputs, *protos)
    for address in client.addresses:
        output = python(EXAMPLES / "stock_client.py", address, PYTHONPATH=str(tmp_path))
        assert output == "expert 1: 0.7311\nexpert 3: 0.2689\n"


def test_with_transformers(python, tmp_path):
    model = make_model(CASES["mixtral"], runnable=True)
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        example = EXAMPLES / "with_transformers.py"
        words = python(example, tmp_path, "5 6 7", EXPERTD_ADDRESS=client.address).split()
    assert words[:4] == [*"567", str(int(model(torch.tensor([[5, 6, 7]])).logits[0, -1].argmax()))]
