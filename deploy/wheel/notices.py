"""notices.py WHEEL BUILD: gives an unpacked wheel the notices of the libraries that it carries.

It fails if it finds none for one of them.
"""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

# Debian packages whose code is compiled into the programs, and so is in no bundled file.
_COMPILED_IN = ("nlohmann-json3-dev",)
_COMMON_LICENSES = Path("/usr/share/common-licenses")


def _dpkg_query(*arguments: str) -> str:
    return subprocess.check_output(["dpkg-query", *arguments], text=True)


def _package_of(bundled: Path) -> str:
    # auditwheel has put a digest in the name. The folder tells it from a 32-bit library's.
    name = re.sub(r"-[0-9a-f]{8}(?=\.)", "", bundled.name)
    return _dpkg_query("--search", f"*-linux-gnu/{name}").partition(":")[0]


def _add_debian_package(package: str, folder: Path) -> str:
    """Returns the name and version of its source package."""
    notice = Path("/usr/share/doc", package, "copyright")
    shutil.copy(notice, folder / f"{package}.txt")
    # A notice refers to the texts of common licences, and does not repeat them.
    for text in _COMMON_LICENSES.iterdir():
        if re.search(rf"{re.escape(str(text))}(?![\w-]|\.\d)", notice.read_text()):
            (folder / _COMMON_LICENSES.name).mkdir(exist_ok=True)
            shutil.copy(text, folder / _COMMON_LICENSES.name)
    source = "--showformat=${source:Package} ${source:Version}\n"
    return _dpkg_query("--show", source, package).splitlines()[0]


def _cuda_license(build: Path) -> Path:
    """Of the toolkit that CMake has found, whose runtime is linked into the CUDA module."""
    cache = (build / "CMakeCache.txt").read_text()
    (compiler,) = re.findall(r"^CMAKE_CUDA_COMPILER:\w+=(.*)", cache, flags=re.MULTILINE)
    toolkit = Path(compiler).resolve().parents[1]
    # Where NVIDIA's installer, its Python packages and its Debian packages leave it.
    places = [
        *toolkit.glob("EULA.txt"),
        *toolkit.glob("dist-info/nvidia_cuda_runtime*/licenses/License.txt"),
        *Path("/usr/share/doc").glob("cuda-cudart-dev-*/copyright"),
    ]
    if not places:
        sys.exit(f"notices.py: the CUDA toolkit in {toolkit} has no EULA.txt")
    return places[0]


def main(wheel: Path, build: Path) -> None:
    (information,) = wheel.glob("*.dist-info")
    folder = information / "licenses/third-party"
    folder.mkdir(parents=True)
    packages = {_package_of(library) for library in (wheel / "expertd.libs").iterdir()}
    lines = [
        f"{package}: {_add_debian_package(package, folder)}\n"
        for package in sorted([*packages, *_COMPILED_IN])
    ]
    heading = "The libraries in this wheel, and the source packages from which they were built:\n\n"
    (folder / "README").write_text(heading + "".join(lines))

    licenses = [file for file in metadata.files("nanobind") or [] if file.name == "LICENSE"]
    shutil.copy(licenses[0].locate(), folder / "nanobind.txt")
    if (wheel / "expertd/lib/expertd/libexpertd_cuda.so").exists():
        shutil.copy(_cuda_license(build), folder / "cuda-runtime.txt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
