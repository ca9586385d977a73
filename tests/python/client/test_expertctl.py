"""expertctl, with files as NumPy saves them."""

import io
import itertools
import json
import re
import subprocess

import numpy as np
import pytest
import reference
import torch
from reference import assert_routing, randn

import expertd
from expertd import _programs

LOGITS = randn(5, 12, dtype=torch.float16).float().numpy()


@pytest.fixture
def ctl(client, tmp_path):
    def run(*arguments, status=0, stdin=b""):
        command = [_programs.path("expertctl"), f"--address={client.address}", *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, cwd=tmp_path, timeout=120)
        assert done.returncode == status, done.stderr
        if "--json" in arguments:
            return json.loads(done.stdout)
        return (done.stderr if status else done.stdout).decode()

    return run


def saved(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, np.asanyarray(array), version)
    return stream.getvalue()


def with_header(text):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def with_shape(shape):
    return with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}")


def routing_of(result):
    return torch.tensor(result["topk_weights"]), torch.tensor(result["topk_ids"])


def test_health(ctl, tmp_path):
    assert ctl("health") == "serving\n"
    assert ctl("--json", "health")["serving"]
    absent = f"--address=unix:{tmp_path}/absent"
    assert ctl("health", absent, "--json", status=1)["serving"] is False
    assert "absent" in ctl("devices", absent, status=1)


def test_listings(ctl, client):
    assert ctl("devices", "--json")["devices"][0]["isa"] == client.devices()[0].isa
    assert ctl("devices").splitlines()[1].startswith("cpu ")
    assert ctl("models", "--json")["models"][0]["fingerprint"] == client.models()[0].fingerprint
    assert ctl("models").splitlines()[1].split()[:5] == ["tiny", "qwen3_moe", "1", "8", "2"]


def test_bench(ctl):
    rows = ctl("bench", "--json", "--calls=3", "--tokens=1,4", "--duration=100s")["results"]
    assert [(row["call"], row["tokens"], row["door"]) for row in rows] == [
        ("empty", 0, "unary"),
        *itertools.product(("topk_softmax", "moe_layer"), (1, 4), ("unary", "stream", "ring")),
    ]
    assert all(row["calls"] == 3 and row["batch_calls"] == 1 for row in rows[1:])
    assert all(row["kernels"] and row["gb_per_s"] > 0 and row["device_us"] > 0 for row in rows[1:])
    assert len(ctl("bench", "--calls=1", "--ops=empty").splitlines()) == 2


class TestBenchAtADaemonsLimits:
    @pytest.fixture
    def client(self):
        flags = ["--max_call_tokens=64"]
        with expertd.launch(devices="cpu", flags=flags) as limited:
            yield limited

    def test_a_row_that_fails_leaves_those_before_it(self, ctl):
        flags = ["--ops=topk_softmax", "--doors=ring", "--calls=3"]
        assert "max_call_tokens" in ctl("bench", *flags, status=1)
        rows = ctl("bench", "--json", *flags, status=1)["results"]
        assert [row["tokens"] for row in rows] == [1, 16]


@pytest.mark.parametrize("merge", [True, False])
def test_bench_of_several_clients(ctl, merge):
    flags = ["--ops=walk", "--tokens=4", "--clients=1,6", "--doors=auto", f"--merge={merge}"]
    alone, several = ctl("bench", "--json", *flags)["results"]
    assert (alone["clients"], several["clients"], several["door"]) == (1, 6, "ring")
    assert alone["batch_calls"] == pytest.approx(1)
    assert (several["batch_calls"] > 1.001) == merge


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", "<f4", "<f8", ">f2", ">f4", ">f8"])
def test_route_reads_every_float_layout(ctl, tmp_path, dtype, order, version):
    (tmp_path / "a b.npy").write_bytes(saved(LOGITS.astype(dtype, order=order), version))
    result = ctl("route", "--renormalize", "a b.npy", "--k=3", "--json")
    assert_routing(routing_of(result), reference.topk_softmax(LOGITS, 3, renormalize=True))


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (saved([0.0, 3, 1, 2]), [[1, 3]]),
        (saved(np.empty((0, 4))), []),
        (saved([[-1e300, 1e300, -np.inf, 0], [np.nan, 1, 2, 3]]), [[1, 0], [0, 1]]),
        (with_shape("(1L, 2L)") + np.float32([1, 2]).tobytes(), [[1, 0]]),
    ],
    ids=["one dimension", "no tokens", "beyond float32", "Python 2"],
)
def test_route_reads_a_pipe(ctl, content, ids):
    assert ctl("route", "/dev/stdin", "--k=2", "--json", stdin=content)["topk_ids"] == ids


def test_route_prints_a_table(ctl):
    text = ctl("route", "/dev/stdin", "--k=2", stdin=saved([1.0, 1.0]))
    assert text == "TOKEN  IDS  WEIGHTS\n0      0 1  0.5 0.5\n"


def test_route_takes_logits_too_large_for_one_message(ctl):
    logits = np.zeros((1100, 4096), np.float16)
    logits[np.arange(1100), np.arange(1100) * 3] = 1
    result = ctl("route", "/dev/stdin", "--k=1", "--json", stdin=saved(logits))
    assert result["topk_ids"] == [[3 * token] for token in range(1100)]


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "sigmoid", "bias": LOGITS[0], "n_group": 4, "topk_group": 2, "scale": 2.5},
        {"n_group": 4, "topk_group": 1, "group_scoring": "top2_sum", "expert_scale": LOGITS[1]},
        {"bias": LOGITS[0], "bias_mode": "logits", "softcap": 2, "rank_by_logits": True},
        {"shared_slots": 1, "scale": 2, "defer_scale": True, "is_padding": LOGITS[:, 0] > 0},
        {"input_ids": np.int32([1, 0, 1, 1, 0]), "tid2eid": np.int32([[5, 4, 3], [0, 11, 2]])},
    ],
)
def test_route_options(ctl, client, tmp_path, options):
    flags = []
    for name, value in options.items():
        if isinstance(value, np.ndarray):
            np.save(tmp_path / name, value.astype(value.dtype.newbyteorder(">"), order="F"))
            value = f"{name}.npy"
        flags.append(f"--{name}={value}")
    result = ctl("route", "/dev/stdin", "--k=3", "--json", *flags, stdin=saved(LOGITS))
    assert_routing(routing_of(result), client.route(LOGITS, 3, **options))


BAD_FILES = {
    "is empty": b"",
    "is not a .npy file": b"0.5,1.5,2.5\n",
    "is a zip archive": b"PK\x03\x04",
    "format version 9": b"\x93NUMPY\x09\x00",
    "its header has 10 of": saved(LOGITS)[:20],
    "the limit is 1048576": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    "its data has 239 of 240 bytes": saved(LOGITS)[:-1],
    "its data has 0 of 4294967296 bytes": with_shape((1 << 18, 1 << 12)),
    "limit of 1073741824 elements": with_shape((1 << 32, 1 << 32)),
    "impossible size '-1'": with_shape((-1, 4)),
    "no 'descr'": with_header("{}"),
    "goes on after its array": saved(LOGITS) * 2,
    "holds int64, but logits must be floats": saved([[1, 2]]),
    "dtype '<c8'": saved(LOGITS.astype(np.complex64)),
    "dtype '|O'": saved(np.array([None])),
    "bfloat16": saved(np.zeros(4, "V2")),
    "holds records": saved(np.zeros(4, [("é中", "f4")]), (3, 0)),
    "has shape [1,5,12]": saved(LOGITS[None]),
    "has shape []": saved(1.0),
    "up to 1048576 tokens": with_shape((1 << 29, 0)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(ctl, tmp_path, cause):
    (tmp_path / "bad.npy").write_bytes(BAD_FILES[cause])
    error = ctl("route", "bad.npy", status=1)
    assert "bad.npy " in error and cause in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "usage"),
        (["route"], "usage"),
        (["health", "now"], "usage"),
        (["heal"], "no command 'heal'"),
        (["heal", "--help"], "no command 'heal'"),
        (["route", "absent.npy"], "absent.npy cannot be opened"),
        (["route", "."], "directory"),
        (["route", "/dev/stdin", "--k=13"], "logits has 12"),
        (["route", "/dev/stdin", "--k=-1"], "--k is -1"),
        (["route", "/dev/stdin", "--scoring=tanh"], "--scoring is 'tanh'"),
        (["bench", "--tokens=x"], "--tokens has 'x'"),
        (["bench", "--doors=back"], "--doors has 'back'"),
        (["bench", "--clients=0"], "--clients is 0"),
        (["bench", "--tokens="], "--tokens is empty"),
        (["bench", "--gap=inf"], "--gap is inf"),
        (["bench", "--duration=-1s"], "--duration is -1s"),
        (["bench", "--ops=moe_layer", "--layer=9"], "no MoE layer 9"),
    ],
)
def test_bad_arguments(ctl, arguments, cause):
    assert cause in ctl(*arguments, status=1, stdin=saved(LOGITS))


def flags_in(text):
    return set(re.findall(r"^ +--(\w+)", text, re.MULTILINE))


def test_help_shows_a_commands_own_flags(ctl):
    assert flags_in(ctl("top", "--help")) == {"interval", "count"}
    assert flags_in(ctl("-h", "--device", "top", "selftest")) == {"device"}
    assert flags_in(ctl("load", "--help")) == set()
    assert "--k=8\n" in ctl("route", "--help")
    assert "--help cannot be opened" in ctl("route", "--", "--help", status=1)


def test_every_flag_is_in_some_help(ctl):
    overview = ctl("--help")
    commands = re.findall(r"^  (\w+)", overview, re.MULTILINE)
    listed = flags_in(overview).union(*(flags_in(ctl(each, "--help")) for each in commands))
    # Abseil's own list, which ends with status 1.
    everything = subprocess.run([_programs.path("expertctl"), "--helpfull"], capture_output=True)
    files = everything.stdout.decode().split("Flags from ")
    ours = "".join(each for each in files if "client/cli/" in each.partition("\n")[0])
    assert listed == set(re.findall(r"^    --(\w+) \(", ours, re.MULTILINE))
