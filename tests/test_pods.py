"""Real processes, on several CPU devices or joined over loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import a3jax
from a3jax.cli import main
from tests import pod_worker
from tests.linear import Linear
from tests.test_resume import assert_same_run

KILLS = int(os.environ.get("A3JAX_TEST_KILLS", "2"))
WITH_REFERENCE = ["reference"] * bool(os.environ.get("A3JAX_REFERENCE_DIR"))
PIPED = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def pod_flags(hosts):
    with socket.create_server(("127.0.0.1", 0)) as free:
        return [f"--coordinator_address=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={hosts}"]


def start(folder, *arguments, devices=1):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.pod_worker", folder, *arguments],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
        **PIPED,
    )


def run_pod(folder, *jobs, hosts=2, devices=1):
    """Each host's exit status and messages."""
    pod = pod_flags(hosts)
    workers = [
        start(folder, *jobs, *([*pod, f"--process_id={host}"] if hosts > 1 else []), devices=devices)
        for host in range(hosts)
    ]
    try:
        messages = [worker.communicate(timeout=600)[1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return [worker.returncode for worker in workers], messages


@pytest.fixture(scope="module")
def alone():
    report = pod_worker.linear()
    Linear.make(n=pod_worker.LINEAR_IMAGES).assert_exact(report)
    return report


@pytest.fixture(scope="module", params=[(1, 4), (2, 1)], ids=["4 devices", "2 hosts"])
def pod(request, tmp_path_factory):
    (hosts, devices), folder = request.param, tmp_path_factory.mktemp("pod")
    # The second run of a job finds it finished.
    jobs = ["linear", "linear", "sharded", "cramped", *WITH_REFERENCE]
    statuses, messages = run_pod(folder, *jobs, hosts=hosts, devices=devices)
    assert statuses == [0] * hosts, messages
    return folder, hosts, devices, messages


def assert_fair_shares(report, count):
    assert len(report.passes_by_device) == count
    assert sum(report.passes_by_device) == report.forward_passes
    assert min(report.passes_by_device) >= 0.8 * report.forward_passes / count


def test_a_pod_gives_the_single_device_result(pod, alone):
    folder, hosts, devices, messages = pod
    for job in ("linear", "sharded"):
        report = a3jax.load_report(folder / job)
        np.testing.assert_allclose(report.adversarial, alone.adversarial, atol=1e-6)
        assert_fair_shares(report, hosts * devices)
        for host in range(hosts):
            np.testing.assert_array_equal(np.load(folder / f"{job}-{host}.npy"), alone.robust)
    np.testing.assert_allclose(
        a3jax.load_report(folder / "cramped").adversarial, alone.adversarial, atol=1e-6
    )
    assert ["already holds this evaluation" in text for text in messages] == [True] + [False] * (hosts - 1)
    assert not any("robust" in text for text in messages[1:])


def test_a_pod_agrees_on_a_real_defence(pod, reference_dir):
    folder, hosts, devices, _ = pod
    report = a3jax.load_report(folder / "reference")
    assert report.robust_count == pod_worker.reference().robust_count
    assert report.robust_count < report.clean_count
    assert_fair_shares(report, hosts * devices)


@pytest.mark.parametrize(("job", "survivor"), [("killed", 0), ("leader_killed", 1)])
def test_when_a_host_dies_the_other_fails_and_one_process_resumes(tmp_path, alone, job, survivor):
    statuses, messages = run_pod(tmp_path, job)
    assert statuses[1 - survivor] == -9
    assert statuses[survivor] != 0
    assert "Another host has died" in messages[survivor] or "JAX distributed" in messages[survivor]
    resumed = pod_worker.linear(out_dir=tmp_path / job)
    np.testing.assert_array_equal(resumed.robust, alone.robust)
    np.testing.assert_allclose(resumed.adversarial, alone.adversarial, atol=1e-6)
    assert resumed.passes_by_device[1] > 0


def test_sigterm_on_one_host_stops_all_with_a_partial_report(tmp_path):
    statuses, messages = run_pod(tmp_path, "stopped")
    assert statuses == [130, 143], messages
    assert "the same command resumes" in messages[0]
    assert a3jax.load_report(tmp_path / "stopped").partial


def test_a_file_that_one_host_lacks_is_named_by_all(tmp_path):
    np.savez(tmp_path / "0.npz", images=np.zeros((4, 28, 28, 1), np.uint8), labels=np.arange(4))
    command = [sys.executable, "-m", "a3jax", "evaluate", "--model=demo", "--eps=0.1", *pod_flags(2)]
    workers = [
        subprocess.Popen([*command, f"--process_id={host}", f"--data={tmp_path}/{host}.npz"], **PIPED)
        for host in range(2)
    ]
    messages = [worker.communicate(timeout=600)[1] for worker in workers]
    assert [worker.returncode for worker in workers] == [1, 1]
    assert all("1.npz" in text.splitlines()[-1] for text in messages)
    assert "On host 1" in messages[0]


def test_hosts_that_disagree_are_refused(tmp_path):
    statuses, messages = run_pod(tmp_path, "disagree")
    assert statuses == [1, 1]
    assert all("differs from host 0 in seed" in text for text in messages)


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_run_killed_at_a_random_moment_resumes(tmp_path, alone, seed):
    rng, steps = np.random.default_rng(seed), 2 + sum(attack.restarts for attack in pod_worker.SEARCH)
    with start(tmp_path, "announced") as worker:
        for _ in range(rng.integers(1, steps + 1)):
            worker.stdout.readline()
        time.sleep(rng.uniform(0, 0.05))
        worker.kill()
        later = worker.stdout.read().split()
    folder = tmp_path / "announced"
    if later and not list(folder.glob("report.json*")):
        assert len(list(folder.glob("progress/step-*.npz"))) >= int(later[-1])
    assert_same_run(pod_worker.linear(out_dir=folder), alone)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num_processes=2"], "also give --coordinator_address and --process_id"),
        (["--coordinator_address=127.0.0.1", "--num_processes=2", "--process_id=0"], "HOST:PORT"),
    ],
)
def test_incomplete_pod_flags_are_refused(capsys, flags, message):
    assert main.main(["demo", *flags]) == 1
    assert message in capsys.readouterr().err
