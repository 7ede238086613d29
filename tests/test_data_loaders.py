"""However a DataLoader samples, every image is read once and in the data set's order, or it is refused."""

import numpy as np
import pytest

import a3jax
from a3jax.core.loaders import gathered
from tests.linear import suggestions

torch = pytest.importorskip("torch")

from torch.utils import data  # noqa: E402

COUNT, SOME = 30, [17, 3, 29, 8, 0]
IMAGES = np.random.default_rng(0).random((COUNT, 3, 2, 2), np.float32)
DATASET = data.TensorDataset(torch.tensor(IMAGES), torch.arange(COUNT))
MASKS = IMAGES > 0.5


class Stream(data.IterableDataset):
    def __init__(self, shuffle=False):
        self.shuffle = shuffle

    def __iter__(self):
        return (DATASET[i] for i in (torch.randperm(COUNT) if self.shuffle else range(COUNT)))


class Wrapper:
    """As timm's prefetching loader is."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class Buckets(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(COUNT).split(7))


def loader(**options):
    return data.DataLoader(DATASET, **{"batch_size": 8} | options)


def generator(batches):
    yield from batches


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"drop_last": True},
        {"drop_last": True, "batch_size": 64},
        {"shuffle": True, "batch_size": None},
        {"sampler": data.DistributedSampler(DATASET, num_replicas=4, rank=1)},
        {"batch_sampler": Buckets(), "batch_size": 1},
        {"sampler": data.BatchSampler(data.RandomSampler(DATASET), 8, True), "batch_size": None},
    ],
    ids=lambda options: ",".join(options),
)
def test_every_image_is_read_in_order(options):
    given = loader(**options)
    settings = dict(vars(given))
    np.testing.assert_equal(gathered(given, None, [MASKS]), (IMAGES, np.arange(COUNT)))
    assert vars(given) == settings


@pytest.mark.parametrize("sampler", [SOME, np.array(SOME), data.SubsetRandomSampler(torch.tensor(SOME))])
def test_listed_images_are_read_as_listed(sampler):
    found = gathered(loader(sampler=sampler, batch_size=2, drop_last=True), None)
    np.testing.assert_equal(found, (IMAGES[SOME], SOME))


def test_a_stream_keeps_its_last_batch():
    found = gathered(data.DataLoader(Stream(), 8, drop_last=True), None)
    np.testing.assert_equal(found, (IMAGES, np.arange(COUNT)))


def test_a_loaders_own_class_still_does_its_work():
    class Halving(data.DataLoader):
        def __iter__(self):
            return ((x / 2, y) for x, y in super().__iter__())

    np.testing.assert_equal(gathered(Halving(DATASET, 8, shuffle=True), None)[0], IMAGES / 2)


@pytest.mark.parametrize(
    "sampler", [data.RandomSampler(DATASET, num_samples=9), data.WeightedRandomSampler([1] * COUNT, COUNT)]
)
def test_a_random_selection_is_refused(sampler):
    given = loader(sampler=sampler)
    with pytest.raises(a3jax.InputError, match="of the data set's 30 images") as refusal:
        gathered(given, None)
    for code, expected in zip(suggestions(refusal), (range(COUNT), SOME), strict=True):
        mended = eval(code, {"torch": torch, "loader": given, "indices": SOME})
        assert gathered(mended, None)[1].tolist() == list(expected)


@pytest.mark.parametrize("wrap", [iter, Wrapper, generator, lambda batches: (pair for pair in batches)])
def test_a_wrapped_loader_is_refused_where_it_would_mislead(wrap):
    with pytest.raises(a3jax.InputError, match="yields 24 of its 30 images"):
        gathered(wrap(loader(drop_last=True)), None)
    with pytest.raises(a3jax.InputError, match="shuffled"):
        gathered(wrap(loader(shuffle=True)), None, [MASKS, None])
    assert len(gathered(wrap(loader(shuffle=True)), None, [MASKS[0], None])[0]) == COUNT
    np.testing.assert_equal(gathered(wrap(loader()), None, [MASKS, None])[0], IMAGES)


def test_a_stream_that_shuffles_itself_is_refused_with_targets():
    with pytest.raises(a3jax.InputError, match="shuffled"):
        gathered(data.DataLoader(Stream(shuffle=True), 8), None, [None, list(range(COUNT))])


def test_the_remedy_for_dictionaries_keeps_the_loader():
    rows = [{"image": image, "label": label} for image, label in DATASET]
    with pytest.raises(a3jax.InputError, match="mapping") as refusal:
        gathered(data.DataLoader(rows, 8), None)
    code = f"torch.utils.data.DataLoader(rows, 8, shuffle=True, {suggestions(refusal)[0]})"
    np.testing.assert_equal(gathered(eval(code, {"torch": torch, "rows": rows}), None)[0], IMAGES)


@pytest.mark.usefixtures("wide_batches")
def test_each_image_keeps_its_own_mask(linear):
    masks = np.random.default_rng(0).random(linear.images.shape) < 0.5
    dataset = data.TensorDataset(torch.tensor(linear.images), torch.tensor(linear.labels))
    shuffled = data.DataLoader(dataset, 16, shuffle=True, drop_last=True)
    report = a3jax.evaluate(linear.model, shuffled, eps=0.1, mask=masks, attack="i-fgsm", progress=False)
    moved = np.asarray(report.adversarial) != linear.images
    assert moved.any() and not moved[~masks].any()
