"""TLS, who may use the sockets, and who may change the models."""

import grp
import os
import subprocess
import tempfile

import pytest

import expertd
from expertd import _programs


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """NAME.crt and NAME.key, for "ca", the "daemon" and "client" that it signed, and "stranger"."""
    folder = tmp_path_factory.mktemp("pem")
    for name in ("ca", "daemon", "client", "stranger"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        command += f"-subj /CN={name} -keyout {name}.key -out {name}.crt"
        if name in ("daemon", "client"):
            command += " -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def launch(pem, *flags, cert="daemon.crt", key="daemon.key"):
    flags = [f"--tls_cert={pem / cert}", f"--tls_key={pem / key}", *flags]
    return expertd.launch(devices="cpu", listen="127.0.0.1:0", flags=flags, log_file=os.devnull)


def test_tls(pem, monkeypatch):
    with launch(pem) as daemon:
        address = daemon.addresses[1]
        with expertd.connect(address, tls_ca=pem / "ca.crt") as client:
            assert client.devices()[0].name == "cpu"
        for options in ({}, {"tls_ca": pem / "stranger.crt"}):
            with pytest.raises(expertd.Error, match="UNAVAILABLE"):
                expertd.connect(address, **options)
        monkeypatch.setenv("EXPERTD_TLS_CA", str(pem / "ca.crt"))
        for each in daemon.addresses:
            subprocess.run([_programs.path("expertctl"), f"--address={each}", "health"], check=True)


def test_client_certificates(pem):
    def connect(name):
        own = {"tls_cert": pem / f"{name}.crt", "tls_key": pem / f"{name}.key"} if name else {}
        return expertd.connect(daemon.addresses[1], tls_ca=pem / "ca.crt", **own)

    with launch(pem, f"--tls_client_ca={pem}/ca.crt") as daemon:
        for name in (None, "stranger"):
            with pytest.raises(expertd.Error, match="UNAVAILABLE"):
                connect(name)
        with connect("client") as client:
            client.check_health()


def test_who_may_load_and_unload(pem, checkpoint):
    def denied(client):
        for change in (client.load_model, client.unload_model):
            with pytest.raises(expertd.Error, match=r"PERMISSION_DENIED.*--model_admins"):
                change("tiny")

    def connect(name):
        own = {"tls_cert": pem / f"{name}.crt", "tls_key": pem / f"{name}.key"}
        return expertd.connect(daemon.addresses[1], tls_ca=pem / "ca.crt", **own)

    root, authority = f"--model_root={checkpoint.parent}", f"--tls_client_ca={pem}/ca.crt"
    with expertd.launch(devices="cpu", listen="127.0.0.1:0", flags=root) as daemon:
        denied(expertd.connect(daemon.addresses[1]))
    for flags in ([root], [root, authority]):
        with launch(pem, *flags) as daemon:
            denied(connect("client"))
    with launch(pem, root, authority, "--model_admins=client", "--model_admins=x") as daemon:
        denied(connect("daemon"))
        connect("client").load_model("tiny")
        daemon.unload_model("tiny")
    with launch(pem, root, authority, "--model_admins=127.0.0.1") as daemon:
        connect("daemon").load_model("tiny")  # By an alternative name.
    with pytest.raises(expertd.Error, match="--model_admins needs --tls_client_ca"):
        launch(pem, root, "--model_admins=client")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_the_sockets_group_may_call_but_not_load(checkpoint):
    def ctl(*words):
        # The user may not be able to reach the program by its path.
        with _programs.path("expertctl").open("rb") as program:
            command = [f"/proc/self/fd/{program.fileno()}", f"--address=unix:{folder}/s", *words]
            options = {"user": 4321, "group": 4321, "pass_fds": [program.fileno()]}
            return subprocess.run(command, capture_output=True, text=True, **options)

    flags = [f"--model_root={checkpoint.parent}", "--socket_group=4321"]
    with (
        tempfile.TemporaryDirectory() as folder,
        expertd.launch(devices="cpu", model=checkpoint, listen=f"unix:{folder}/s", flags=flags),
    ):
        os.chmod(folder, 0o755)
        assert "tiny" in ctl("models").stdout
        for command in ("load", "unload"):
            assert "PERMISSION_DENIED" in ctl(command, "tiny").stderr


def test_files_as_windows_saves_them(pem):
    for name in ("ca.crt", "daemon.crt", "daemon.key"):
        (pem / f"dos-{name}").write_text((pem / name).read_text(), "utf-8-sig", newline="\r\n")
    with (
        launch(pem, cert="dos-daemon.crt", key="dos-daemon.key") as daemon,
        expertd.connect(daemon.addresses[1], tls_ca=pem / "dos-ca.crt") as client,
    ):
        client.check_health()


def test_bad_files_are_named(pem):
    (pem / "text").write_text("no key\n")
    for files, cause in [
        ({"cert": "absent"}, "cannot read --tls_cert=.*absent: No such file"),
        ({"cert": "text"}, "cannot use --tls_cert=.*text"),
        ({"cert": "."}, "--tls_cert="),
        ({"key": "client.key"}, "cannot use --tls_key=.*mismatch"),
    ]:
        with pytest.raises(expertd.Error, match=cause):
            launch(pem, **files)
    with launch(pem) as daemon:
        for options, cause in [
            ({"tls_ca": pem / "absent"}, "cannot read the TLS CA"),
            ({"tls_ca": pem / "text"}, "is not PEM"),
            ({"tls_ca": pem / "ca.crt", "tls_cert": pem / "client.crt"}, "needs its key"),
        ]:
            with pytest.raises(expertd.Error, match=cause):
                expertd.connect(daemon.addresses[1], **options)


def test_socket_group(tmp_path):
    allowed = [each.gr_gid for each in grp.getgrall()] if os.geteuid() == 0 else os.getgroups()
    group = max([*allowed, os.getegid()])
    for name in (group, grp.getgrgid(group).gr_name):
        with expertd.launch(
            devices="cpu", listen=f"unix:{tmp_path}/s", flags=f"--socket_group={name}"
        ):
            for path in (tmp_path / "s", tmp_path / "s.fd"):
                assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (group, 0o660)
