from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import requests

import raycap
from raycap.engine.replicas import replicated
from raycap.errors import RaycapError
from raycap.serving.limits import Limits
from raycap.serving.serve import served
from tests.direct import without_ray
from tests.engine.cluster.test_runtime import on_loopback, sockets_of_ray
from tests.predicting.trained import TAGGING, submission


def replicas():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * ("ServeReplica" in " ".join(process.cmdline()))
    return found


def test_32_clients_get_their_own_rows_although_the_replica_is_killed(cluster, phantoms, new_files, tmp_path):
    with without_ray():
        raycap.run({"device": "cpu", "steps": TAGGING}, data=phantoms, out=tmp_path)
    expected = submission(tmp_path, "concepts")
    limits = Limits(replicas=1, batch_size=8, queue=64, max_upload_mb=1)
    with served(tmp_path, limits, device="cpu") as url, ThreadPoolExecutor(32) as clients:

        def ask(file):
            answer = requests.post(f"{url}/predict", files={"images": (file.name, file.read_bytes())})
            (prediction,) = answer.json()["predictions"]
            return prediction["id"], ";".join(each["cui"] for each in prediction["concepts"])

        (replica,) = replicas()
        ends = [end for each in sockets_of_ray() for end in (each.laddr, each.raddr) if end]
        assert replica.net_connections("tcp") and all(map(on_loopback, ends))
        answers = clients.map(ask, files := new_files * 8)
        first = next(answers)
        replica.kill()
        assert [first, *answers] == [(file.stem, expected[file.stem]) for file in files]
        assert replicas() not in ([], [replica])
        assert requests.post(f"{url}/predict", data=b"text").status_code == 422
        assert requests.get(f"{url}/health").json()["replicas"] == 1


def test_a_replica_that_cannot_load_says_why(cluster, tmp_path):
    def load(placement):
        raise OSError("The disk has gone")

    with (
        pytest.raises(RaycapError, match=r"did not load: .*The disk has gone"),
        replicated(load, 1, "cpu", None, tmp_path / "ray.log"),
    ):
        pass
