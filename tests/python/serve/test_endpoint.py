"""expertd-serve with the real vLLM, on the CPU."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket

import pytest
from families import CASES, GRANITE, make_model, save_tokenizer
from integrations.test_vllm import vllm  # noqa: F401
from integrations.vllm_newest import with_newest
from supervised import Supervised

pytestmark = pytest.mark.slow


class Server(Supervised):
    def __init__(self, engine, log, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]
        command = [engine.python, "-m", "expertd.serve", *arguments, "--enforce-eager"]
        command += ["--host=127.0.0.1", f"--port={self._port}", "--max-model-len=256"]
        # The granite fixture has downloaded it.
        variables = engine.environment(None) | {"HF_HUB_OFFLINE": "1"}
        super().__init__(command, variables, log, patience=1800)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=600))

    def accepter_of(self, connection):
        client = connection.sock.getsockname()
        (process,) = [p for p in self.family() if client in [c.raddr for c in p.net_connections()]]
        return process


@pytest.fixture
def serve(vllm, tmp_path):  # noqa: F811
    return lambda *arguments: Server(vllm, tmp_path / "log", *arguments)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    make_model(CASES["mixtral"], runnable=True).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def post(connection, path, **request):
    headers = {"Content-Type": "application/json"}
    connection.request("POST", path, json.dumps({"temperature": 0} | request), headers)
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body
    return json.loads(body)["choices"][0]


def until_listening(server, connection):
    def connected():
        assert server.process.poll() is None, server.output
        with contextlib.suppress(ConnectionRefusedError):
            connection.connect()
            return True

    server.until(connected)


def test_granite_answers_a_chat_request_before_and_after_its_daemon_is_killed(serve, granite):
    messages = [{"role": "user", "content": "What is the capital of France?"}]

    def chat():
        with server.connect() as connection:
            until_listening(server, connection)
            request = {"model": GRANITE, "messages": messages, "max_tokens": 16}
            return post(connection, "/v1/chat/completions", **request)["message"]["content"]

    with serve(GRANITE, "--gpu-memory-utilization=0.25", "--no-enable-prefix-caching") as server:
        answer = chat()
        assert "Paris" in answer
        assert "24 layers" in server.expect(r".*in expertd.*")
        os.kill(server.daemon(), signal.SIGKILL)
        assert chat() == answer
        server.daemon(2)
        server.signal_group(signal.SIGINT)
        assert server.wait() == 0


@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_replicas_share_an_endpoint_and_end_together(release, vllm, small, tmp_path):  # noqa: F811
    engine = with_newest(vllm) if release == "newest" else vllm
    arguments = small, "--replicas=2", "--kv-cache-memory-bytes=64M"
    with Server(engine, tmp_path / "log", *arguments) as server:
        server.expect("Application startup complete", 2)
        texts, samples = {}, {}
        sampled = {"prompt": "3 4 5", "temperature": 2, "max_tokens": 32, "ignore_eos": True}
        with contextlib.ExitStack() as stack:
            # A replica that is slow to accept its turn loses it, so this may take more than two.
            for _ in range(16):
                connection = stack.enter_context(server.connect())
                until_listening(server, connection)
                sample = post(connection, "/v1/completions", **sampled)["text"]
                replica = server.accepter_of(connection)
                samples.setdefault(replica, sample)
                texts[replica] = post(connection, "/v1/completions", prompt="3 4 5")["text"]
                if len(texts) == 2:
                    break
        (replica, first), (_, second) = texts.items()
        assert first and first == second
        assert len(set(samples.values())) == 2, "the replicas draw the same random numbers"
        replica.kill()
        assert server.wait() == 1
        assert re.search(r"replica \d has ended", server.output)


def test_vllm_refuses_a_bad_argument_and_the_daemon_stops(serve, small):
    with serve(small, "--no-such-flag") as server:
        assert server.wait() == 1
        assert "unrecognized arguments: --no-such-flag" in server.output
