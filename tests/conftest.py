import dataclasses
import gc
import os
import signal
import tempfile
from pathlib import Path

import jax
import pytest

from a3jax.engine import devices, platform
from tests.linear import Linear

# The tests expect a CPU's rounding and one device, and the workers could not share a GPU's memory.
# They act out an accelerator, and `python -m experiments.accelerator` checks a real one.
os.environ["JAX_PLATFORMS"] = "cpu"
jax.config.update("jax_platforms", "cpu")
# PyTorch's threads spin while they wait, which makes it far slower beside another worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The command line keeps what it compiles, which must not end up in the home of whoever runs the tests.
os.environ["XDG_CACHE_HOME"] = (_cache := tempfile.TemporaryDirectory()).name
# The workers and their subprocesses inherit this folder, and so share what they compile.
jax.config.update(
    "jax_compilation_cache_dir", os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_cache.name}/shared")
)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Most tests run tiny models, for which optimising the code would take far longer than running it.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # XLA's older code generator is the quicker to compile
    _flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_flags}".strip()
gc.set_threshold(50_000)  # tracing makes so many objects that collecting them is a tenth of the time


@pytest.fixture(scope="session")
def reference_dir():
    """The folder of real checkpoints and test sets, laid out as docs/development.md describes."""
    folder = os.environ.get("A3JAX_REFERENCE_DIR")
    if not folder:
        pytest.skip("needs real checkpoints and test sets: set A3JAX_REFERENCE_DIR")
    return Path(folder)


@pytest.fixture(scope="session")
def linear():
    return Linear.make()


@pytest.fixture(scope="module")
def wide_batches():
    """One thread, and batches of 32 alone. For a tiny model that halves both the launches and the programs.

    An attack's plan and draws don't depend on either. It lasts to the end of a file, so name it in
    `pytestmark`. The tests of the engine keep a CPU's own sizes.
    """
    wide = dataclasses.replace(platform.CPU, batch_range=(32, 32))
    with platform.acting_as(wide), pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "cores", lambda: 1)
        yield


@pytest.fixture
def accelerator():
    with platform.acting_as(platform.ACCELERATOR):
        yield


@pytest.fixture
def ctrl_c_is_heard():
    """A shell's background jobs start with SIGINT ignored, and a3jax would leave it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def compilations():
    """A list that grows by one with each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def optimise_for_real_models(request, monkeypatch):
    """Tests on the reference models run optimised code, as users do."""
    real = "reference_dir" in request.fixturenames
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(not real)))
    jax.config.update("jax_disable_most_optimizations", not real)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
