#!/usr/bin/env python3
"""tidy.py SOURCE...: runs clang-tidy, from the repository's root, after build/ is configured.

Nearly all of a file's time goes to headers that its neighbours share, so files are joined into
batches. They are joined as text, because some checks pass over whatever is included. A batch that
does not compile is halved, as its files may only have clashed.
"""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

BUILD = Path("build").resolve()
TIDY = shutil.which("clang-tidy-22") or "clang-tidy-19"

# In Google's style only a namespace's members start a line. A function's parameters tell it
# from its overloads.
DECLARATION = re.compile(
    r"^(?:class|struct|enum(?: class)?|concept) (\w+) [{:=f]"
    r"|^(?!.*namespace|TEST|INSTANTIATE|static_assert|template|using [\w:]+;)"
    r"\w[^=(\n]*?[ *&](\w+)(?: ?[={\[;]|(\([^)]*))"
    r"|^ABSL_FLAG\([^,]+, (\w+)",
    re.MULTILINE,
)
ENTRY_POINTS = ("main(", "ExpertdGetModule(")  # These lie outside their files' namespaces.
# A macro, a pragma, or code before an #include.
LEAVES_STATE = re.compile(r"^#(define|undef|pragma (GCC|clang))|^\w(?s:.*)^#include", re.MULTILINE)


def cached(variable: str) -> Path | None:
    """A CMake variable that names a file or a folder, if that exists."""
    match = re.search(rf"^{variable}:\w+=(.+)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    return Path(match[1]) if match and Path(match[1]).exists() else None


def shared_flags(commands: Iterable[str]) -> list[str]:
    """Every definition, warning and include folder that any of the commands has."""
    flags: dict[str, None] = {}
    for command in commands:
        for word in shlex.split(command.replace("-isystem ", "-isystem")):
            if re.match("-[DWI]|-isystem", word) and not word.startswith(f"-I{BUILD}/include/"):
                flags[word] = None
    # Deprecations are left to the compiler: clang finds some within libstdc++ 12 itself.
    return [*flags, "-O2", "-Werror", "-Wno-deprecated-declarations"]


def find_toolchains() -> dict[str, list[str]]:
    """The flags for each kind of source that this machine can parse.

    clang cannot read nvcc's command lines, and CMake lists neither icpx's nor HIP's.
    """
    commands = [
        entry["command"]
        for entry in json.loads((BUILD / "compile_commands.json").read_text())
        if not entry["file"].endswith(".cu") and "nanobind-static" not in entry["command"]
    ]
    hip_commands = [command for command in commands if "-D__HIP_PLATFORM_AMD__" in command]
    found = {"C++": shared_flags(each for each in commands if each not in hip_commands)}
    if Path("/usr/aarch64-linux-gnu/include/c++").exists():
        found["Arm"] = [*found["C++"], "--target=aarch64-linux-gnu"]
    if nvcc := cached("CMAKE_CUDA_COMPILER"):
        cuda = nvcc.parents[1]
        # CUDA 13 dropped a header that clang 19 still includes.
        (BUILD / "lint/texture_fetch_functions.h").touch()
        found["CUDA host"] = found["C++"]
        found["CUDA"] = [
            *("-xcuda", "--cuda-host-only", f"--cuda-path={cuda}", "-nocudalib"),
            *("-Wno-unknown-cuda-version", f"-isystem{cuda}/include/cccl"),
            *("-DEXPERTD_HAS_SM90A", "-D_CG_CLUSTER_INTRINSICS_AVAILABLE"),
            f"-idirafter{BUILD}/lint",
        ]
    if icpx := cached("EXPERTD_ICPX"):
        found["SYCL"] = [
            f"-isystem{icpx.parents[1]}/include",
            *("-Wno-unknown-attributes", "-DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING"),
        ]
    if hip_commands and (include := cached("EXPERTD_HIP_INCLUDE_DIR")):
        found["HIP host"] = shared_flags(hip_commands)
        found["HIP"] = [
            *("-xhip", "--cuda-host-only", "-nogpulib", f"--rocm-path={include.parent}"),
            *("-Ikernels/gpu/hip/as_cuda", "-include", "kernels/gpu/hip/prelude.h"),
        ]
    return found


def kinds_of(path: str) -> list[str]:
    if path.endswith(".cu"):
        return ["CUDA"]
    if path.startswith("kernels/cpu/simd/neon"):
        return ["Arm"]
    if path.endswith(".hip"):
        return ["HIP"]
    if path.startswith(("kernels/gpu/xpu/", "tests/lanes/module.cc")):
        return ["SYCL"]
    if path.startswith("kernels/gpu/runtime/"):
        return ["CUDA host", "HIP host"]
    if path.startswith("kernels/gpu/hip/"):
        return ["HIP host"]
    return ["CUDA host" if path.startswith(("kernels/gpu/cuda/", "tests/cuda/")) else "C++"]


def must_be_alone(text: str) -> bool:
    """Whether a file would change the meaning of the next, or another could hide its finding."""
    imported = re.findall(r"^using [\w:]+::(\w+);", text, re.M)
    unused = any(len(re.findall(rf"\b{name}\b", text)) == 1 for name in imported)
    return unused or bool(LEAVES_STATE.search(text))


def declared_names(text: str) -> set[str]:
    namespace = "".join(re.findall(r"^namespace ([\w:]+) {", text, re.M)[:1])
    names = ("".join(groups) for groups in DECLARATION.findall(text))
    return {
        name.partition("(")[0] if name.startswith(ENTRY_POINTS) else f"{namespace}::{name}"
        for name in names
    }


@dataclass
class Batch:
    kind: str
    paths: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def make_batches(kind: str, paths: Iterable[str]) -> Iterator[Batch]:
    """Puts each file into the first batch of its top folder that declares none of its names."""
    for _, neighbours in itertools.groupby(sorted(paths), lambda path: Path(path).parts[0]):
        batches: list[Batch] = []
        for path in neighbours:
            text = Path(path).read_text()
            if must_be_alone(text):
                yield Batch(kind, [path])
                continue
            names = declared_names(text)
            batch = next((each for each in batches if each.names.isdisjoint(names)), None)
            if batch is None:
                batches.append(batch := Batch(kind))
            batch.paths.append(path)
            batch.names |= names
        yield from batches


def run_tidy(paths: Sequence[str], flags: Sequence[str]) -> tuple[bool, str]:
    """Returns whether the files pass together, and the findings, by each file's own lines."""
    origins: list[str] = []  # Of each line of the joined file.
    with tempfile.NamedTemporaryFile("w", dir=BUILD / "lint", suffix=Path(paths[0]).suffix) as unit:
        for path in paths:
            text = Path(path).read_text()
            # A macro directive makes readability-duplicate-include start afresh.
            unit.write(f"#define EXPERTD_NEXT_FILE\n{text}\n")
            origins += (f"{path}:{line}" for line in range(text.count("\n") + 2))
        unit.flush()
        source = paths[0] if len(paths) == 1 else unit.name
        command = [TIDY, "--quiet", "--config-file=.clang-tidy", source, "--", "-std=c++20"]
        command += ["-I.", f"-I{BUILD}/kernels/abi", "-ferror-limit=0", *flags]
        run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    place = rf"{re.escape(unit.name)}:(\d+)"
    return run.returncode == 0, re.sub(place, lambda line: origins[int(line[1]) - 1], run.stdout)


def check(paths: Sequence[str], flags: Sequence[str]) -> bool:
    """Prints the files' findings, and returns whether there are none."""
    passed, findings = run_tidy(paths, flags)
    if passed:
        return True
    error = re.search(r".*\[clang-diagnostic-error\]", findings)
    if error is None or len(paths) == 1:
        print(findings, flush=True)
        return False
    print(f"Slow: halving a batch of {len(paths)} files, because of {error[0]}", flush=True)
    half = len(paths) // 2
    return all([check(paths[:half], flags), check(paths[half:], flags)])


def main(paths: Sequence[str]) -> int:
    (BUILD / "lint").mkdir(exist_ok=True)
    toolchains = find_toolchains()
    for path in paths:
        if toolchains.keys().isdisjoint(kinds_of(path)):
            print(f"{path}: not checked, as there is no toolchain for {kinds_of(path)[0]}")
    batches = [
        batch
        for kind in toolchains
        for batch in make_batches(kind, (path for path in paths if kind in kinds_of(path)))
    ]
    batches.sort(key=lambda batch: -len(batch.paths))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(lambda each: check(each.paths, toolchains[each.kind]), batches))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
