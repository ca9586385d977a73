"""A daemon that dies and comes back, under the real vLLM."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from families import CASES, make_model, save_tokenizer
from test_vllm import in_process, run_python, small, vllm  # noqa: F401

import expertd

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("overlapping", [False, True])
def test_no_request_is_lost(overlapping, in_process, small, tmp_path):  # noqa: F811
    make_model(CASES["qwen3"]).save_pretrained(tmp_path)
    script = Path(__file__).with_name("vllm_restarts.py")
    arguments = script, small.folder, tmp_path, "async" if overlapping else "sync"
    output = run_python(in_process, f"unix:{tmp_path}/s", *arguments)
    assert f"no request was lost; overlapping steps: {1 + overlapping}" in output


def fetch(port, path, body=None):
    """The status, or None if nothing listens, and the reply."""
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}",
        body and json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=600) as reply:
            return reply.status, reply.read()
    except urllib.error.URLError as error:
        return getattr(error, "code", None), None


def test_a_server_is_unready_without_its_daemon_and_keeps_its_requests(vllm, small, tmp_path):  # noqa: F811
    save_tokenizer(small.folder)
    address, log = f"unix:{tmp_path}/s", tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(vllm.python, "-m", "vllm.entrypoints.openai.api_server", f"--model={small.folder}"),
        *("--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--max-model-len=512"),
        *("--gpu-memory-utilization=0.1", f"--kv-cache-memory-bytes={64 << 20}"),
    ]

    def wait_for(condition):
        deadline = time.monotonic() + 1800
        while not condition():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)

    def complete():
        body = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        status, reply = fetch(port, "/v1/completions", body)
        assert status == 200, log.read_text()
        return json.loads(reply)["choices"][0]["text"]

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        with expertd.launch(devices="cpu", model=small.folder, listen=[address]):
            output = stack.enter_context(log.open("w"))
            variables = vllm.environment(address)
            server = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
            stack.enter_context(server)
            stack.callback(server.terminate)
            wait_for(lambda: fetch(port, "/health")[0] == 200)
            expected = complete()

        assert fetch(port, "/health")[0] == 503
        pending = pool.submit(complete)
        wait_for(lambda: "Requests wait for expertd" in log.read_text())
        assert fetch(port, "/health")[0] == 503 and not pending.done()
        with expertd.launch(devices="cpu", model=small.folder, listen=[address]):
            assert pending.result() == expected
            assert fetch(port, "/health")[0] == 200
