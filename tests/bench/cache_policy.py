"""The expert cache's policy beside LRU, a fixed hot set and the offline optimum.

It runs on generated traces, on Granite's routing of some prose and some code, and on the files that
are named. A file has a line for each token, with each layer's picks: {"layers": [[3, 17], [0, 5]]}.
"""

import argparse
import inspect
import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

BUILD = Path(__file__).parents[2] / "build"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 1600


def record_granite(texts: dict[Path, str]) -> None:
    """Writes each text's trace to its path. One pass routes a text as decoding it would."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    model = AutoModel.from_pretrained(GRANITE, dtype=torch.float32)
    picks: list[torch.Tensor] = []
    for layer in model.layers:
        # The experts' arguments are the activations, the ids and the weights.
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, a: picks.append(a[1]))
    for path, text in texts.items():
        picks.clear()
        with torch.inference_mode():
            model(tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS], use_cache=False)
        lines = [json.dumps({"layers": token}) for token in torch.stack(picks, 1).tolist()]
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--no-granite", action="store_true", help="spares a download of 2.5 GiB")
    options = parser.parse_args()
    texts = {
        BUILD / "bench/granite-prose.jsonl": topics["execmodel"],
        BUILD / "bench/granite-code.jsonl": inspect.getsource(argparse.HelpFormatter),
    }
    if options.no_granite:
        texts.clear()
    if absent := {path: text for path, text in texts.items() if not path.exists()}:
        record_granite(absent)
    sys.exit(subprocess.call([BUILD / "bin/bench_cache_policy", *options.traces, *texts]))


if __name__ == "__main__":
    main()
