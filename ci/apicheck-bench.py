#!/usr/bin/env python3
"""Times check-apis against PyYAML's C loader, and against itself on ten times the input.

Both figures are ratios of CPU time within one run. Exits 1 if either misses its target.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

try:
    import yaml
    from yaml import CSafeLoader
except ImportError:
    sys.exit("error: this needs PyYAML with libyaml\nhint: apt-get install python3-yaml")

MANIFESTS = 10_000
RUNS = 3
MIN_SPEEDUP = 5
MAX_GROWTH = 12


def build():
    """Builds the command with only the scanner and its parser optimised."""
    command = ["cargo", "build", "--workspace", "--bin=nodekiln", "--message-format=json"]
    for crate in ("nodekiln-apicheck", "granit-parser"):
        for setting in ("opt-level=3", "debug-assertions=false", "overflow-checks=false"):
            command += ["--config", f"profile.dev.package.{crate}.{setting}"]
    root = Path(__file__).resolve().parent.parent
    lines = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return next(filter(None, (json.loads(line).get("executable") for line in lines)))


def samples():
    """Ten manifests of a small service. One uses a removed API."""
    labels = {"app.kubernetes.io/name": "NAME", "team": "shop"}
    container = {
        "name": "web",
        "image": "registry.example.com/NAME:1.4.2",
        "ports": [{"name": "http", "containerPort": 8080}],
        "env": [{"name": f"OPTION_{index}", "value": f"value {index}"} for index in range(6)],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        "readinessProbe": {"httpGet": {"path": "/ready", "port": "http"}},
    }
    template = {"metadata": {"labels": dict(labels)}, "spec": {"containers": [container]}}
    workload = {"replicas": 2, "selector": {"matchLabels": dict(labels)}, "template": template}
    path = {"path": "/", "backend": {"serviceName": "NAME", "servicePort": 80}}
    kinds = [
        (4, "apps/v1", "Deployment", {"spec": workload}),
        (3, "v1", "Service", {"spec": {"selector": dict(labels), "ports": [{"port": 80}]}}),
        (2, "v1", "ConfigMap", {"data": {f"key{index}": "some setting" for index in range(8)}}),
        (1, "extensions/v1beta1", "Ingress", {"spec": {"rules": [{"http": {"paths": [path]}}]}}),
    ]
    metadata = {"name": "NAME", "namespace": "shop", "labels": labels}
    for copies, api_version, kind, rest in kinds:
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": metadata, **rest}
        yield from [yaml.safe_dump(manifest, explicit_start=True)] * copies


def write_corpus(folder, count):
    ten, path = list(samples()), Path(folder, f"{count}.yaml")
    path.write_text("".join(ten[at % 10].replace("NAME", f"app-{at}") for at in range(count)))
    return path


def time_check_apis(program, path, count):
    """The whole command: starting, reading, judging and printing the JSON report."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [program, "check-apis", path, "--target=1.32", "--output=json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert (report["scanned"]["objects"], len(report["findings"])) == (count, count // 10)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_pyyaml(read, path):
    text, start = path.read_bytes(), time.process_time()
    assert sum(1 for _ in read(text, Loader=CSafeLoader)) >= MANIFESTS
    return time.process_time() - start


def main():
    program = build()
    with tempfile.TemporaryDirectory() as folder:
        small, large = write_corpus(folder, MANIFESTS), write_corpus(folder, 10 * MANIFESTS)
        megabytes = small.stat().st_size / 1e6
        runs = [
            (
                time_check_apis(program, small, MANIFESTS),
                time_check_apis(program, large, 10 * MANIFESTS),
                time_pyyaml(yaml.load_all, small),
                time_pyyaml(yaml.parse, small),
            )
            for _ in range(RUNS)
        ]
    ours, tenfold, loaded, events = map(min, zip(*runs))
    speedup, growth = loaded / ours, tenfold / ours
    print(f"{MANIFESTS} manifests, {megabytes:.1f} MB; CPU time, best of {RUNS}; load {os.getloadavg()[0]:.1f}")
    print(f"check-apis            {ours:.3f} s")
    print(f"PyYAML load_all       {loaded:.3f} s  {speedup:.1f}x ours (target: at least {MIN_SPEEDUP})")
    print(f"PyYAML events only    {events:.3f} s  {events / ours:.1f}x ours")
    print(f"ten times the input   {tenfold:.3f} s  {growth:.1f}x (target: at most {MAX_GROWTH})")
    return 0 if speedup >= MIN_SPEEDUP and growth <= MAX_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
