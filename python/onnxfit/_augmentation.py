"""Taking torchvision's random transforms out of a data set, so that held-out samples are scored as they are."""

import copy
import sys
from typing import Any

# These change a sample at random, and keep its type and its size.
_AUGMENTATIONS = frozenset(
    {"AugMix", "AutoAugment", "ColorJitter", "ElasticTransform", "RandAugment", "TrivialAugmentWide"}
    | {"RandomAdjustSharpness", "RandomAffine", "RandomApply", "RandomAutocontrast", "RandomChannelPermutation"}
    | {"RandomEqualize", "RandomErasing", "RandomGrayscale", "RandomHorizontalFlip", "RandomInvert"}
    | {"RandomPerspective", "RandomPhotometricDistort", "RandomPosterize", "RandomRotation", "RandomSolarize"}
    | {"RandomVerticalFlip"}
)


def _is_fixed(transform: Any) -> bool:
    """Whether it is set to do the same each time, as those that turn EMNIST's letters upright are."""
    least, most = getattr(transform, "degrees", None) or (0, 0)
    return getattr(transform, "p", None) == 1 or least == most != 0


def _plain_transform(transform: Any) -> Any:
    module, name = type(transform).__module__, type(transform).__name__
    if not module.startswith("torchvision.transforms"):
        return transform
    library = sys.modules["torchvision.transforms.v2" if ".v2" in module else "torchvision.transforms"]
    if name == "Compose":
        steps = [_plain_transform(step) for step in transform.transforms]
        is_same = all(new is old for new, old in zip(steps, transform.transforms, strict=True))
        return transform if is_same else library.Compose(steps)
    if name == "RandomResizedCrop":
        resize = library.Resize(max(transform.size), transform.interpolation, antialias=transform.antialias)
        return library.Compose([resize, library.CenterCrop(transform.size)])
    if name == "RandomCrop":
        return library.CenterCrop(transform.size)
    return library.Lambda(lambda sample: sample) if name in _AUGMENTATIONS and not _is_fixed(transform) else transform


def without_augmentation(samples: Any) -> Any:
    """A shallow copy of a data set, or of the `Subset` or `ConcatDataset` around it. With no such transform, itself."""
    changes = {}
    for name, old in getattr(samples, "__dict__", {}).items():
        if name == "datasets" and isinstance(old, list):
            parts = [without_augmentation(part) for part in old]
            new = old if all(one is other for one, other in zip(parts, old, strict=True)) else parts
        else:
            new = without_augmentation(old) if name in ("dataset", "subset") else _plain_transform(old)
        if new is not old:
            changes[name] = new
    if not changes:
        return samples
    plain = copy.copy(samples)
    vars(plain).update(changes)
    return plain
