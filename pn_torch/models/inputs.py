"""BoTorch's input transforms, on a model that was fitted without them."""

from __future__ import annotations

import copy
from typing import Any, Self

from botorch.models.transforms.input import InputTransform
from torch import Tensor

from pn_torch.models.transforms import steps_of


class TakesInputTransform:
    """A model whose ``posterior`` applies any ``input_transform`` that it has been given."""

    def with_input_transform(self, transform: InputTransform) -> Self:
        """A copy whose ``posterior`` applies ``transform``, such as ``AppendFeatures``."""
        new: Any = copy.deepcopy(self)
        new.input_transform = transform
        return new


def transform_of(model: Any) -> InputTransform | None:
    """The model's input transform. BoTorch's models have no such attribute without one."""
    return getattr(model, "input_transform", None)


def adds_points(model: Any) -> bool:
    """Whether its transform makes several points of each, as for a risk measure."""
    return bool(getattr(transform_of(model), "is_one_to_many", False))


def transformed(transform: InputTransform | None, X: Tensor) -> Tensor:
    """The points at which the fitted function is read, for ``[batch] x q x d`` points.

    A step that BoTorch applies to the data too, such as ``Normalize``, only changes a kernel's
    coordinates. The fit has its own, so such a step is undone at the end.
    """
    if transform is None:
        return X
    X = transform.eval().to(X.device)(X)
    for step in reversed(steps_of(transform)):
        if step.transform_on_train:
            try:
                X = step.untransform(X)
            except NotImplementedError:
                raise ValueError(
                    f"{type(step).__name__} would change the data, to which this model is already "
                    "fitted. Give it transform_on_train=False to apply it to new points alone."
                ) from None
    return X
