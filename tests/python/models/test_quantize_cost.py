"""What --quantize costs in a published model's logits, for the table in docs/performance.md."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers
from families import moe_blocks
from sharing import MIB, Job, distance

import expertd
from expertd.transformers import from_pretrained

pytestmark = pytest.mark.slow


def round_plainly(model):
    """The usual INT4: sixteen levels from the least to the greatest weight of each group."""
    for block in moe_blocks(model).values():
        for weights in block.experts.parameters():
            groups = weights.data.view(-1, 32)
            low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
            scale = (high - low) / 15
            zero = (-low / scale).round().clamp(0, 15)
            groups.div_(scale).round_().add_(zero).clamp_(0, 15).sub_(zero).mul_(scale)
    return model


def test_granite(granite, capsys):
    job = Job.of_text(granite)
    encode = transformers.AutoTokenizer.from_pretrained(granite).encode
    for topic in "assignment", "comparisons", "exceptions", "execmodel", "import", "numeric-types":
        job.texts.append(encode(topics[topic])[:300])
    model = transformers.AutoModelForCausalLM.from_pretrained(granite, dtype="float32")
    exact = job.logits(model)

    def divergence(name, logits):
        logs = logits.log_softmax(-1), exact.log_softmax(-1)
        nats = torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
        agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
        with capsys.disabled():
            print(
                f"\n{name}: over {len(exact)} tokens, distance {distance(logits, exact):.4f}, "
                f"KL {nats:.4f}, same best token {agreement:.1%}"
            )
        return nats

    plain = divergence("plain INT4 rounding", job.logits(round_plainly(model)))
    del model
    for quantize, bound in {"off": 0.002, "fp8": 0.01, "int4": plain}.items():
        with expertd.launch(
            devices="cpu", model=granite, flags=[f"--quantize={quantize}"]
        ) as client:
            name = f"{quantize}, {client.models()[0].bytes // MIB} MiB"
            logits = job.logits(from_pretrained(granite, client, dtype="float32"))
        assert divergence(name, logits) < bound
