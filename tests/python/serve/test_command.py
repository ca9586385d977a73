"""From expertd-serve's arguments to those of the daemon and vLLM."""

import re
import shutil
import sys
from dataclasses import replace

import pytest

import expertd
from expertd.serve import _command, _memory, _ranks

GIB = 1 << 30


def device(name, total, free=None):
    return expertd.Device(name, "", "", b"", int(total * GIB), int((free or total) * GIB), True)


CPU, H100 = device("cpu", 64), device("cuda:0", 79.6, 79)


def plan(*arguments, device=CPU, count=1):
    devices = [replace(device, name=device.name.replace("0", str(i))) for i in range(count)]
    return _command.make_plan(_command.parse(list(map(str, arguments))), devices)


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """A cache that has revision `v2` of org/tiny, and no network behind it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--org--tiny", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v2").write_text(commit)
    return shutil.copytree(checkpoint, repository / "snapshots" / commit)


def test_vllm_gets_its_arguments_unchanged(checkpoint):
    theirs = ["--port", "9", "-cc.mode=0", "--shutdown_timeout=100", "--hf-token", "--rep=1"]
    ours = "--daemon-flags=--spin_us=0 --model_name='a b'"
    made = plan("--replicas=3", checkpoint, *theirs[:3], ours, *theirs[3:])
    assert made.engines[3:] == ["3", "1", str(checkpoint), *theirs]
    assert made.daemon_flags == [
        f"--model={checkpoint}",
        "--devices=cpu",
        "--spin_us=0",
        "--model_name=a b",
    ]
    assert made.grace > 100 and not made.mps


def test_a_hub_name_is_the_daemons_folder_and_stays_vllms_name(hub, tmp_path):
    made = plan("org/tiny", "--revision", "v2", f"--download-dir={tmp_path}")
    assert made.daemon_flags[0] == f"--model={hub}"
    assert made.engines[5] == "org/tiny"
    with pytest.raises(expertd.Error, match="'org/tiny' is no folder, and could not be had"):
        plan("org/tiny", f"--download-dir={tmp_path}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: MODEL"),
        (["m", "--replicas=0"], "'0' is not a whole number of 1 or more"),
        (["m", "--replicas=two"], "'two' is not a whole number"),
        (["--port", "8000", "m"], "MODEL must come before vLLM's arguments, such as --port"),
        (["m", "--model", "n"], "--model is not taken"),
        (["m", "--daemon-flags='open"], "No closing quotation"),
        (["m", "--daemon-flags=--parent-fd=3"], "--parent-fd=3 would leave vLLM without"),
        (["m", "--daemon-flags=--shard=0/2"], "--shard=0/2 would leave vLLM without its daemon"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        _command.parse(arguments)
    assert message in capsys.readouterr().err


def test_bad_models(checkpoint, tmp_path):
    for model in "", tmp_path / "absent", checkpoint / "config.json":
        with pytest.raises(expertd.Error, match="is neither a folder nor a Hub name"):
            plan(model)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(expertd.Error, match=r"cannot be served: .*llama"):
        plan(tmp_path)


def test_vllm_and_the_plugin_must_be_there(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(expertd.Error, match="has no vLLM"):
        _command._check_vllm()
    site = tmp_path / "site"
    (site / "vllm").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [str(site)])
    with pytest.raises(expertd.Error, match="cannot find expertd's plugin"):
        _command._check_vllm()
    record = tmp_path / "records/expertd-1.dist-info"
    record.mkdir(parents=True)
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\nexpertd = a:b\n")
    sys.path.append(str(record.parent))
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    with pytest.raises(expertd.Error, match="does not list expertd"):
        _command._check_vllm()
    monkeypatch.setenv("VLLM_PLUGINS", "other,expertd")
    _command._check_vllm()


def test_on_a_gpu_the_daemon_is_sized_unless_the_user_has_done_so(checkpoint, caplog):
    caplog.set_level("INFO")
    _, devices, tokens, budget = plan(checkpoint, device=H100).daemon_flags
    assert [devices, tokens] == ["--devices=cuda:0,cpu", "--reserve_tokens=8192"]
    assert 68 << 10 < int(budget.removeprefix("--budget_mib=")) < 72 << 10
    (line,) = caplog.messages
    assert "GiB of cuda:0 to hold all" in line and f"({tokens} {budget})" in line
    own = ["--budget_mib", "9", "--devices=cuda:0", "--reserve-tokens=5"]
    assert plan(checkpoint, f"--daemon-flags={' '.join(own)}", device=H100).daemon_flags[1:] == own


@pytest.mark.parametrize(
    ("card", "arguments", "tokens"),
    [
        (24, [], 2048),
        (180, [], 16384),
        (80, ["--performance-mode", "throughput"], 16384),
        (24, ["--max-num-batched-tokens=32K"], 32768),
        (24, ["--max_num_batched_tokens", "1.5k"], 1500),
        (24, ["--max-num-batched-tokens=many"], 2048),  # vLLM refuses it.
    ],
)
def test_the_workspace_follows_vllms_batch(card, arguments, tokens, checkpoint):
    flags = plan(checkpoint, *arguments, device=device("cuda:0", card)).daemon_flags
    assert f"--reserve_tokens={tokens}" in flags


def test_the_budget_is_for_the_experts_as_quantised(checkpoint, monkeypatch):
    monkeypatch.setattr(
        _memory, "share_gpu", lambda _, experts, *rest: _memory.Shares(experts << 20, 0, True)
    )
    plans = [
        plan(checkpoint, f"--daemon-flags=--quantize={q}", device=H100) for q in ("off", "fp8")
    ]
    plain, fp8 = (int(one.daemon_flags[3].removeprefix("--budget_mib=")) for one in plans)
    assert 0.5 * plain < fp8 < 0.6 * plain


def test_a_kv_cache_that_takes_the_whole_card_leaves_the_experts_to_the_cpu(
    checkpoint, mock_modules
):
    flags = plan(
        checkpoint, "--kv-cache-memory-bytes=23G", device=device("mock:0", 24)
    ).daemon_flags
    assert flags[-1] == "--budget_mib=0"
    with expertd.launch(devices="mock:0,cpu", flags=[mock_modules, flags[0], *flags[2:]]) as client:
        assert {layer.experts.device for layer in client.models()[0].layers} == {"cpu"}


def test_only_replicas_on_an_nvidia_gpu_get_an_mps_server(
    checkpoint, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    assert not plan(checkpoint, "--replicas=2", device=H100).mps
    assert "nvidia-cuda-mps-control is not installed" in caplog.text
    (tmp_path / "nvidia-cuda-mps-control").touch(0o755)
    assert plan(checkpoint, "--replicas=2", device=H100).mps
    assert not plan(checkpoint, device=H100).mps
    assert not plan(checkpoint, "--replicas=2", device=device("hip:0", 192)).mps
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert not plan(checkpoint, "--replicas=2", device=H100).mps


def test_replicas_divide_what_the_daemon_leaves():
    loaded = device("cuda:0", 100, 40)
    assert _memory.engine_fraction(loaded, None, 2) == pytest.approx(0.155)
    assert _memory.engine_fraction(loaded, 0.96, 2) == pytest.approx(0.175)
    assert _memory.engine_fraction(loaded, 0.2, 2) == pytest.approx(0.095)
    assert _memory.engine_fraction(device("cpu", 100, 40), None, 1) == pytest.approx(0.32)
    with pytest.raises(expertd.Error, match=r"8\.0 GiB free beside the daemon"):
        _memory.engine_fraction(device("cuda:0", 100, 8), None, 2)


@pytest.mark.parametrize(
    ("arguments", "gpus", "expected"),
    [
        ("", 1, ""),
        ("-tp 2", 2, "--ranks=a+b"),
        ("-tp 2", 0, ""),
        ("-dp=2 -dpa 10.0.0.1 -tp 2 -ep", 4, "--ranks=a+b+c+d"),
        ("-pp 3", 3, "--ranks=a=0-2,b=3-6,c=7-"),
        ("-pp 2 -dp 2", 4, "--ranks=a+c=0-4,b+d=5-"),
        ("--tensor-parallel-size=4 --nnodes=2 --node-rank=1", 2, "--shard=1/2 --ranks=a+b"),
        ("-tp 2 -pp 2 -n 2 -r 1", 2, "--ranks=a+b=5-"),
        ("-tp 2 -pp 2 -dp 2 -n 4 -r 2", 2, "--shard=1/2 --ranks=a+b=0-4"),
        ("-pp 2 -n 2", 0, "--ranks=cpu=0-4"),
        ("-dp 6 -dpl 2 -dpr 4", 2, "--shard=2/3 --ranks=a+b"),
        ("-dp 4 --data-parallel-rank 3", 1, "--shard=3/4 --ranks=a"),
    ],
)
def test_the_daemon_is_arranged_as_the_ranks_are(arguments, gpus, expected):
    ranks = _ranks.Ranks.of(_command._peek(arguments.split(), *_ranks.ARGUMENTS))
    assert " ".join(ranks.daemon_flags("abcd"[:gpus], layers=10)) == expected


def test_each_ranks_gpu_has_a_budget_and_a_later_machine_no_endpoint(checkpoint):
    made = plan(checkpoint, "-tp", 4, "--nnodes=2", "--node-rank=1", device=H100, count=3)
    *flags, budgets = made.daemon_flags[1:]
    assert flags[:3] == ["--devices=cuda:0,cuda:1,cpu", "--shard=1/2", "--ranks=cuda:0+cuda:1"]
    assert re.fullmatch(r"--budget_mib=cuda:0=(\d+),cuda:1=\1", budgets)
    assert made.engines[4] == "2" and made.engines[-1] == "--headless"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-tp 4", "4 ranks here, but the daemon has 3 GPU"),
        ("-tp two", "--tensor-parallel-size is 'two'"),
        ("-tp 3 -n 2", "do not make 2 machine"),
        ("-dp 3 -dpl 2", "are no even part of the 3"),
        ("-pp 2", "1 layers do not make 2 stages"),
        ("-tp 2 --replicas=2", "use --data-parallel-size"),
        ("-tp 2 --distributed-executor-backend ray", "with --nnodes"),
    ],
)
def test_ranks_that_cannot_be_arranged(arguments, cause, checkpoint):
    with pytest.raises(expertd.Error, match=cause):
        plan(checkpoint, *arguments.split(), device=H100, count=3)
