"""What every binary does around its work: the compilation cache, joining a pod, and the exit status."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from a3jax.cli.command import Values, integer, switch, text
from a3jax.core.errors import InputError
from a3jax.data.paths import cache_folder
from a3jax.engine.hosts import HostLost, Hosts

POD_FLAGS = {
    "coordinator_address": text("HOST:PORT of process 0, to run on several hosts."),
    "num_processes": integer("How many processes share the run."),
    "process_id": integer("Which of them this is, from 0."),
    "cluster": switch("Ask the TPU pod, Slurm or Open MPI for those three."),
}
_CACHE_BYTES = 2 << 30
# In seconds. Both end the other hosts within two minutes of one's death.
_TIME_LIMITS: dict[str, Any] = {"heartbeat_timeout_seconds": 60, "shutdown_timeout_seconds": 90}


def cache_compilations() -> None:
    """Keeps compiled programs between runs, unless JAX's own settings say where or whether."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is None and settings["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError, RuntimeError):  # a home that is read-only, or missing
            folder = cache_folder() / "compiled"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def join_pod(values: Values) -> None:
    """Starts `jax.distributed` if the flags ask for it. Without --cluster, nothing is probed."""
    given = {name: values[name].value for name in POD_FLAGS if name != "cluster"}
    missing = [f"--{name}" for name, value in given.items() if value is None]
    if not values.cluster and len(missing) == len(given):
        return
    if missing and not values.cluster:
        raise InputError(f"To run on several hosts, also give {' and '.join(missing)}, or else --cluster.")
    address = given["coordinator_address"]
    if address is not None and not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
        raise InputError(f"--coordinator_address={address} is not of the form HOST:PORT.")
    # JAX would listen on every interface, and would swallow SIGTERM.
    on_loopback = re.match(r"localhost:|127\.|\[::1\]", address or "")
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            **given,
            **_TIME_LIMITS,
            cluster_detection_method=None if values.cluster else "deactivate",
            coordinator_bind_address=address if on_loopback else None,
        )
    except (ValueError, RuntimeError) as error:
        found = " --cluster found no pod, or not a whole one:" if values.cluster else ""
        raise InputError(f"This process can't join the others.{found} {error}") from error
    Hosts().meet()  # the first meeting has a short time limit, so it comes before any loading


@contextlib.contextmanager
def hosts_in_step() -> Iterator[None]:
    """Makes an error on one host of a pod, such as a missing file, stop all hosts with its message."""
    hosts = Hosts(together=jax.distributed.is_initialized())
    with hosts.in_step():
        yield
        hosts.meet()  # a host that fails last still finds the others here


def exit_status(work: Callable[[], object]) -> int:
    """Does the work, and turns a refusal or an interruption into one message."""
    try:
        work()
    except InputError as error:
        print(f"a3jax: {error}", file=sys.stderr, flush=True)
        if isinstance(error, HostLost):
            os._exit(1)  # JAX's shutdown would wait for the dead host
        return 1
    except KeyboardInterrupt as stop:
        print("a3jax:", str(stop) or "interrupted.", *getattr(stop, "__notes__", ()), file=sys.stderr)
        return getattr(stop, "exit_status", 130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 141
    return 0
