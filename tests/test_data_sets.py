"""The standard data sets, from small files in their published layouts. Downloads come from loopback."""

import gzip
import hashlib
import io
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import a3jax
from a3jax.data import archives, imagenet, load_corrupted, load_dataset, load_npz
from a3jax.data.download import PublishedFile
from tests.data_files import WNIDS, noise, npy_bytes, save_flat, serving, write_tar

CIFAR_LABELS = [3, 8, 8, 0, 6, 6, 1, 6, 3, 1]
IDS = {"id": [f"test_{index:05d}" for index in range(100)]}
WRITTEN_BY_TENSORFLOW = Path(__file__).parent / "fixtures/tfds"
LIST = "n15075141/b.JPEG\nn01440764/a.JPEG\nn01491361/c.JPEG"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """An empty folder on loopback, which stands in for every address that data comes from."""
    (folder := tmp_path / "site").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(folder) as url:
        local = lambda address: f"{url}/{address.rpartition('/')[2]}"
        digest = hashlib.sha256(LIST.encode()).hexdigest()
        monkeypatch.setattr(imagenet, "IMAGE_LIST", PublishedFile(f"{url}/ids.txt", len(LIST), digest))
        for name, archive in archives.CORRUPTED.items():
            monkeypatch.setitem(archives.CORRUPTED, name, archive._replace(url=local(archive.url)))
        for splits in archives.SOURCES.values():
            for split, source in splits.items():
                files = tuple(file._replace(url=local(file.url)) for file in source.files)
                monkeypatch.setitem(splits, split, source._replace(files=files))
        yield folder


REAL_FILES = {
    file for splits in archives.SOURCES.values() for source in splits.values() for file in source.files
}


@pytest.fixture
def tfds(monkeypatch):
    library = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    return library


@pytest.fixture
def prepare(tfds, tmp_path):
    """Has TFDS write a set as its own builders do: keyed by index, and so shuffled."""

    def png(pixels):
        Image.fromarray(pixels.squeeze()).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def run(set_name, images, labels, *, texts=None, split="test", shape=None, file_format="array_record"):
        class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            name, VERSION = set_name, tfds.core.Version("3.0.2")

            def _info(self):
                features = {
                    "image": tfds.features.Image(shape=shape or images[0].shape),
                    "label": tfds.features.ClassLabel(num_classes=1000),
                } | {key: tfds.features.Text() for key in texts or {}}
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, manager):
                return {split: self._generate_examples()}

            def _generate_examples(self):
                for index, (image, label) in enumerate(zip(images, labels, strict=True)):
                    example = {"image": png(image), "label": label}
                    yield index, example | {key: values[index] for key, values in (texts or {}).items()}

        builder = Builder(data_dir=tmp_path / "data", file_format=file_format)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        return builder

    return run


def test_prepared_cifar_comes_in_its_canonical_order(prepare):
    images, labels = noise(30, 32, 32, 3), CIFAR_LABELS * 3
    stored = prepare("cifar10", images, labels, texts=IDS).as_data_source("test")
    assert [stored[index]["label"] for index in range(10)] != CIFAR_LABELS
    loaded, loaded_labels = load_dataset("cifar10", 10)
    np.testing.assert_equal((loaded[:], loaded_labels), (images[:10], CIFAR_LABELS))


def test_real_cifar_through_tfds(prepare, reference_dir):
    images, labels = load_npz(reference_dir / "data/cifar10_test.npz", 100)
    prepare("cifar10", images, labels, texts=IDS)
    loaded, loaded_labels = load_dataset("cifar10", 10)
    np.testing.assert_equal((loaded[:], loaded_labels), (images[:10], CIFAR_LABELS))


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_prepared_mnist_has_no_ids_and_is_put_in_order_too(prepare, file_format):
    images, labels = noise(30, 28, 28, 1), np.arange(30) % 10
    prepare("mnist", images, labels, file_format=file_format)
    loaded, loaded_labels = load_dataset("mnist")
    np.testing.assert_equal((loaded[:], loaded_labels), (images, labels))


def test_records_that_tensorflow_wrote_are_read_without_it(tfds):
    """In a new process, since TFDS imports its parts late, and other tests have imported them all."""
    script = (
        "import sys; from a3jax.data import load_dataset;"
        f"x, y = load_dataset('mnist', data_dir={str(WRITTEN_BY_TENSORFLOW)!r});"
        "print(x.shape, x[:, 9, 9, 0].tolist(), y.tolist(), 'tensorflow' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == f"(20, 28, 28, 1) {list(range(0, 200, 10))} {list(range(10)) * 2} False\n"


def test_records_that_are_cut_short(tfds, tmp_path):
    (shard,) = shutil.copytree(WRITTEN_BY_TENSORFLOW, tmp_path / "data").rglob("*.tfrecord*")
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(a3jax.InputError, match="cut short"):
        load_dataset("mnist")


def test_any_other_prepared_set(prepare):
    images = [np.full((5 + label, 9, 3), 20 * label, np.uint8) for label in range(6)]
    prepare("my_birds", images, range(6), split="validation", shape=(None, None, 3))
    loaded, labels = load_dataset("my_birds:3.0.2", preprocessing="Res4")
    assert (loaded.shape, sorted(labels)) == ((6, 4, 4, 3), list(range(6)))
    np.testing.assert_equal(loaded[:, 0, 0, 0], 20 * labels)
    for name, options, message in [
        ("my_birds", {}, "differ in size"),
        ("my_birds", {"split": "test"}, "one of: validation"),
        ("my_birds:9.0.0", {}, "can't be read"),
        ("my_birds", {"n": 7}, "the 6 images"),
    ]:
        with pytest.raises(a3jax.InputError, match=message):
            load_dataset(name, **options)[0][:]


def test_a_split_without_labels_is_refused(prepare):
    prepare("contest", noise(2, 4, 4, 3), [-1, -1])
    with pytest.raises(a3jax.InputError, match="no labels"):
        load_dataset("contest")


def test_every_archive_has_the_checksum_that_tfds_lists(tfds):
    listed = tfds.download.checksums.get_all_url_infos()
    assert {
        PublishedFile(url, listed[url].size, listed[url].checksum) for url, *_ in REAL_FILES
    } == REAL_FILES


@pytest.mark.parametrize("name", ["mnist", "cifar10", "cifar100"])
def test_download_then_use_offline(site, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    images, labels = noise(10, *((28, 28, 1) if name == "mnist" else (32, 32, 3))), np.uint8(CIFAR_LABELS)
    source = archives.SOURCES[name]["test"]
    urls = [file.url for file in source.files]
    files = [site / url.rpartition("/")[2] for url in urls]
    if name == "mnist":
        files[0].write_bytes(gzip.compress(struct.pack(">4I", 2051, 10, 28, 28) + images.tobytes()))
        files[1].write_bytes(gzip.compress(struct.pack(">2I", 2049, 10) + labels.tobytes()))
    else:
        coarse = [np.full(10, 19, np.uint8)] if name == "cifar100" else []
        records = np.column_stack([*coarse, labels, images.transpose(0, 3, 1, 2).reshape(10, -1)])
        member = "cifar-100-binary/test.bin" if coarse else "cifar-10-batches-bin/test_batch.bin"
        write_tar(files[0], {"readme.html": b"", member: records.tobytes()}, "w:gz")
    published = (
        PublishedFile(url, file.stat().st_size, hashlib.sha256(file.read_bytes()).hexdigest())
        for url, file in zip(urls, files, strict=True)
    )
    monkeypatch.setitem(archives.SOURCES[name], "test", source._replace(files=tuple(published)))

    whole = files[0].read_bytes()
    files[0].write_bytes(whole[:-10])
    with pytest.raises(a3jax.InputError, match=r"(?s)wrong checksum.*downloads.manual"):
        load_dataset(name)
    files[0].write_bytes(whole)
    if name == "cifar100":  # by hand, as on a machine without a network
        by_hand = files[0].rename(tmp_path / "data/downloads/manual" / files[0].name)
        by_hand.write_bytes(whole[:-10])
        with pytest.raises(a3jax.InputError, match=r"is damaged.*wrong checksum"):
            load_dataset(name)
        by_hand.write_bytes(whole)
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(load_dataset, [name] * 8)), [(images, labels)] * 8)

    shutil.rmtree(tmp_path / "data/downloads")
    monkeypatch.setitem(sys.modules, "gdown", None)
    np.testing.assert_equal(load_dataset(name, 3), (images[:3], labels[:3]))
    assert load_dataset(name, preprocessing="Res8", channels=3)[0][:].shape == (10, 8, 8, 3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mnist", {"data_dir": WRITTEN_BY_TENSORFLOW}, r"a3jax\[data\]"),
        ("cifar-10", {}, "Give mnist, cifar10"),
        ("kaggle:birds", {}, "Unknown data set"),
        ("cifar10", {"split": "val"}, "one of: test, train"),
        ("cifar10", {"preprocessing": "resize"}, "like Res256Crop224"),
        ("cifar10", {"data_dir": "memory://sets"}, "local files"),
        ("imagenet", {}, "image-net.org"),
        ("imagenet", {"split": "train"}, "--split does not apply"),
    ],
)
def test_refusals(monkeypatch, name, options, message):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(a3jax.InputError, match=message):
        load_dataset(name, **options)


def write_listed(folder, *, flat=False):
    for value, line in enumerate(LIST.split()):
        save_flat(folder / (line.partition("/")[2] if flat else line), value, (20, 30))


def assert_listed(loaded, side=224):
    images, labels = loaded
    assert (images.shape, images[:, side // 2, side // 2, 0].tolist()) == ((3, side, side, 3), [0, 1, 2])
    assert labels.tolist() == [999, 0, 3]


@pytest.mark.parametrize("bad", [None, "<html>Too many requests</html>", LIST[:-5], LIST + "\n"])
def test_the_imagenet_list_is_checked_then_kept(tmp_path, site, bad):
    write_listed(tmp_path / "data/val")
    if bad:
        (site / "ids.txt").write_text(bad)
    with pytest.raises(a3jax.InputError, match=r"(?s)ids.txt failed.*save the file as .*cache"):
        load_dataset("imagenet")
    assert not list(tmp_path.glob("cache/*/*"))
    (site / "ids.txt").write_text(LIST)
    assert_listed(load_dataset("imagenet"))
    (site / "ids.txt").unlink()
    assert_listed(load_dataset("imagenet", preprocessing="Crop288"), 288)


@pytest.mark.parametrize("flat", [False, True])
def test_an_imagenet_list_from_windows(tmp_path, flat):
    write_listed(tmp_path / "val", flat=flat)
    (tmp_path / "ids.txt").write_text(LIST.replace("/", "\\") + "\n\n", "utf-8-sig", newline="\r\n")
    assert_listed(load_dataset("imagenet", data_dir=tmp_path, image_list=tmp_path / "ids.txt"))


def test_a_listed_image_that_is_missing_is_named(tmp_path, site):
    write_listed(tmp_path / "data/val")
    (site / "ids.txt").write_text(LIST)
    (tmp_path / "data/val/n01491361/c.JPEG").unlink()
    with pytest.raises(a3jax.InputError, match=r"can't be found: .*n01491361.c\.JPEG"):
        load_dataset("imagenet")
    assert load_dataset("imagenet", 2, data_dir=tmp_path / "data/val")[1].tolist() == [999, 0]


def test_the_list_picks_from_imagenet_in_tfds(prepare, site):
    (site / "ids.txt").write_text(LIST)
    images = [np.full((20, 30 + value, 3), value, np.uint8) for value in (1, 0, 9, 2)]
    names = {"file_name": ["a.JPEG", "b.JPEG", "unlisted.JPEG", "c.JPEG"]}
    prepare("imagenet2012", images, [0, 999, 5, 3], texts=names, split="validation", shape=(None, None, 3))
    assert_listed(load_dataset("imagenet"))
    (site / "other.txt").write_text("n01440764/d.JPEG")
    with pytest.raises(a3jax.InputError, match=r"lacks 1 of the listed images, such as d\.JPEG"):
        load_dataset("imagenet", image_list=site / "other.txt")


def test_imagenet_classes_are_the_sorted_wordnet_ids():
    assert list(imagenet.classes()) == sorted(imagenet.classes())
    assert len(imagenet.classes()) == 1000
    assert WNIDS.items() <= imagenet.classes().items()


def test_imagenet_c(tmp_path, site):
    (site / "ids.txt").write_text(LIST)
    write_listed(tmp_path / "data/ImageNet-C/fog/2")
    assert_listed(load_corrupted("imagenet", "fog", 2))
    with pytest.raises(a3jax.InputError, match=r"fog.3 does not exist"):
        load_corrupted("imagenet", "fog", 3)


@pytest.mark.parametrize(("dataset", "name"), [("cifar10", "CIFAR-10-C"), ("cifar100", "CIFAR-100-C")])
@pytest.mark.parametrize("unpacked", [True, False])
def test_cifar_c(tmp_path, site, monkeypatch, dataset, name, unpacked):
    fog = noise(50, 32, 32, 3)
    files = {f"{name}/fog.npy": npy_bytes(fog), f"{name}/labels.npy": npy_bytes(np.uint8(CIFAR_LABELS * 5))}
    if unpacked:
        (tmp_path / "data" / name).mkdir(parents=True)
        for path, contents in files.items():
            (tmp_path / "data" / path).write_bytes(contents)
    else:
        write_tar(archive := site / f"{name}.tar", files)
        checksum = hashlib.md5(archive.read_bytes()).hexdigest()
        monkeypatch.setitem(archives.CORRUPTED, name, archives.CORRUPTED[name]._replace(checksum=checksum))
    np.testing.assert_equal(load_corrupted(dataset, "fog", 3, 4), (fog[20:24], CIFAR_LABELS[:4]))
    np.testing.assert_equal(load_corrupted(dataset, "fog", 5), (fog[40:], CIFAR_LABELS))
    for arguments, message in [
        (("fog", 1, 11), "the 10 images of each severity"),
        (("fog", 0), "Choose from: 1, 2"),
        (("mist", 1), "Choose from: shot_noise"),
        (("snow", 1), "snow.npy"),
    ]:
        with pytest.raises(a3jax.InputError, match=message):
            load_corrupted(dataset, *arguments)
