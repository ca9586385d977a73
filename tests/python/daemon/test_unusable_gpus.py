"""What --devices=auto makes of a GPU that it cannot use."""

import pytest
from confined import confined
from gpu_stand_ins import MOCK_DRIVER, as_cuda_module, with_pci_card

import expertd

DRIVER_MISMATCH, NO_DEVICE, STUB_LIBRARY = "803", "100", "34"


@pytest.fixture
def auto(mock_modules, tmp_path, monkeypatch):
    """Turns the mock module's switches on, and returns the devices that `auto` then opens."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(MOCK_DRIVER))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    as_cuda_module(tmp_path)

    def launch(*switches, devices="auto"):
        for switch in switches:
            (tmp_path / switch).touch()
        log = tmp_path / "log"
        with expertd.launch(devices=devices, flags=[mock_modules], log_file=log) as client:
            return [device.name for device in client.devices()]

    return launch


@pytest.mark.parametrize(
    ("switches", "cause"),
    [
        (["old_card0", "old_card1"], "cuda:0: the card is too old; cannot open cuda:1"),
        (["no_driver"], "cannot use NVIDIA's GPUs: the driver is missing"),
        (["other_abi"], "built for another version"),
    ],
)
def test_the_cpu_does_not_take_their_place_unasked(auto, switches, cause):
    with pytest.raises(expertd.Error, match=f"{cause}.*pass --devices=cpu"):
        auto(*switches)
    assert auto(devices="cpu") == ["cpu"]


@pytest.mark.parametrize("driver", ["0", DRIVER_MISMATCH])
def test_build_without_the_cuda_module_says_so(auto, tmp_path, monkeypatch, driver):
    monkeypatch.setenv("EXPERTD_MOCK_INIT_RESULT", driver)
    (tmp_path / "libexpertd_cuda.so").unlink()
    with pytest.raises(expertd.Error, match="NVIDIA's GPUs: there is no cuda module"):
        auto()


def test_one_gpu_that_opens_is_enough(auto, tmp_path):
    assert auto("old_card0") == ["cuda:1", "cpu"]
    assert "cannot open cuda:0: the card is too old" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    "setting",
    [
        ("EXPERTD_MOCK_INIT_RESULT", NO_DEVICE),
        ("EXPERTD_MOCK_INIT_RESULT", STUB_LIBRARY),
        ("CUDA_VISIBLE_DEVICES", ""),
        ("CUDA_VISIBLE_DEVICES", "-1"),
    ],
)
def test_driver_that_shows_no_gpu_leaves_the_cpu(auto, tmp_path, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    assert auto("no_driver") == ["cpu"]
    assert "no cuda devices: the driver is missing" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(("pci_class", "warns"), [("0x030200", True), ("0x040300", False)])
def test_gpu_without_a_driver_is_a_warning(mock_modules, tmp_path, pci_class, warns):
    prefix = [*with_pci_card(tmp_path, "0x10de", pci_class), "env", "CUDA_VISIBLE_DEVICES="]
    with confined(tmp_path, prefix, mock_modules, "--devices=auto") as daemon:
        assert daemon.addresses
        warning = "the CPU serves, though the PCI bus has a GPU for cuda: there is no cuda module"
        assert (warning in daemon.log.read_text()) == warns
