"""Rendering the Helm chart."""

import json
import subprocess
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"


def render(values):
    """The chart's objects by kind. The Service for metrics is "Metrics"."""
    command = ["helm", "template", CHART, "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode != 0:
        raise ValueError(done.stderr)
    return {
        "Metrics" if each["metadata"]["name"].endswith("-metrics") else each["kind"]: each
        for each in yaml.safe_load_all(done.stdout)
    }


def container(objects):
    workload = objects.get("Deployment") or objects.get("StatefulSet") or objects["DaemonSet"]
    return workload["spec"]["template"]["spec"]["containers"][0]
