"""What --quantize costs in a published model's logits. docs/models.md has the table that it prints."""

import time
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from sharing import MIB, Job, distance

import expertd
from expertd.transformers import from_pretrained

pytestmark = pytest.mark.slow

# The most KL divergence from the f32 model, in nats a token.
BOUNDS = {"off": 0.002, "fp8": 0.01, "int4": 0.05}


def test_granite(granite, capsys):
    job = Job.of_text(granite)
    encode = transformers.AutoTokenizer.from_pretrained(granite).encode
    for topic in "assignment", "comparisons", "exceptions", "execmodel", "import", "numeric-types":
        job.texts.append(encode(topics[topic])[:300])
    exact = job.logits(transformers.AutoModelForCausalLM.from_pretrained(granite, dtype="float32"))
    for quantize, bound in BOUNDS.items():
        start = time.monotonic()
        with expertd.launch(
            devices="cpu", model=granite, flags=[f"--quantize={quantize}"]
        ) as client:
            seconds = time.monotonic() - start
            logits = job.logits(from_pretrained(granite, client, dtype="float32"))
            size = client.models()[0].bytes // MIB
        logs = logits.log_softmax(-1), exact.log_softmax(-1)
        divergence = torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
        agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
        with capsys.disabled():
            print(
                f"\n{quantize}: {size} MiB in {seconds:.1f} s; over {len(exact)} tokens, distance "
                f"{distance(logits, exact):.4f}, KL {divergence:.4f}, same best {agreement:.1%}"
            )
        assert divergence <= bound
