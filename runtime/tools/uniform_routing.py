"""Makes a model with random weights spread its tokens evenly over its experts."""

from servetune.runtime.models.base import Model

_GAIN = 1024


def route_uniformly(model: Model) -> None:
    """Random attention makes all tokens of a sequence look alike, so that they choose the same experts.

    A token whose embedding outweighs what the layers add makes its own choice. The program stays the same.
    """
    model.embedding.rows.mul_(_GAIN)
