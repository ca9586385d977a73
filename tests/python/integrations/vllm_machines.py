"""vllm_machines.py FOLDER PYTHON PARALLELISM: expertd-serve on two machines, with one rank each.

Each machine is a network namespace with shared memory of its own. test_vllm_ranks.py runs this in
namespaces of its own too, so it changes nothing outside its folder.
"""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from supervised import Supervised

import expertd

folder, python, parallelism = Path(sys.argv[1]), *sys.argv[2:]
HEAD = "10.0.0.1"


def run(command):
    subprocess.run(command.split(), check=True)


def start(node):
    flags = f"--{parallelism}-parallel-size=2 --nnodes=2 --node-rank={node} --master-addr={HEAD}"
    flags += " --max-model-len=128 --kv-cache-memory-bytes=64M --gpu-memory-utilization=0.1"
    flags += f" --no-enable-prefix-caching --daemon-flags=--spin_us=0 --host={HEAD}"
    flags += " --enforce-eager"
    flags += " --worker-extension-cls=vllm_cpu_worker.Extension" * (parallelism != "tensor")
    machine = ["ip", "netns", "exec", "second"] if node else ["unshare", "--mount"]
    machine += ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
    command = [*machine, python, "-m", "expertd.serve", folder / "m", *flags.split()]
    own = {"VLLM_HOST_IP": f"10.0.0.{node + 1}", "GLOO_SOCKET_IFNAME": f"eth{node}"}
    return Supervised(command, os.environ | own, folder / f"{node}.log", patience=1500)


def complete(prompt):
    """None if the server fails the request."""
    request = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "prompt_logprobs": 0}
    with contextlib.closing(http.client.HTTPConnection(HEAD, 8000, timeout=600)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(request), headers)
        response = connection.getresponse()
        return json.load(response)["choices"][0] if response.status == 200 else None


def log_probabilities(prompt):
    scored = complete(prompt)["prompt_logprobs"][1:]
    return [each[str(token)]["logprob"] for each, token in zip(scored, prompt[1:], strict=True)]


def holdings(node):
    """The layers and the experts that a machine's daemon has."""
    with expertd.connect(node.expect(r"is ready at (\S+)"), alone=True) as client:
        return {
            (layer.layer, layer.experts.first_expert + expert)
            for layer in client.models()[0].layers
            for expert in range(layer.experts.experts)
        }


def main(stack):
    run("mount -t tmpfs none /run")
    run("ip netns add second")
    run("ip link add eth0 type veth peer name eth1 netns second")
    for node, where in enumerate(["", "-n second"]):
        run(f"ip {where} address add 10.0.0.{node + 1}/24 dev eth{node}")
        for link in "lo", f"eth{node}":
            run(f"ip {where} link set {link} up")
    first, second = (stack.enter_context(start(node)) for node in range(2))
    assert holdings(first).isdisjoint(holdings(second))
    first.until(
        lambda: "startup complete" in first.output or first.process.poll() or second.process.poll()
    )
    assert "startup complete" in first.output, first.output + second.output

    expected = torch.load(folder / "expected.pt")
    texts = torch.tensor(expected["texts"])
    rounded, exact = (
        expected[name].log_softmax(-1).view(*texts.shape, -1)[:, :-1].gather(2, texts[:, 1:, None])
        for name in ("rounded", "exact")
    )
    found = torch.tensor([log_probabilities(text) for text in expected["texts"]])
    distances = [float((each - exact[..., 0]).norm()) for each in (found, rounded[..., 0])]
    print("Two machines and one are {:.3f} and {:.3f} from f32".format(*distances))
    assert distances[0] <= 1.5 * distances[1]

    # The first machine's rank, which samples, does not hear of this from its own daemon.
    prompt = expected["texts"][0]
    before = complete(prompt)
    os.kill(second.daemon(), signal.SIGKILL)
    if parallelism == "tensor":
        assert complete(prompt) == before
        assert "another rank has lost its experts" in first.output
        for process in second.family():
            process.kill()
    assert complete(prompt) is None
    assert first.wait() == 1


if __name__ == "__main__":
    with contextlib.ExitStack() as owner:
        main(owner)
