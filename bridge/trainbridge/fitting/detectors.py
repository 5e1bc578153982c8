"""torchvision's detectors, which take lists of images and targets, and return a list of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainbridge.errors import DataError
from trainbridge.scoring.detections import Detections, by_image
from trainbridge.step.inference import InferencePasses
from trainbridge.values.batch import Batch, RowList
from trainbridge.values.reading import read_batch
from trainbridge.values.trees import leaves

_PADDED = "the detector pads each image to the largest of its batch"


@dataclass(frozen=True)
class Detector:
    model: Any
    always_splits: bool

    @classmethod
    def of(cls, model: object, always_splits: bool) -> "Detector | None":
        modules = (kind.__module__ for kind in type(model).__mro__)
        is_one = any(name.startswith("torchvision.models.detection.") for name in modules)
        return cls(model, always_splits) if is_one and hasattr(model, "transform") else None

    @property
    def has_its_own_forward(self) -> bool:
        """A subclass's may return a loss in evaluation too."""
        return not type(self.model).forward.__module__.startswith("torchvision.")

    def read(self, x: Any, y: Any) -> Batch:
        """The targets go to the model, and as labels to any function."""
        if y is not None and _are_images(x):
            y = RowList(list(y))
            x = RowList(list(x)), y  # By position, since a subclass may name them otherwise.
        batch = read_batch(x, y)
        lists = (each.items for each in leaves(batch.inputs) if isinstance(each, RowList))
        is_padded = any(len({x.shape for x in each}) > 1 for each in lists if _are_images(each))
        # An audit would pass any batch in which each shard happens to have the largest.
        if is_padded and not (self.always_splits or self.model.transform.fixed_size):
            return replace(batch, is_divisible=False, has_rows=False, why_whole=_PADDED)
        return batch

    def predict(self, runner: InferencePasses, x: Any) -> list[Any]:
        """Return a dict for each image, of one batch or of a data set."""
        found: list[Any] = []
        is_one_batch = _are_images(x) or isinstance(x, dict) or hasattr(x, "ndim")
        for item in [x] if is_one_batch else x:
            batch = self.read((RowList(list(_images_in(item))),), None)
            with runner.turn():
                found += by_image(runner.predict(batch, Detections))
        return found


def _images_in(item: Any) -> Any:
    images = item.get("images") if isinstance(item, dict) else item
    if isinstance(images, Sequence) and len(images) == 2 and not _are_images(images):
        images = images[0]  # With its targets.
    if getattr(images, "ndim", None) == 3:  # A data set's single row.
        return [images]
    if not _are_images(images):
        raise DataError(
            f"A detector predicts for a list of images, or for a loader of such lists, and got a "
            f"{type(item).__name__}. Give each image the axes of channels, height and width."
        )
    return images


def _are_images(x: Any) -> bool:
    if isinstance(x, Sequence):
        return bool(x) and all(getattr(image, "ndim", None) == 3 for image in x)
    return getattr(x, "ndim", None) == 4
