from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from a3jax.core.errors import InputError
from a3jax.models import ARCHITECTURES, load_checkpoint
from a3jax.models.loading import ImageModel

FIXTURES = Path(__file__).parent / "fixtures" / "checkpoints"

predict = nnx.jit(lambda model, images: model(images))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_equal_pytorchs(name, tmp_path):
    torch = pytest.importorskip("torch")
    from experiments.torch_networks import build

    torch.manual_seed(0)
    twin = build(name)
    for tensor_name, tensor in twin.state_dict().items():
        if tensor.ndim > 1:
            torch.nn.init.kaiming_normal_(tensor)  # Keeps the logits sensitive to the first layers.
        elif tensor_name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim:
            tensor.normal_(0, 0.2)
    torch.save(twin.state_dict(), tmp_path / "model.pt")
    images = np.random.default_rng(0).random((3, *ARCHITECTURES[name].input_shape), np.float32)
    expected = twin(torch.from_numpy(images).permute(0, 3, 1, 2)).detach().numpy()
    with jax.default_matmul_precision("highest"):
        logits = predict(load_checkpoint(name, tmp_path / "model.pt"), images)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize(
    ("name", "count", "correct"),
    [
        ("mnist_trades", 10_000, 9948),
        ("mnist_wk17a", 10_000, 9811),
        ("mnist_madry_tiny", 10_000, 9794),
        ("cifar10_cnn_a_adv", 10_000, 6563),
        ("cifar10_resnet3b2_bn", 10_000, 7989),
        ("cifar10_resnet20_pgd_at", 1000, 848),
    ],
)
def test_clean_accuracy_of_the_real_checkpoints(reference_dir, name, count, correct):
    (path,) = (reference_dir / "models").glob(f"{name}.pt*")
    model = load_checkpoint(name, path)
    with np.load(reference_dir / "data" / f"{name.partition('_')[0]}_test.npz") as data:
        images, labels = data["images"][:count], data["labels"][:count]
    with jax.default_matmul_precision("highest"):
        logits = [predict(model, batch / np.float32(255)) for batch in np.split(images, count // 250)]
    assert (np.concatenate(logits).argmax(axis=1) == labels).sum() == correct


def test_an_unknown_name_gets_the_nearest_and_the_list():
    with pytest.raises(InputError, match=r"Did you mean 'mnist_wk17a'\?") as refusal:
        load_checkpoint("MNIST_wk17", "model.pt")
    assert all(name in str(refusal.value) for name in ARCHITECTURES)


def test_the_chosen_weights_must_fit():
    with pytest.raises(InputError, match=r"with_ema\.pt doesn't fit mnist_wk17a") as refusal:
        load_checkpoint("mnist_wk17a", FIXTURES / "with_ema.pt", key="ema")
    assert "extra: fc.weight (1,)" in str(refusal.value)
    assert str(refusal.value).count("missing: ") == 8


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 3, 32, 32), np.float32), ((32, 32, 3), np.float32), ((1, 32, 32, 3), np.uint8)]
)
def test_refuses_other_images(shape, dtype):
    model = ImageModel(nnx.Sequential(), (32, 32, 3))
    with pytest.raises(InputError, match=r"floats in \[0, 1\] shaped \(N, 32, 32, 3\)"):
        model(np.zeros(shape, dtype))
