"""Folders of image files: their labels, their pixels, and the memory that they take."""

import csv
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image

import a3jax
from a3jax.core.images import Images
from a3jax.data import LazyImages, load_dataset, load_files, pictures
from a3jax.data.preprocessing import Preprocessing
from tests.data_files import WNIDS, library, manuals_examples, noise, save_flat, save_image


def test_numbered_folders_with_every_kind_of_file(tmp_path):
    for label in range(12):
        name, mode = [("a.png", "L"), ("b.PNG", "RGBA"), ("c.png", "P"), ("d.png", "LA")][label % 4]
        save_image(tmp_path / str(label) / name, np.full((8, 8, 3), 51 * (label % 6), np.uint8), mode)
        for stray in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt"):
            (tmp_path / str(label) / stray).write_text("not an image")
    Image.new("RGB", (8, 8), (128, 128, 128)).save(tmp_path / "11/z.JPG")
    save_flat(tmp_path / "__MACOSX/0/a.png", 7)
    save_flat(tmp_path / "3/.ipynb_checkpoints/a.png", 7)
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "logs").mkdir()
    (tmp_path / "2/loop").symlink_to(tmp_path / "2")

    images, labels = load_files(tmp_path)
    assert labels.tolist() == [*range(12), 11]
    assert (images.shape, images.dtype) == ((13, 8, 8, 3), np.uint8)
    assert [np.unique(image).tolist() for image in images[:]] == [[51 * (i % 6)] for i in range(12)] + [[128]]


def test_a_missing_class_shifts_no_number(tmp_path):
    for label in ("2", "007", "10"):
        save_flat(tmp_path / label / "a.png", 0)
    assert load_files(tmp_path)[1].tolist() == [2, 7, 10]


def test_named_folders_are_sorted_unless_listed(tmp_path):
    for value, name in enumerate(["cat", "dog", "train"]):
        save_flat(tmp_path / name / "a.png", value)
    assert load_files(tmp_path)[1].tolist() == [0, 1, 2]
    (tmp_path / "classes.txt").write_bytes(b'\xef\xbb\xbftrain\r\n"ant, red"\r\ndog \r\ncat\r\n\r\n')
    images, labels = load_files(tmp_path, classes=tmp_path / "classes.txt")
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([2, 1, 0], [0, 2, 3])


def test_a_class_folder_from_macos_matches_its_listed_name(tmp_path):
    save_flat(tmp_path / "e\u0301meu/a.png", 0)
    (tmp_path / "classes.txt").write_text("cat\némeu", "utf-8")
    assert load_files(tmp_path, classes=tmp_path / "classes.txt")[1].tolist() == [1]


def test_greyscale_folders_have_one_channel(tmp_path):
    save_image(tmp_path / "0/a.png", noise(5, 6))
    np.testing.assert_equal(load_files(tmp_path)[0][0], noise(5, 6)[..., None])
    assert load_files(tmp_path, channels=3)[0].shape == (1, 5, 6, 3)


def test_n_takes_from_every_class(tmp_path):
    for label, size in enumerate([4, 8, 4]):
        for image in range(size):
            save_flat(tmp_path / f"{label}/{image}.png", image)
    images, labels = load_files(tmp_path, 4)
    assert (labels.tolist(), images[:, 0, 0, 0].tolist()) == ([0, 1, 1, 2], [0, 0, 1, 0])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_photographs_are_turned_upright(tmp_path, orientation, suffix):
    upright = np.kron(np.uint8([[0, 50, 100], [150, 200, 250]]), np.ones((8, 8), np.uint8))
    turned = upright.T if orientation > 4 else upright
    flips = {1: (), 2: 1, 3: (0, 1), 4: 0, 5: (), 6: 0, 7: (0, 1), 8: 1}
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    save_image(tmp_path / "n01440764/a.png", upright)
    stored = Image.fromarray(np.ascontiguousarray(np.flip(turned, flips[orientation])))
    stored.save(tmp_path / f"n01440764/b.{suffix}", exif=exif, quality=100, lossless=True)
    np.testing.assert_array_equal(load_files(tmp_path)[0][..., 0], [upright, upright])


def test_a_malformed_tag_beside_the_orientation_does_no_harm(tmp_path):
    # The second tag is XResolution, as text where a fraction belongs.
    tags = struct.pack("<IH" + "HHI4s" * 2 + "I", 8, 2, 274, 3, 1, b"\x06", 282, 2, 3, b"72", 0)
    (tmp_path / "0").mkdir()
    Image.new("RGB", (8, 4)).save(tmp_path / "0/a.jpg", exif=b"Exif\0\0II*\0" + tags)
    assert load_files(tmp_path)[0].shape == (1, 8, 4, 3)


def test_imagenet_is_read_as_stored(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    names = ["n01440764/ILSVRC2012_val_00000293.JPEG", "n01440764/renamed.JPEG"]
    (tmp_path / "n01440764").mkdir()
    for name in names:
        Image.fromarray(noise(4, 4, 3)).save(tmp_path / name, "PNG", exif=exif)
    (tmp_path / "ids.txt").write_text("\n".join(names))
    listed, _ = load_dataset(
        "imagenet", data_dir=tmp_path, image_list=tmp_path / "ids.txt", preprocessing="ToTensor"
    )
    np.testing.assert_array_equal(listed[:], [noise(4, 4, 3)] * 2)
    np.testing.assert_array_equal(load_files(tmp_path)[0][:], [noise(4, 4, 3), np.rot90(noise(4, 4, 3), -1)])


def test_some_imagenet_classes_keep_their_true_labels(tmp_path):
    for index, wnid in enumerate(WNIDS):
        save_flat(tmp_path / wnid / "a.JPEG", 9, (30 + index, 40))
    images, labels = load_files(tmp_path)
    assert (images.shape, labels.tolist()) == ((3, 224, 224, 3), list(WNIDS.values()))
    assert load_files(tmp_path, 1)[0].shape == (1, 224, 224, 3)


def test_real_imagenet_files(reference_dir):
    folder, table = reference_dir / "data/imagenet_val", reference_dir / "data/imagenet_val.csv"
    rows = list(csv.DictReader(table.read_text().splitlines()))
    images, labels = load_files(folder)
    assert labels.tolist() == sorted(int(row["label"]) for row in rows)
    listed, listed_labels = load_files(folder, labels=table)
    assert listed_labels.tolist() == [int(row["label"]) for row in rows]
    np.testing.assert_equal(listed[np.argsort(listed_labels)], images[:])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "no subfolders with images"),
        (["train/0/a.png", "test/0/a.png"], "is a split, not a class"),
        (["0/a.png", "1/a.png", "old/a.png"], r"class numbers, except \['old'\]"),
        (["n01440764/a.png", "n99999999/a.png"], "ImageNet's classes, except"),
        (["cat/a.png", "bird/notes.txt"], r"\['bird'\].*hold no images"),
        (["0/a.png", "0/wide.png"], r"wide.png is shaped \(4, 5, 3\).*--preprocessing"),
        (["0/a.png", "0/cut.png"], "Can't read .*cut.png"),
        (["0/a.png", "0/phone.HEIC"], "phone.HEIC: it is none of"),
        (["0/deep.png"], "more than 8 bits"),
    ],
)
def test_folder_refusals(tmp_path, files, message):
    for path in (tmp_path / name for name in files):
        save_image(path, noise(4, 5 if path.stem == "wide" else 4, 3))
        if path.stem == "deep":
            save_image(path, np.full((4, 4), 1000, np.uint16))
        elif path.stem in ("cut", "phone"):
            path.write_bytes(path.read_bytes()[:60] if path.stem == "cut" else b"ftypheic")
    with pytest.raises(a3jax.InputError, match=message):
        load_files(tmp_path)[0][:]


def test_lazy_images_index_like_an_array(monkeypatch):
    pixels, decoded = noise(6, 2, 3, 1), []
    monkeypatch.setattr(pictures, "CACHE_BYTES", pixels[:4].size)
    images = LazyImages(6, lambda index: decoded.append(index) or pixels[index])
    rows = [2, -1, np.s_[5:1:-2], np.s_[9:], [3, 3, 0], np.arange(6) > 2, np.zeros(0, int)]
    for index in [*rows, np.s_[1:, 0], np.s_[..., 0], np.s_[:]]:
        np.testing.assert_array_equal(images[index], pixels[index], strict=True)
    images[1][:] = 0
    decoded.clear()
    np.testing.assert_array_equal(np.asarray(images), pixels)
    assert decoded == [4, 5]


def test_reading_a_whole_set_holds_only_the_cache_and_a_chunk(monkeypatch):
    monkeypatch.setattr(pictures, "CACHE_BYTES", 1 << 20)
    image = noise(64, 64, 3)
    tracemalloc.start()
    try:
        Images(LazyImages(8000, lambda _: image)).fingerprint(np.zeros(8000, int))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8000 * image.size * 0.6


def speckled(width, height):
    """Noise, on which a crop that is one pixel off, or another filter, shows."""
    return Image.fromarray(noise(height, width, 3))


# What torchvision 0.29 gives: the first pixel, the last, and one inside.
RECORDED = {
    ("Res256Crop224", (500, 375)): [[111, 124, 136], [116, 128, 176], [117, 131, 136]],
    ("Res256Crop224", (333, 500)): [[148, 194, 115], [137, 123, 79], [164, 190, 153]],
    ("BicubicRes256Crop224", (500, 334)): [[164, 203, 194], [144, 128, 145], [133, 124, 84]],
    ("BicubicRes248Crop224", (120, 90)): [[93, 179, 233], [46, 130, 186], [117, 78, 98]],
    ("Res224", (500, 375)): [[161, 141, 143], [102, 155, 111], [116, 122, 120]],
    ("Crop288", (501, 291)): [[218, 182, 72], [3, 241, 184], [84, 98, 89]],
    ("Crop288", (285, 301)): [[0, 0, 0], [0, 0, 0], [212, 49, 72]],
}


@pytest.mark.parametrize(("name", "size"), RECORDED)
def test_preprocessing_gives_torchvisions_recorded_pixels(name, size):
    pixels = np.asarray(Preprocessing.named(name)(speckled(*size)), int)
    np.testing.assert_allclose(pixels[[0, -1, 100], [0, -1, 100]], RECORDED[name, size], rtol=0, atol=1)


def test_preprocessing_equals_torchvisions(reference_dir):
    transforms = library("torchvision.transforms")
    bicubic = transforms.InterpolationMode.BICUBIC
    theirs = {
        "Res256Crop224": [transforms.Resize(256), transforms.CenterCrop(224)],
        "BicubicRes256Crop224": [transforms.Resize(256, bicubic), transforms.CenterCrop(224)],
        "BicubicRes248Crop224": [transforms.Resize(248, bicubic), transforms.CenterCrop(224)],
        "BicubicRes224Crop224": [transforms.Resize(224, bicubic), transforms.CenterCrop(224)],
        "Res224Crop224": [transforms.Resize(224), transforms.CenterCrop(224)],
        "Res224": [transforms.Resize([224, 224])],
        "Crop288": [transforms.CenterCrop(288)],
    }
    folder = reference_dir / "data/imagenet_val"
    originals = [Image.open(path).convert("RGB") for path in sorted(folder.glob("*/*.JPEG"))]
    for name, parts in theirs.items():
        expected = [np.asarray(transforms.Compose(parts)(image)) for image in originals]
        np.testing.assert_array_equal(load_files(folder, preprocessing=name)[0][:], expected)


def test_the_manuals_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("cat", "dog"):
        save_flat(tmp_path / "photos" / name / "a.jpg", 0, (30, 40))
    exec(manuals_examples()[0], {})
    assert capsys.readouterr().out == "(2, 224, 224, 3) [0 1]\n"
