"""Makes a machine seem to have an NVIDIA GPU, or other kernel settings."""

import subprocess

import pytest

from expertd import _programs

BUILD = _programs.path("expertd").resolve().parents[1]
MOCK_DRIVER = BUILD / "tests/ordered/mock_driver"  # The folder of a libcuda.so.1.


def as_cuda_module(folder):
    """Puts the mock module in the CUDA module's place. Its switches are files in `folder`."""
    (folder / "libexpertd_cuda.so").symlink_to(BUILD / "lib/expertd-test/libexpertd_mock.so")
    (folder / "as_cuda").touch()


def with_mount(source, target):
    """A command's prefix: in a namespace of its own, it finds `source` at `target`."""
    script = 'mount --bind "$0" "$1" && shift && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(source), target]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip(f"cannot mount over {target}")
    return prefix


def with_pci_card(folder, vendor, pci_class):
    """A command's prefix: it finds only this card on the bus."""
    card = folder / "bus/0000:01:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text(vendor + "\n")
    (card / "class").write_text(pci_class + "\n")
    return with_mount(card.parent, "/sys/bus/pci/devices")
