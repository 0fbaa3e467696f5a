"""`raycap doctor` passes what works, and tells each fault that is put in its way."""

import json
import time
from functools import partial

import pytest
import torch

import raycap
from raycap.checkup import doctor, fast_paths, versions
from raycap.checkup.collective import spanning
from raycap.checkup.decoders import T5, Llama
from raycap.checkup.findings import Finding
from raycap.checkup.gpus import check_gpus
from raycap.decoding.decoder_only.stepper import SlotStepper
from raycap.decoding.t5 import T5Stepper
from raycap.engine.cluster import remote_calls
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Machine, Placement
from raycap.models.devices import Device
from tests.cli.test_commands import invoke

CPU = Device.choose(gpu=False)
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU must be only pretended")


def by_check(outcome):
    return {each["check"]: each for each in outcome["checks"]}


@pytest.mark.slow
def test_a_cluster_passes_versions_storage_and_a_collective(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_examine", lambda gpu: {"asked for GPUs": Finding("ok", str(gpu))})
    done = invoke("doctor", "--device", "cpu", "--store", tmp_path, "--json")
    checks = by_check(json.loads(done.stdout))
    assert (done.exit_code, {each["status"] for each in checks.values()}) == (0, {"ok"})
    assert checks["versions"]["figures"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert checks["asked for GPUs"]["detail"] == "False"
    assert (checks["collective"]["figures"]["backend"], checks["collective"]["figures"]["workers"]) == (
        "Gloo",
        2,
    )
    assert list(tmp_path.iterdir()) == []


@without_gpu
def test_a_gpu_that_only_ray_sees_and_a_store_that_is_a_file_both_fail(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_examine", lambda gpu: check_gpus(remote_calls.granted_gpus()))
    (tmp_path / "file").touch()
    done = invoke("doctor", "--store", tmp_path / "file")
    assert done.exit_code == 1
    assert "Ray counts 1, and PyTorch sees 0" in done.stdout
    assert "It cannot write to" in done.stdout
    assert "1 ok, 2 failed, 1 skipped" in done.stdout


def test_a_node_that_is_slow_or_raises_is_told_apart(cluster):
    nodes = remote_calls.alive_nodes()
    (slow,) = remote_calls.on_nodes(lambda: time.sleep(600), nodes, 0.1).values()
    (raised,) = remote_calls.on_nodes(lambda: 1 / 0, nodes).values()
    assert isinstance(slow, remote_calls.NoAnswer)
    assert not isinstance(raised, remote_calls.NoAnswer)
    assert "ZeroDivisionError" in str(raised)


def test_without_ray_the_fast_paths_are_still_checked(monkeypatch):
    def broken(self):
        raise raycap.RaycapError("Ray did not start")

    monkeypatch.setattr(Runtime, "cluster", property(broken))
    outcome = raycap.doctor(device="cpu", progress=False)
    checks = by_check(json.loads(json.dumps(outcome, allow_nan=False)))
    assert [name for name, each in checks.items() if each["status"] == "failed"] == ["Ray"]
    assert not outcome["healthy"]
    for name in ("ONNX Runtime", "T5 decoding", "T5 training pass", "decoder-only decoding"):
        assert 0 <= checks[name]["figures"]["error"] < 1e-4
    assert checks["CUDA graphs"]["status"] == "skipped"


@torch.no_grad()
def test_a_fast_path_that_gives_a_wrong_result_fails(monkeypatch):
    monkeypatch.setattr(T5Stepper, "follow", lambda self, parents: None)
    assert fast_paths.decoding(CPU, T5).status == "failed"
    monkeypatch.setattr(SlotStepper, "follow", lambda self, parents: None)
    assert fast_paths.decoding(CPU, Llama).status == "failed"
    states = fast_paths.decoder_states
    monkeypatch.setattr(
        fast_paths, "decoder_states", lambda *given: states(*given[:2], given[2] * 0 + 1, *given[3:])
    )
    assert fast_paths.t5_training(CPU).status == "failed"


@torch.no_grad()
def test_a_tagger_that_cannot_be_compiled_runs_as_it_is_with_a_warning(monkeypatch):
    def no_compiler(graph, inputs):
        raise RuntimeError("no C compiler")

    tagger = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 3))
    monkeypatch.setattr(fast_paths, "_tagger", lambda images: (tagger, torch.randn(images, 2, 2, 3).numpy()))
    compiling = partial(torch.compile, backend=no_compiler)
    monkeypatch.setattr(torch, "compile", lambda model, **options: compiling(model))
    found = fast_paths.compiled_tagger(CPU)
    assert (found.status, found.figures["error"]) == (
        "warning",
        0,
    ) and "without torch.compile" in found.detail
    monkeypatch.setattr(torch, "compile", lambda model, **options: lambda batch: -model(batch))
    assert "compile: false" in fast_paths.compiled_tagger(CPU).detail


@pytest.mark.parametrize("kind", [T5, Llama])
@torch.no_grad()
def test_a_graph_that_decoding_gives_up_warns_and_one_that_later_replays_wrongly_fails(kind):
    def refuse(step):
        raise RuntimeError("no capture here")

    sound = fast_paths.cuda_graphs(CPU, kind, lambda step: step() or step)
    assert sound.figures["error"] < 1e-4 and "without" not in sound.detail
    refused = fast_paths.cuda_graphs(CPU, kind, refuse)
    assert (refused.status, "no capture here" in refused.detail) == ("warning", True)

    assert fast_paths.cuda_graphs(CPU, kind, lambda step: None).status == "warning"

    idle = fast_paths.cuda_graphs(CPU, kind, lambda step: step() or list)
    assert (idle.status, "differs" in idle.detail, idle.figures["error"] < 1e-4) == ("warning", True, True)

    def stale(step):
        """It replays once, and so passes the decoder's own check."""
        step()
        replays = iter([step])
        return lambda: next(replays, list)()

    wrong = fast_paths.cuda_graphs(CPU, kind, stale)
    assert (wrong.status, "RAYCAP_CUDA_GRAPHS=0" in wrong.detail) == ("failed", True)


@pytest.mark.parametrize(
    ("changed", "status", "said"),
    [
        ({"torch": "2.11.0+cu130"}, "ok", "torch 2.11.0+cu130"),
        ({"torch": "2.12.0"}, "warning", "torch is 2.12.0 here and 2.11.0 on the driver"),
        ({"torch": "2.4.0"}, "failed", "torch is 2.4.0, and raycap needs >=2.11"),
        ({"deepspeed": None}, "failed", "deepspeed is not installed"),
    ],
)
def test_versions_are_held_to_the_ranges_and_to_the_drivers(changed, status, said):
    drivers = dict.fromkeys(("python", *versions.NEEDED), "2.11.0")
    own = {name: version for name, version in (drivers | changed).items() if version}
    found = versions.judged(own, drivers, ["torch>=2.11", "timm>=99; extra == 'dev'"])
    assert (found.status, said in found.detail) == (status, True)


def test_the_collective_takes_every_gpu_or_else_every_node():
    machines = [Machine(16, 0), Machine(48, 4), Machine(48, 4)]
    assert spanning(machines, gpu=True) == Placement(8, 4, 1)
    assert spanning([Machine(16, 0)] * 3, gpu=False) == Placement(3, 16, 0)


@pytest.mark.parametrize("flags", [("--device", "tpu"), ("--timeout", "0")])
def test_a_wrong_option_is_told(flags):
    assert invoke("doctor", *flags).exit_code == 2
