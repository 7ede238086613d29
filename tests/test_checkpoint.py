"""The checkpoint reader, without PyTorch."""

import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from a3jax.convert import read_checkpoint, unpickle
from a3jax.convert.limits import MAX_FILE_SIZE
from a3jax.core.errors import InputError
from tests.checkpoint_files import OTHER_FILES, dictionary, literal, zipped

FIXTURES = Path(__file__).parent / "fixtures" / "checkpoints"
both_formats = pytest.mark.parametrize("fixture", ["training_zip.pt", "training_legacy.pt"])


@pytest.fixture
def read(tmp_path):
    def read_bytes(data, **options):
        path = tmp_path / "model.pt"
        path.write_bytes(data)
        return read_checkpoint(path, **options)

    return read_bytes


def tensor(offset=0, shape=(4,), strides=(1,), view=b""):
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x04" + view + b"tQ"
    return (
        b"ctorch._utils\n_rebuild_tensor\n("
        + storage
        + b"".join(map(literal, (offset, shape, strides)))
        + b"tR"
    )


def checkpoint(instructions, **options):
    """A checkpoint with one storage, which holds 0, 1, 2 and 3."""
    members = {"a/data.pkl": instructions + b".", "a/data/0": np.arange(4, dtype="<f4").tobytes()}
    return zipped(members, **options)


WEIGHTS = dictionary({"weight": tensor()})


@both_formats
def test_reads_the_weights_of_a_training_checkpoint(fixture):
    expected = {
        "0.weight": np.float16([[0, 2, 4], [1, 3, 5]]),
        "0.bias": np.float32([0.5, -0.5]),
        "1.weight": np.float32([1.5, 2.5]),
        "1.bias": np.float64([0.1, 0.2]),
        "1.running_mean": np.float32([0, 1]),
        "1.running_var": np.float32([2, 3]),
        "1.num_batches_tracked": np.array(7, np.int64),
    }
    tensors = read_checkpoint(FIXTURES / fixture)
    assert list(tensors) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


def test_reading_does_not_import_torch():
    code = "import sys, a3jax.convert as c; c.read_checkpoint(sys.argv[1]); print('torch' in sys.modules)"
    command = [sys.executable, "-c", code, FIXTURES / "training_zip.pt"]
    assert subprocess.check_output(command, text=True, cwd=FIXTURES.parents[2]).strip() == "False"


def test_several_sets_of_weights_need_a_key():
    path = FIXTURES / "with_ema.pt"
    with pytest.raises(InputError, match=r"2 sets of weights.*--checkpoint_key.*'model', 'ema/state_dict'"):
        read_checkpoint(path)
    with pytest.raises(InputError, match=r"no weights under the key 'em'.*'model', 'ema/state_dict'"):
        read_checkpoint(path, key="em")
    chosen = [read_checkpoint(path, key=key)["fc.weight"][0] for key in ("model", "ema", "ema/state_dict")]
    assert chosen == [1, 2, 2]


def test_top_level_weights_have_a_key_too(read):
    data = checkpoint(dictionary({"bias": tensor(), "ema": WEIGHTS}))
    with pytest.raises(InputError, match=r"'\.', 'ema'"):
        read(data)
    assert list(read(data, key=".")) == ["bias"]
    with pytest.raises(InputError, match="leave the key out"):
        read(checkpoint(WEIGHTS), key="ema")


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (["module._orig_mod.a", "module._orig_mod.b"], ["a", "b"]),
        (["_orig_mod.module.module.a"], ["a"]),
        (["submodule.a", "x.module.b"], ["submodule.a", "x.module.b"]),
        (["module.a", "a"], ["module.a", "a"]),
    ],
)
def test_only_true_prefixes_are_removed(read, saved, expected):
    assert list(read(checkpoint(dictionary(dict.fromkeys(saved, tensor()))))) == expected


def test_reads_what_python_2_and_early_pytorch_wrote(read):
    sliced = tensor(offset=1, shape=(2,), view=literal(("view", 1, 3)))
    items_as_argument = b"ccollections\nOrderedDict\n](](U\x06weight" + sliced + b"ee\x85R"
    assert read(checkpoint(items_as_argument))["weight"].tolist() == [2, 3]


def test_runs_and_imports_nothing(read, tmp_path, monkeypatch):
    target = tmp_path / "made"
    (tmp_path / "planted.py").write_text(f"open({str(target)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    argument = literal(str(target))
    calls = {
        "reduce": b"cos\nmkdir\n" + argument + b"\x85R",
        "stack_global": b"Vos\nVmkdir\n\x93" + argument + b"\x85R",
        "inst": b"(" + argument + b"ios\nmkdir\n",
        "obj": b"(cos\nmkdir\n" + argument + b"o",
        "import": b"cplanted\nThing\n)\x81}b",
    }
    assert list(read(checkpoint(dictionary({"net": WEIGHTS, **calls})))) == ["weight"]
    assert not target.exists()
    pickle.loads(calls["reduce"] + b".")  # The same instructions do work on an ordinary unpickler.
    assert target.exists()


@pytest.mark.parametrize("description", OTHER_FILES)
def test_says_what_another_file_is(read, description):
    with pytest.raises(InputError, match=f"model.pt: it is {description}"):
        read(OTHER_FILES[description])


def test_refuses_what_is_not_a_file(tmp_path):
    for path, cause in [
        (tmp_path / "absent.pt", "no such file"),
        (tmp_path / ("x" * 5000), "no such file"),
        (tmp_path, "a folder"),
        (os.devnull, "a pipe or a device"),
        (None, "must be a file's path"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_checkpoint(path)


def test_refuses_a_checkpoint_without_named_tensors(read):
    for instructions in (tensor(), literal({"epoch": 3})):
        with pytest.raises(InputError, match="no named tensors"):
            read(checkpoint(instructions))


@both_formats
def test_notices_a_file_cut_short(read, fixture):
    data = (FIXTURES / fixture).read_bytes()
    for length in [*range(1, len(data), 37), len(data) - 1]:
        with pytest.raises(InputError, match="cut short"):
            read(data[:length])


def test_checks_a_zip_file_against_its_checksums(read):
    data = checkpoint(WEIGHTS, compression=zipfile.ZIP_STORED)
    with pytest.raises(InputError, match=r"damaged.*CRC"):
        read(data.replace(np.float32([2, 3]).tobytes(), np.float32([2, 4]).tobytes()))


def test_refuses_big_endian_values(read):
    with pytest.raises(InputError, match="big-endian"):
        read(zipped({"a/data.pkl": WEIGHTS + b".", "a/byteorder": b"big"}))


@both_formats
@pytest.mark.filterwarnings("ignore:.*escape sequence")  # From pickletools, on a damaged class name.
def test_damage_raises_only_input_error(read, fixture):
    original, generator, refusals = (FIXTURES / fixture).read_bytes(), random.Random(0), 0
    for _ in range(400):
        data = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            assert all(isinstance(array, np.ndarray) for array in read(data).values())
        except InputError:
            refusals += 1
    assert 100 < refusals < 400


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [(1, (4,), (1,)), (0, (5,), (1,)), (4, (), ()), (0, (2,), (2**62,)), (-1, (1,), (1,)), (3, (2,), (-1,))],
)
def test_never_reads_outside_a_storage(read, offset, shape, strides):
    with pytest.raises(InputError, match=r"outside its storage|impossible shape"):
        read(checkpoint(dictionary({"weight": tensor(offset, shape, strides)})))


def doubled(first, level, times):
    """Instructions for a value of 2**times parts: `level` builds on the memo's entry 255 twice."""
    return first + (b"q\xff0" + level) * times


def understated_zip_bomb():
    data = zipped({"a/data.pkl": WEIGHTS + b".", "a/data/0": bytes(2**23)})
    return data.replace((2**23).to_bytes(4, "little"), (16).to_bytes(4, "little"))


SHARED_MODULES = doubled(b"N", b"cm\nM\n)\x81}V_modules\n}(Va\nh\xffVb\nh\xffusb", 60)
GREEDY_FILES = {
    "stride 0": (checkpoint(dictionary({"weight": tensor(0, (2**30,), (0,))})), "would expand"),
    "zip bomb": (zipped({"a/data.pkl": WEIGHTS + b".", "a/data/0": bytes(2**23)}), "would expand"),
    "understated zip bomb": (understated_zip_bomb(), "CRC"),
    "bzip2": (checkpoint(WEIGHTS, compression=zipfile.ZIP_BZIP2), "compressed in a way"),
    "long bytes": (checkpoint(b"\x8e" + (2**40).to_bytes(8, "little")), "damaged"),
    "far memo entry": (checkpoint(b"}r\xff\xff\xff\x7f"), "no named tensors"),
    "deep lists": (checkpoint(b"]" * 20_000 + b"a" * 19_999), "100 levels of nesting"),
    "vast key": (checkpoint(b"}" + doubled(b"N", b"h\xffh\xff\x86", 60) + b"Ns"), "no named tensors"),
    "vast tuple": (checkpoint(doubled(b"N", b"h\xffh\xff\x86", 60)), "no named tensors"),
    "vast module": (checkpoint(SHARED_MODULES), "100,000 named tensors and modules"),
    "cycle": (checkpoint(b"]q\x00h\x00a"), "no named tensors"),
    "long name": (checkpoint(dictionary({"w" * 2001: tensor()})), "2,000 characters"),
}


@pytest.mark.parametrize("kind", GREEDY_FILES)
def test_a_small_file_takes_little_memory(read, kind):
    data, cause = GREEDY_FILES[kind]
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_limits_the_number_of_instructions(read, monkeypatch):
    monkeypatch.setattr(unpickle, "MAX_INSTRUCTIONS", 1000)
    with pytest.raises(InputError, match="1,000 pickle instructions"):
        read(checkpoint(b"N0" * 500 + WEIGHTS))


def test_refuses_a_vast_file_by_its_size_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("a3jax.convert.checkpoint.MAX_FILE_SIZE", 99)
    (tmp_path / "model.pt").write_bytes(checkpoint(WEIGHTS))
    with pytest.raises(InputError, match="more than 99 bytes"):
        read_checkpoint(tmp_path / "model.pt")
    assert f"{MAX_FILE_SIZE // 10**9} GB" in (FIXTURES.parents[2] / "docs/models.md").read_text(
        encoding="utf-8"
    )


def test_a_preferred_key_settles_a_choice():
    assert (
        read_checkpoint(FIXTURES / "with_ema.pt", prefer=("net", "ema/state_dict", "model"))["fc.weight"] == 2
    )
    with pytest.raises(InputError, match="2 sets of weights"):
        read_checkpoint(FIXTURES / "with_ema.pt", prefer=("net",))


SAFETENSORS = safetensors.numpy.save({"weight": np.float16([[1, 2]]), "bias": np.array([0.5], jnp.bfloat16)})


def test_reads_safetensors(read):
    tensors = read(SAFETENSORS)
    np.testing.assert_array_equal(tensors["weight"], np.float16([[1, 2]]), strict=True)
    np.testing.assert_array_equal(tensors["bias"], np.float32([0.5]), strict=True)
    with pytest.raises(InputError, match="damaged"):
        read(SAFETENSORS[:-1])
    with pytest.raises(InputError, match="Leave the key out"):
        read(SAFETENSORS, key="ema")
    with pytest.raises(InputError, match="has a3jax's format '2'"):
        read(safetensors.numpy.save({"weight": np.ones(1)}, {"a3jax_format": "2"}))


def mutated(data, generator):
    """With a run of bytes dropped, repeated or replaced: by noise, by large numbers or by its own parts."""
    start, other = generator.randrange(len(data)), generator.randrange(len(data))
    length = generator.choice([0, 1, 1, 2, 4, 8, 64])
    part = data[other : other + generator.choice([1, 2, 16, 200])]
    new = generator.choice(
        [b"", generator.randbytes(length), b"\xff" * length, b"9" * length, part, part * 200]
    )
    return data[:start] + new + data[start + length :]


@pytest.mark.parametrize("kind", ["zip", "pickle in a sound zip", "legacy", "safetensors"])
def test_fuzzing_brings_arrays_or_a_refusal_in_little_memory(read, kind):
    with zipfile.ZipFile(FIXTURES / "training_zip.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (name,) = (name for name in members if name.endswith("data.pkl"))
    original, pack = {
        "zip": ((FIXTURES / "training_zip.pt").read_bytes(), bytes),
        "pickle in a sound zip": (
            members[name],
            lambda data: zipped(members | {name: data}, zipfile.ZIP_STORED),
        ),
        "legacy": ((FIXTURES / "training_legacy.pt").read_bytes(), bytes),
        "safetensors": (SAFETENSORS, bytes),
    }[kind]
    runs, generator, refusals = int(os.environ.get("A3JAX_FUZZ_RUNS", "60")), random.Random(0), 0
    tracemalloc.start()
    try:
        for _ in range(runs):
            try:
                tensors = read(pack(mutated(original, generator)))
                assert all(isinstance(array, np.ndarray) for array in tensors.values())
            except InputError:
                refusals += 1
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert 0 < refusals < runs
