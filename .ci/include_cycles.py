#!/usr/bin/env python3
"""Fails if includes form a cycle among files, units or folders. Run it from the repository's root.

A unit is a header and its source. A folder's subfolders count as folders of their own.
"""

import graphlib
import itertools
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

SOURCES = ("*.h", "*.cc", "*.cuh", "*.cu", "*.hip")
INCLUDE_ROOTS = (Path(), Path("client/cpp/include"), Path("proto"))
INCLUDE = re.compile(r'^#include "(.+?)"', re.MULTILINE)
GROUPINGS: dict[str, Callable[[Path], Path]] = {
    "files": lambda file: file,
    "units": lambda file: file.with_suffix(""),
    "folders": lambda file: file.parent,
}

Include = tuple[Path, Path]  # A file, and a header that it includes.


def find_includes() -> Iterator[Include]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *SOURCES]
    names = subprocess.check_output(command, text=True).splitlines()
    files = {Path(name) for name in names if Path(name).exists()}
    for file in sorted(files):
        for name, root in itertools.product(INCLUDE.findall(file.read_text()), INCLUDE_ROOTS):
            if root / name in files:
                yield file, root / name


def find_cycle(includes: list[Include], group: Callable[[Path], Path]) -> list[Include]:
    """One include for each edge of a cycle among the groups, or nothing if there is no cycle."""
    graph: dict[Path, dict[Path, Include]] = defaultdict(dict)
    for file, header in includes:
        if group(file) != group(header):
            graph[group(file)][group(header)] = file, header
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [graph[a][b] for a, b in itertools.pairwise(reversed(error.args[1]))]
    return []


def main() -> int:
    includes = list(find_includes())
    for kind, group in GROUPINGS.items():
        if cycle := find_cycle(includes, group):
            print(f"These includes form a cycle of {kind}:", file=sys.stderr)
            for file, header in cycle:
                print(f"  {file} includes {header}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
