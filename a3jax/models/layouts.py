"""How each code base names a network's tensors in its checkpoints."""

import dataclasses
import re
from collections.abc import Callable, Mapping

import numpy as np

from a3jax.core.errors import InputError

Tensors = dict[str, np.ndarray]

NOTHING = "(?!)"  # a pattern that never matches
_WRAPPERS = r"^(module\.|model\.|_orig_mod\.|0\.)+"
_CONSTANTS = {
    r"^(normali[sz](e|er|ation)\.)?(mu|mean|new_mean)$": "mu",
    r"^(normali[sz](e|er|ation)\.)?(sigma|std|new_std)$": "sigma",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """How one code base's checkpoints name the tensors. Mappings are `re.sub` rules, applied in turn."""

    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # from the Flax names to the file's
    unused: str = NOTHING  # matches the start of tensors that play no part in the logits
    older: Callable[[Tensors], Mapping[str, str]] = lambda _: {}  # from a file's older names to its newer
    wrappers: str = _WRAPPERS  # matches the prefixes that DataParallel and the like add
    head: str = "fc.weight"  # the Flax name of a tensor with a row for each class

    def saved_name(self, name: str) -> str:
        return _substitute(name, self.names)

    def tidy(self, tensors: Tensors) -> Tensors:
        """Drops unused tensors and wrappers' prefixes, and names normalising constants mu and sigma."""
        bare = _renamed(tensors, {self.wrappers: ""} | _CONSTANTS)
        needed = {name: tensor for name, tensor in bare.items() if not re.match(self.unused, name)}
        return _renamed(needed, self.older(needed))


def _substitute(name: str, substitutions: Mapping[str, str]) -> str:
    for pattern, replacement in substitutions.items():
        name = re.sub(pattern, replacement, name)
    return name


def _renamed(tensors: Tensors, substitutions: Mapping[str, str]) -> Tensors:
    origins: dict[str, str] = {}
    for name in tensors:
        if (first := origins.setdefault(_substitute(name, substitutions), name)) != name:
            raise InputError(f"The checkpoint has both {first} and {name}. Save only one network's weights.")
    return {name: tensors[origin] for name, origin in origins.items()}


def _stages(template: str) -> dict[str, str]:
    """In `template`, {0} counts the stages from 0, and {1} from 1."""
    return {rf"^stages\.{index}\.": template.format(index, index + 1) for index in range(4)}


def _older_swin(tensors: Tensors) -> dict[str, str]:
    """Before timm 0.9, patches were merged at the end of a stage and not at the start of the next."""
    if "head.weight" not in tensors:
        return {}
    moved = {rf"^layers\.{index}\.downsample": f"layers.{index + 1}.downsample" for index in (2, 1, 0)}
    return moved | {r"^head\.": "head.fc."}


_LAYERS = _stages("layer{1}.")
_NUMBERED_SHORTCUT = {r"shortcut\.": "shortcut.0.", "shortcut_norm": "shortcut.1"}
_HAIKU = {r"^bn1": "batchnorm", "bn1": "batchnorm_0", "bn2": "batchnorm_1", r"^fc\b": "logits"}
_SEARCHED = _stages("blocks.{0}.layer.") | {"^conv1": "stem_conv"}

AS_NAMED = Layout(wrappers=NOTHING, head="")  # of the reference networks, which have ten classes
ALEXNET = Layout(head="classifier.6.weight")
# Madry's robustness library saves a second copy of the network in its attacker.
TORCHVISION = Layout(_LAYERS, unused=r"attacker\.")
CIFAR_RESNET = Layout(_LAYERS | {"downsample": "shortcut", "^fc": "linear"}, unused=r"attacker\.")
RESNEXT = Layout(
    _stages("stage_{1}.")
    | {"^conv1": "conv_1_3x3", "^bn1": "bn_1", "^fc": "classifier"}
    | {r"(conv|bn)1": r"\1_reduce", "conv2": "conv_conv", "bn2": "bn", r"(conv|bn)3": r"\1_expand"}
)
ROBUST_ARCH = Layout(
    _stages("stages.stage{1}.stage{1}-block")
    | {"^conv1": "stem.stem.stem.0", "^bn1": "stem.stem.stem.1", "downsample": "proj", r"\.se\.": ".F.se."}
    | {"conv1": "F.a.0", "conv2": "F.b.0", "bn2": "F.b.1", "conv3": "F.c.0", "bn3": "F.c.1"}
)
TRADES = Layout(
    _stages("block{1}.layer.") | {"shortcut": "convShortcut"}, unused=r"sub_block1\.|block.*\.activation\."
)
WRN_R = Layout(_SEARCHED | {"shortcut": "convShortcut"})
WRN_A4 = Layout(_SEARCHED | _NUMBERED_SHORTCUT | {"^bn1": "norm1"})
DM_WRN = Layout(
    _stages("layer.{0}.block.") | _HAIKU | {"^conv1": "init_conv", "conv1": "conv_0", "conv2": "conv_1"}
)
DM_PREACT = Layout(_stages("layer_{0}.") | _HAIKU | {"^conv1": "conv_2d", r"conv(\d)": r"conv_2d_\1"})
PREACT = Layout(_LAYERS | _NUMBERED_SHORTCUT | {"^bn1": "bn", "^fc": "linear"}, unused=r"model_preact_hl\d")
CARD_LRR = Layout(_LAYERS, unused=r".*\.scores$")
CARD_BINARY = Layout(_LAYERS | _NUMBERED_SHORTCUT, unused=CARD_LRR.unused)
CONVNEXT = Layout({r"^(norm|fc)\.": r"head.\1."})
CONVNEXT_CONVSTEM = Layout({**CONVNEXT.names, "^stem": "stem.stem"})
VIT = Layout({"^stem": "patch_embed.proj", "^fc": "head"})
VIT_CONVSTEM = Layout({"^stem": "patch_embed.proj.stem", "^fc": "head"})
XCIT = Layout({**VIT.names, "^token_projection": "pos_embed.token_projection"})
SWIN = Layout(
    {r"^stem\.0": "patch_embed.proj", r"^stem\.1": "patch_embed.norm", "^stages": "layers", "^fc": "head.fc"},
    unused=r".*\.(relative_position_index|attn_mask)$",
    older=_older_swin,
)
