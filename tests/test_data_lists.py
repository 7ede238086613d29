"""Lists of labels, of paths and of classes, as people and spreadsheets save them."""

import numpy as np
import pytest

import a3jax
from a3jax.data import load_files
from tests.data_files import noise, save_flat


@pytest.fixture
def listed(tmp_path):
    """Reads two images through a list with the given contents."""
    save_flat(tmp_path / "é/a 1.png", 10)
    save_flat(tmp_path / "b.png", 20)

    def read(contents):
        (tmp_path / "list.csv").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        images, labels = load_files(tmp_path, labels=tmp_path / "list.csv")
        return images[:, 0, 0, 0].tolist(), labels.tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label\né/a 1.png,3\nb.png,0\n",
        "\ufeffPath;Label\r\né\\a 1.png;3\r\nb.png;0\r\n;\r\n",
        '\ufeff"é/a 1.png", "3"\r\n\r\n"b.png", "0"',
        "sep=;\nMy test set;;\n\nlabel;note;File name\n3.0;a, b;é/a 1.png\n0.0;;b.png",
        ",path,label\r0,é/a 1.png,3\r1,b.png,0\r",
        "é/a 1.png\tn01491361\nb.png\tn01440764\n",
        "é/a 1.png 3\nb.png 0\n",
        "e\u0301/a 1.png,3E+00\nb.png,0E+00\n",
        "Labels\npath,true_label,target\né/a 1.png,3,5\nb.png,0,6\n",
        "id,path,class_name,class_id\n1,é/a 1.png,shark,3\n2,b.png,tench,0\n",
        'path,label,note\né/a 1.png,3,"two\nlines"\nb.png,0,a 12" disc\n',
        "id,label\né/a 1,3\nb,0\n",
    ],
)
def test_a_list_reads_the_same_however_it_is_saved(listed, text):
    assert listed(text) == ([10, 20], [3, 0])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("b.png,0".encode("utf-16"), "Save it as UTF-8"),
        ("b.png,0".encode("utf-16-le"), "Save it as UTF-8"),
        ("b.png,0\nc.png,1", "1 of the 2 listed images can't be found: .*c.png"),
        ("b.png,0\nb.png,0", "Line 2 .* repeats b.png"),
        ("path,label\nb.png,", "Line 2 .* no label"),
        ("b.png,1.5", "the label '1.5'"),
        ("é/a 1.png;3\nb.png;1.000", "Line 2 .* Write 1 or 1000"),
        ("b.png,-1", "the label '-1'"),
        ("b.png,0,1", "has 3 cells"),
        ("name,label\nb.png,0", "one column named `path`"),
        ("file,image,label\nb.png,é/a 1.png,0", r"\['file', 'image'\], and needs one column named `path`"),
        ('path,label,note\nb.png,0,"new\né/a 1.png,3,old', "Line 2 .* end of data.*quotes"),
        ('path,label,note\nb.png,0,"new\né/a 1.png,3,"old"', "Line 2 .*quotes"),
        ('path,label,note\nb.png,0,"new\né/a 1.png,3,12"', "Line 2 .* runs on to line 3"),
        ("path,x,y,class_id\nb.png,5,6,0", r"\['x', 'y', 'class_id'\]"),
        ("path,digit,target\nb.png,0,6", r"\['digit', 'target'\]"),
        ("path,class,target\nb.png,cat,6", r"\['class', 'target'\]"),
        ("path,label,true_label\nb.png,6,0", r"\['label', 'true_label'\]"),
        ("b.png,0\nb,1", "listed twice"),
        pytest.param("b.png," + "7" * 100_000, r"^.{,300}the label '7{40}…7{40}'", id="a long label"),
        pytest.param("b" * 100_000 + ",0", r"^.{,500}$", id="a long path"),
        ("path,label\n", "no images"),
        ("\n", "is empty"),
    ],
)
def test_list_refusals(listed, contents, message):
    with pytest.raises(a3jax.InputError, match=message):
        listed(contents)


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("12\n0\n", None),
        ("\ufeffLabel\r\n12\r\n0\r\n\r\n", None),
        ("1.200000000000000000e+01\n0.000000000000000000e+00\n", None),
        ("12.000\n0.000\n", None),
        ("id;label\n0;12\n1;0", None),
        ("id,label\n1,0\n0,12", "out of order"),
        ("label,id\n12,7\n0,9", None),
        ("label,id\n0,9\n12,7", r"\['id'\] .* out of order"),
        ("label,sample\n0,2\n12,1", r"\['sample'\] .* out of order"),
        ("0,12\n1,0", "has 2 cells"),
        ("12\n", "2 images and 1 labels"),
    ],
)
def test_labels_in_text(tmp_path, text, refusal):
    np.save(tmp_path / "x.npy", noise(2, 4))
    (tmp_path / "y.csv").write_bytes(text.encode())
    if refusal:
        with pytest.raises(a3jax.InputError, match=refusal):
            load_files(tmp_path / "x.npy", labels=tmp_path / "y.csv")
    else:
        assert load_files(tmp_path / "x.npy", labels=tmp_path / "y.csv")[1].tolist() == [12, 0]


def test_a_class_called_y_is_no_header(tmp_path):
    np.save(tmp_path / "x.npy", noise(2, 4))
    (tmp_path / "letters.txt").write_text("x\ny\n#")
    (tmp_path / "y.csv").write_text("y\n#")
    _, labels = load_files(tmp_path / "x.npy", labels=tmp_path / "y.csv", classes=tmp_path / "letters.txt")
    assert labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    "first", ["class", "Class name", "label_names", "CIFAR-10 classes", "Mine:", "# in order", "```"]
)
def test_a_list_of_classes_holds_nothing_else(tmp_path, first):
    save_flat(tmp_path / "cat/a.png", 0)
    (tmp_path / "classes.txt").write_text(f"{first}\ncat\ndog")
    with pytest.raises(a3jax.InputError, match=f"Line 1 .* looks like a (header|comment), '{first}'"):
        load_files(tmp_path, classes=tmp_path / "classes.txt")


def test_a_class_name_with_a_line_break(tmp_path):
    (tmp_path / "classes.txt").write_text('cat\n"sea\nlion"\ndog')
    with pytest.raises(a3jax.InputError, match=r"Line 2 .* opens a quote"):
        load_files(tmp_path, classes=tmp_path / "classes.txt")


def test_the_nips_2017_set(tmp_path):
    save_flat(tmp_path / "0c7ac4a8c9dfa802.png", 10)
    save_flat(tmp_path / "4534e12345678901.png", 20)
    (table := tmp_path / "images.csv").write_text(
        "ImageId,URL,x1,y1,x2,y2,TrueLabel,TargetClass,Title\n"
        "0c7ac4a8c9dfa802,,0,0,0.87,1,306,779,A beetle\n4534e12345678901,,0,0,1,1,884,378,A vase\n"
    )
    with pytest.raises(a3jax.InputError, match=r"count from 1.*--first_label=1.*--first_label=0"):
        load_files(tmp_path, labels=table)
    images, labels = load_files(tmp_path, labels=table, first_label=1)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([10, 20], [305, 883])
    assert load_files(tmp_path, labels=table, first_label=0)[1].tolist() == [306, 884]

    save_flat(tmp_path / "0c7ac4a8c9dfa802.jpg", 30)
    with pytest.raises(a3jax.InputError, match=r"could be .*jpg or .*png"):
        load_files(tmp_path, labels=table, first_label=1)


def test_labels_from_1(tmp_path):
    np.save(tmp_path / "x.npy", noise(2, 4))
    (tmp_path / "classes.txt").write_text("cat\ndog")
    (tmp_path / "y.csv").write_text("2\n1")
    options = {"labels": tmp_path / "y.csv", "classes": tmp_path / "classes.txt"}
    with pytest.raises(a3jax.InputError, match="seem to count from 1"):
        load_files(tmp_path / "x.npy", **options)
    assert load_files(tmp_path / "x.npy", **options, first_label=1)[1].tolist() == [1, 0]
    (tmp_path / "y.csv").write_text("1\n0")
    for n in (None, 1):  # the 0 is not among the first n
        with pytest.raises(a3jax.InputError, match="don't count from 1"):
            load_files(tmp_path / "x.npy", n, **options, first_label=1)
