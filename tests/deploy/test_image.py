"""The CPU image under runc, with the chart's arguments, and the CUDA image's install step."""

import json
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import reference
from chart import DEPLOY, container, render

from expertd import _programs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ("buildah", "runc", "debootstrap"))),
        reason="needs root, buildah, runc and debootstrap",
    ),
]

BUILD = _programs.path("expertd").resolve().parents[1]
Image = tuple[str, dict[str, Any]]


def output(*words: str | Path) -> str:
    return subprocess.check_output(words, text=True).strip()


@pytest.fixture(scope="module")
def image(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Image]:
    """Its root folder and settings. Its base is this machine's release, so BUILD's programs run."""
    folder = tmp_path_factory.mktemp("image")

    def buildah(*words: str | Path) -> str:
        return output(
            "buildah",
            f"--root={folder}/store",
            f"--runroot={folder}/run",
            "--storage-driver=vfs",
            *words,
        )

    release = platform.freedesktop_os_release()
    parts = ["--components=main,universe"] if release["ID"] == "ubuntu" else []
    output("debootstrap", "--variant=minbase", *parts, release["VERSION_CODENAME"], folder / "base")
    empty = buildah("from", "scratch")
    buildah("add", empty, folder / "base", "/")
    buildah("config", "--env=PATH=/usr/sbin:/usr/bin", empty)
    buildah("commit", "--rm", empty, "base")
    bases = [f"--build-arg={name}_IMAGE=localhost/base" for name in ("BUILD", "RUNTIME")]
    buildah(
        "bud",
        "--isolation=chroot",
        "--pull-never",
        f"--volume={output('ccache', '--get-config=cache_dir')}:/root/.cache/ccache",
        *bases,
        "-t",
        "expertd",
        "-f",
        DEPLOY / "Dockerfile",
        DEPLOY.parent,
    )
    yield (
        buildah("mount", buildah("from", "--pull-never", "expertd")),
        json.loads(buildah("inspect", "--type=image", "expertd"))["OCIv1"]["config"],
    )
    shutil.rmtree(folder)


def runc(image: Image, bundle: Path, arguments: list[str], mounts: dict[str, Path]) -> list[str]:
    """Its command: a container with a read-only root, no capabilities and its own namespaces."""
    root, settings = image
    bundle.mkdir()
    output("runc", "spec", "--bundle", bundle)
    spec = json.loads((bundle / "config.json").read_text())
    uid, gid = map(int, settings["User"].split(":"))
    spec["root"] = {"path": root, "readonly": True}
    spec["process"] |= {
        "terminal": False,
        "user": {"uid": uid, "gid": gid},
        "args": arguments,
        "env": settings["Env"],
        "capabilities": {},
    }
    spec["mounts"] += [
        {"source": str(source), "destination": target, "options": ["rbind"]}
        for target, source in mounts.items()
    ]
    (bundle / "config.json").write_text(json.dumps(spec))
    return [
        "runc",
        f"--root={bundle}/state",
        "run",
        f"--bundle={bundle}",
        f"expertd-{os.getpid()}-{bundle.name}",
    ]


def test_image_serves_clients_in_other_containers(image: Image, tmp_path: Path) -> None:
    for name in ("models/tiny", "socket"):
        (tmp_path / name).mkdir(parents=True)
    reference.write_checkpoint(tmp_path / "models/tiny")
    for path in (tmp_path / "socket", *(tmp_path / "models/tiny").iterdir()):
        path.chmod(0o777)
    values = {"network": {"insecure": True}, "model": {"volume": {"emptyDir": {}}, "path": "tiny"}}
    arguments = image[1]["Entrypoint"] + container(render(values))["args"]
    mounts = {"/run/expertd": tmp_path / "socket", "/models": tmp_path / "models"}
    command = runc(image, tmp_path / "daemon", arguments, mounts)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("serving on" in json.loads(line)["message"] for line in daemon.stderr)
            demo = ["/mnt/expertd_demo", "--address=unix:/run/expertd/expertd.sock"]
            demo += ["--model=/models/tiny", "--seconds=0"]
            table = output(*runc(image, tmp_path / "demo", demo, mounts | {"/mnt": BUILD / "bin"}))
            bench = ["expertctl", "bench", "--json", "--ops=moe_layer", "--tokens=16", "--calls=50"]
            rows = json.loads(output(*runc(image, tmp_path / "client", bench, mounts)))["results"]
        finally:
            daemon.terminate()
    assert "Every result is within 0.01 of the float64 reference" in table
    assert [(row["door"], row["calls"]) for row in rows] == [
        ("unary", 50),
        ("stream", 50),
        ("ring", 50),
    ]
    assert daemon.returncode == 0


def test_cuda_install_needs_only_the_driver(image: Image, tmp_path: Path) -> None:
    if not (BUILD / "lib/expertd/libexpertd_cuda.so").exists():
        pytest.skip("the CUDA module is not built")
    output(DEPLOY / "install", BUILD, tmp_path / "opt")
    packages = "share/expertd/packages"
    assert (tmp_path / "opt" / packages).read_text() == (
        Path(image[0]) / "opt/expertd" / packages
    ).read_text()
    (tmp_path / "socket").mkdir()
    (tmp_path / "socket").chmod(0o777)
    mounts = {"/opt/expertd": tmp_path / "opt", "/run/expertd": tmp_path / "socket"}
    command = runc(image, tmp_path / "cuda", ["expertd", "--devices=cuda:0"], mounts)
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "driver" in done.stderr
