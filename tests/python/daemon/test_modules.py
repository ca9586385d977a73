"""Which kernel modules a daemon loads."""

import pytest

import expertd


def test_module_of_another_build_is_refused(mock_modules, tmp_path):
    (tmp_path / "other_abi").touch()
    with pytest.raises(expertd.Error, match=r"libexpertd_mock\.so was built for another version"):
        expertd.launch(devices="mock:0", flags=[mock_modules])
