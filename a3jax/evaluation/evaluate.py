"""`evaluate`: a model and a test set in, a report out."""

from collections.abc import Mapping
from typing import Any

from a3jax.attacks.registry import AttackChoice
from a3jax.core.classifier import Model
from a3jax.core.goal import GoalChoice
from a3jax.core.threat import NormChoice
from a3jax.evaluation.inputs.request import Arguments, Budget, Radii
from a3jax.evaluation.reports.report import Report
from a3jax.evaluation.running.conduct import conduct
from a3jax.evaluation.running.progress import ProgressChoice
from a3jax.output.folders import StrPath


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    norm: NormChoice = "Linf",
    eps: Radii = None,
    attack: AttackChoice | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    out_dir: StrPath | None = None,
    progress: ProgressChoice = True,
    *,
    budget: Budget = None,
    precision: str = "auto",
    bounds: Any = (0, 1),
    mask: Any = None,
    targets: Any = None,
    goal: GoalChoice = None,
    reject_class: int | None = None,
    surrogate: Model | None = None,
    trust_labels: bool = False,
    source: Mapping[str, Any] | None = None,
    all_hosts: bool = True,
) -> Report:
    """Measures a classifier's robust accuracy.

    Args:
        model: A function from a batch of images to logits, a Flax NNX module, a PyTorch module or a
            `Classifier`. Any normalisation belongs inside it.
        images: NHWC floats in [0, 1], or uint8 meaning value/255. Any shape after the first axis works.
            A PyTorch module gets them as they are, so for one they have channels first. With no
            `labels`, this is a `Dataset` or an iterable of (images, labels) batches.
        labels: One class number for each image, or one-hot rows. With a goal function, any array with a row
            for each image, a tuple or dictionary of such arrays, or None.
        norm: "Linf", "L2", "L1", "L0", "L0-entries", "patch", or your own subclass of `Threat`.
        eps: The radius, in the units of the images. It has no default. With a list of radii, the report
            is for the largest, and `report.curve` has the robust accuracy at each. Under "L0" it is
            the number of pixels that may change, and under "patch" the side of the square.
        attack: A name in `a3jax.attacks.ATTACKS`, an attack object, or a list of them, each of which
            gets the survivors of those before. The default is "a3-plus".
        seed: Picks every random draw.
        batch_size: The most images in one pass of the search on one device. By default it follows
            from the model and the memory. It is halved if the device runs out of memory.
        out_dir: A folder or an object-store URL for the progress and the report. If it holds this
            same evaluation, that is resumed or returned; if it holds another, the call is refused.
        progress: Whether to show progress on standard error, or a function to call with each `Update`
            instead. With several hosts, only the first calls it.
        budget: The most gradients that "a3-plus" may take for each image given, or "quick" for 20 at
            each radius. By default it stops when images stop falling.
        precision: With "auto", an accelerator searches in the fastest precision that the model tolerates.
            "float32" turns that off, and the faster pass that gives the verdicts which are not close. The
            last word is always that of the PyTorch module itself, or else of the model in float32.
        bounds: The range of the inputs, as two numbers or two arrays that broadcast to one image. Either
            may be infinite. With (0, 255), uint8 images are taken as they are.
        mask: Booleans that broadcast to `images`. Only the pixels that are True may change.
        targets: One wrong class for each image. An image is then broken only if it is given that class.
        goal: A function `goal(output, label)` of one image, in `jax.numpy`, which is positive when the
            attack has won. It decides the verdict, and the search maximises it. The model may then return
            any arrays with a row for each image. "top-5" measures top-5 accuracy.
        reject_class: The class that means "rejected". An image is then broken only if it is given another
            wrong class, and a clean image that is rejected counts as misclassified.
        surrogate: Another model with the same classes, whose gradients lead the search. The logits and
            the verdict are still those of `model`.
        trust_labels: True says that the labels are right, even if another numbering of the classes fits
            the model far better, as it may after unlearning or with a backdoor.
        source: Anything JSON can hold about where the model and data came from, kept in the report.
        all_hosts: Under `jax.distributed`, every host makes the same call and gets the same report.
            With False, this host evaluates by itself.

    Raises:
        InputError: An argument can't be used, or the model is one whose figure would mean nothing.
    """
    return conduct(Arguments.among(locals()), out_dir, progress, source, all_hosts)
