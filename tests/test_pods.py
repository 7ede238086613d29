"""Real processes, on several CPU devices or joined over loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import a3jax
from a3jax.cli import main
from tests import pod_worker
from tests.crashes import assert_same_run
from tests.linear import Linear

KILLS = int(os.environ.get("A3JAX_TEST_KILLS", "2"))
WITH_REFERENCE = ["reference"] if os.environ.get("A3JAX_REFERENCE_DIR") else []
SOUND_JOBS = ["sharded", "sharded", "cramped", *WITH_REFERENCE]  # the second finds its job finished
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
    """The result has each host's exit status, the statuses of its jobs, and its messages."""
    pod = pod_flags(hosts)
    workers = [
        start(folder, *jobs, *([*pod, f"--process_id={host}"] if hosts > 1 else []), devices=devices)
        for host in range(hosts)
    ]
    try:
        printed, messages = zip(*(worker.communicate(timeout=600) for worker in workers), strict=True)
    finally:
        for worker in workers:
            worker.kill()
    statuses = [[(job, int(n)) for job, n in re.findall(r"^(\w+)=(\d+)$", text, re.M)] for text in printed]
    exits = [worker.returncode for worker in workers]
    return SimpleNamespace(
        folder=folder, hosts=hosts, devices=devices, exits=exits, statuses=statuses, messages=messages
    )


@pytest.fixture(scope="module")
def alone():
    report = pod_worker.linear()
    Linear.make(n=pod_worker.LINEAR_IMAGES).assert_exact(report)
    return report


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    pod = run_pod(tmp_path_factory.mktemp("pod"), *SOUND_JOBS, hosts=1, devices=4)
    assert (pod.exits, pod.statuses) == ([0], [[(job, 0) for job in SOUND_JOBS]]), pod.messages
    return pod


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    """The hosts stay in step after a refusal and after a signal, so one pod does all of this."""
    pod = run_pod(tmp_path_factory.mktemp("pod"), "disagree", "stopped", *SOUND_JOBS, "killed")
    assert all(own[2:] == [(job, 0) for job in SOUND_JOBS] for own in pod.statuses), pod.messages
    return pod


@pytest.fixture
def leader_killed(tmp_path):
    return run_pod(tmp_path, "leader_killed")


@pytest.fixture(params=["four_devices", "two_hosts"])
def pod(request):
    return request.getfixturevalue(request.param)


def assert_fair_shares(report, count):
    assert len(report.passes_by_device) == count
    assert sum(report.passes_by_device) == report.forward_passes
    assert min(report.passes_by_device) >= 0.8 * report.forward_passes / count


def test_a_pod_gives_the_single_device_result(pod, alone):
    report, (leaders, *others) = a3jax.load_report(pod.folder / "sharded"), pod.messages
    np.testing.assert_allclose(report.adversarial, alone.adversarial, atol=1e-6)
    assert_fair_shares(report, pod.hosts * pod.devices)
    for host in range(pod.hosts):
        np.testing.assert_array_equal(np.load(pod.folder / f"sharded-{host}.npy"), alone.robust)
    assert "already holds this evaluation" in leaders
    assert not any("robust" in text or "already holds" in text for text in others)


def test_a_pod_agrees_on_a_real_defence(pod, reference_dir):
    report = a3jax.load_report(pod.folder / "reference")
    assert report.robust_count == pod_worker.reference().robust_count
    assert report.robust_count < report.clean_count
    assert_fair_shares(report, pod.hosts * pod.devices)


def test_one_host_may_run_out_of_memory(pod, alone):
    report = a3jax.load_report(pod.folder / "cramped")
    assert report.batch_size == (2 if pod.hosts == 1 else 4)  # the leader's
    np.testing.assert_allclose(report.adversarial, alone.adversarial, atol=1e-6)


def test_sigterm_on_one_host_stops_all_with_a_partial_report(two_hosts):
    assert [dict(own)["stopped"] for own in two_hosts.statuses] == [130, 143]
    assert "has a partial report, and the same command resumes" in two_hosts.messages[0]
    assert a3jax.load_report(two_hosts.folder / "stopped").partial


def test_hosts_that_disagree_are_refused(two_hosts):
    assert [dict(own)["disagree"] for own in two_hosts.statuses] == [1, 1]
    assert all("differs from host 0 in seed" in text for text in two_hosts.messages)


@pytest.mark.parametrize(
    ("fixture", "job", "survivor"), [("two_hosts", "killed", 0), ("leader_killed", "leader_killed", 1)]
)
def test_when_a_host_dies_the_other_fails_and_one_process_resumes(request, alone, fixture, job, survivor):
    pod = request.getfixturevalue(fixture)
    assert pod.exits[1 - survivor] == -9
    assert pod.exits[survivor] != 0
    assert "Another host has died" in pod.messages[survivor] or "JAX distributed" in pod.messages[survivor]
    resumed = pod_worker.linear(out_dir=pod.folder / job)
    np.testing.assert_array_equal(resumed.robust, alone.robust)
    np.testing.assert_allclose(resumed.adversarial, alone.adversarial, atol=1e-6)
    assert resumed.passes_by_device[1] > 0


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


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_run_killed_at_a_random_moment_resumes(tmp_path, alone, seed):
    rng, steps = np.random.default_rng(seed), 2 + sum(attack.restarts for attack in pod_worker.SEARCH)
    with start(tmp_path, "announced") as worker:
        for _ in range(rng.integers(1, steps + 1)):
            worker.stdout.readline()
        time.sleep(rng.uniform(0, 0.05))
        worker.kill()
        later = re.findall(r"^\d+$", worker.stdout.read(), re.M)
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
