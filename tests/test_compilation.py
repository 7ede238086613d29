"""What is compiled, also inside a caller's mesh and where JAX or a rewrite fails."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.crashes import throw


def run_python(script):
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_default_attack_compiles_little_and_only_what_it_runs():
    script = """
import jax, a3jax, numpy as np
from tests.linear import Linear
from a3jax.engine import devices, executable, platform
devices.cores = lambda: 1  # or each core's client would count its own loads from the persistent cache
compiled, called, call = [], set(), executable.Executable.__call__
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **about: "backend_compile" in event and compiled.append(about["fun_name"])
)
executable.Executable.__call__ = lambda self, *a, **k: (called.add(self), call(self, *a, **k))[1]
linear = Linear.make(n=128)
blur = np.full((3, 3, 3, 3), 0.01, np.float32)
def model(x):
    hidden = jax.lax.conv_general_dilated(x, blur, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return linear.logits(x + jax.nn.relu(hidden - 0.1))
images, labels = linear.images, linear.labels
for numbers in (platform.CPU, platform.ACCELERATOR):
    with platform.acting_as(numbers):
        a3jax.evaluate(model, images, labels, eps=0.02, progress=False)
    copying = {"jit(zeros)", "jit(_with_rows)", "jit(_rows)", "jit(getitem)"}
    compiled[:] = [name for name in compiled if name not in copying]
    print(len(compiled), sum(name in ("jit(search)", "jit(verdict)") for name in compiled), len(called))
    compiled.clear(), called.clear()
"""
    # A CPU has the verdict, and two passes at two sizes. An accelerator has no large forward pass here,
    # and adds TF32 forms of the verdict and of the gradient.
    for line, most in zip(run_python(script).splitlines(), (5, 6), strict=True):
        in_all, with_the_model, called = map(int, line.split())
        assert in_all == called <= 25
        assert 3 <= with_the_model <= most


def test_it_runs_inside_a_sharded_training_jobs_mesh():
    run_python("""
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
import a3jax, numpy as np
from jax.sharding import AxisType
from tests.linear import Linear, apply, codes
linear, QUICK = Linear.make(), a3jax.attacks.mt_pgd(steps=5, restarts=9, targets=9)
twice_relu = lambda z: jax.lax.scan(lambda z, _: (jax.nn.relu(z + 50), None), z, length=2)[0]
for axes in (AxisType.Auto, AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), axis_types=(axes,))):
        params = jax.device_put(linear.params, {"w": jax.P("rows"), "b": jax.P()})
        images, before = jax.device_put(linear.images, jax.P("rows")), jax.typeof(params["w"])
        closure = lambda x: twice_relu(apply(params, x)) @ np.eye(10)
        for model in (a3jax.Classifier(apply, params), closure):
            report = linear.evaluate(model, images=images, attack=QUICK, batch_size=4)
            linear.assert_exact(report)
            assert (len(report.passes_by_device), report.notes) == (4, []), report
            assert codes(report) <= {"loop"}
        assert a3jax.verify(report, model).same_fingerprint
        assert jax.typeof(params["w"]) == before

        place = jax.reshard if axes == AxisType.Explicit else jax.lax.with_sharding_constraint
        report = linear.evaluate(lambda x: apply(params, place(x, jax.P())), attack=QUICK, batch_size=4)
        linear.assert_exact(report)
        assert len(report.passes_by_device) == 4

placed = lambda x: linear.logits(x) + jax.jit(lambda: jax.numpy.zeros(10), out_shardings=first)()
first = jax.sharding.make_single_device_sharding(jax.devices()[0])
report = linear.evaluate(placed, attack=QUICK, batch_size=4)
linear.assert_exact(report)
assert "one of 4 devices" in str(report)
""")


def test_it_does_without_what_jax_may_take_away():
    printed = run_python("""
import sys, jax.extend.core, jaxlib.xla_client
jax.config.update("jax_enable_compilation_cache", False)
from jax.experimental import serialize_executable
del jax.extend.core.DebugInfo
from a3jax.engine import devices, threads
from a3jax.transforms.speed import clients, options
from tests.linear import QUICK, Linear
options.ON_CPU["model"]["xla_cpu_option_of_the_past"] = True
threads._HEAVY_WEIGHTS, linear = 0, Linear.make()
for owner, name in ((serialize_executable, "deserialize_and_load"), (jaxlib.xla_client, "make_cpu_client")):
    delattr(owner, name)
    clients._device_on.cache_clear()
    report = linear.evaluate(attack=QUICK, batch_size=4)
    linear.assert_exact(report)
    print(sys.platform == "linux" and devices.cores() > 1, *report.notes)
""")
    without_loading, without_clients = printed.splitlines()
    assert "XLA refused xla_cpu_option_of_the_past," in without_loading
    assert ("compiled again for each core" in without_loading) == without_loading.startswith("True")
    assert ("shared one CPU client" in without_clients) == without_clients.startswith("True")


@pytest.mark.parametrize(
    ("broken", "note"),
    [
        ("speed.frozen.split", "ran the model as it is"),
        ("gradients.surrogates.replaced", "no surrogate gradient"),
    ],
)
def test_a_rewrite_that_fails_is_noted(linear, monkeypatch, broken, note):
    monkeypatch.setattr(f"a3jax.transforms.{broken}", lambda *_: throw(TypeError("no such thing"))())
    # A program of its own, so that nothing is compiled yet.
    report = linear.evaluate(lambda x: linear.logits(x) * len(note), budget=40, batch_size=4)
    linear.assert_exact(report)
    assert [note in text and "no such thing" in text for text in report.notes] == [True]
