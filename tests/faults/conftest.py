"""One S3 server and one cluster, a head and two worker nodes, for all cases."""

import os
from random import Random
from types import SimpleNamespace

import pytest

from raycap.corpus.phantoms import write_phantoms
from raycap.engine.cluster.local_cluster import local_cluster
from tests.faults.case import Case
from tests.faults.tap import tapping
from tests.s3 import serving_s3

SEED = os.environ.get("RAYCAP_FAULT_SEED", "0")
# Ray then takes a few seconds, and not twenty, to declare a node dead.
_QUICK_TO_NOTICE = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}


@pytest.fixture(scope="package")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_phantoms(folder, {"train": 24, "valid": 12, "test": 12})
    return folder


@pytest.fixture(scope="package")
def lab(corpus, tmp_path_factory):
    with serving_s3(tmp_path_factory.mktemp("s3")) as s3, tapping(s3.env["AWS_ENDPOINT_URL"]) as tap:
        from s3fs import S3FileSystem

        fs = S3FileSystem(
            key=s3.env["AWS_ACCESS_KEY_ID"],
            secret=s3.env["AWS_SECRET_ACCESS_KEY"],
            endpoint_url=s3.env["AWS_ENDPOINT_URL"],
            client_kwargs={"region_name": s3.env["AWS_DEFAULT_REGION"]},
        )
        fs.put(str(corpus), data := f"{s3.bucket}/corpus", recursive=True)
        env = s3.env | {"AWS_ENDPOINT_URL": tap.endpoint, "OMP_NUM_THREADS": "1"}
        with local_cluster(workers=2, cpus=1, env=env | _QUICK_TO_NOTICE) as nodes:
            yield SimpleNamespace(bucket=s3.bucket, data=data, fs=fs, tap=tap, env=env, cluster=nodes)


@pytest.fixture
def case(lab, request, tmp_path):
    """Its draws depend on the seed and on its own name, so it strikes at the same moment when run alone."""
    while sum(node.process.poll() is None for node in lab.cluster.workers) < 2:
        lab.cluster.add_worker()
    made = Case(lab, tmp_path, f"{lab.bucket}/{tmp_path.name}", Random(f"{SEED} {request.node.name}"), [])
    request.node.user_properties.append(("fault", made.notes))
    yield made
    for command in made.commands:
        command.kill()


def pytest_terminal_summary(terminalreporter):
    reports = [report for kind in ("passed", "failed") for report in terminalreporter.stats.get(kind, ())]
    if cases := [(each, notes) for each in reports if (notes := dict(each.user_properties).get("fault"))]:
        terminalreporter.section(f"faults, RAYCAP_FAULT_SEED={SEED}")
        for report, notes in cases:
            terminalreporter.line(f"{report.head_line} ({report.duration:.0f} s): {'; '.join(notes)}")
