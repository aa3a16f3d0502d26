"""ResNet-18 for 32-pixel images: a 3x3 stem and no early pooling."""

import flax.linen as nn
import jax


def _conv_norm(
    x: jax.Array, features: int, size: int, stride: int, training: bool, name: str
) -> jax.Array:
    init = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
    x = nn.Conv(features, (size, size), stride, use_bias=False, kernel_init=init, name=name)(x)
    return nn.BatchNorm(not training, momentum=0.9, name=f"{name}_norm")(x)


class ResidualBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        y = nn.relu(_conv_norm(x, self.features, 3, self.stride, training, "conv_1"))
        y = _conv_norm(y, self.features, 3, 1, training, "conv_2")
        if x.shape != y.shape:
            x = _conv_norm(x, self.features, 1, self.stride, training, "shortcut")
        return nn.relu(x + y)


class ResNet18(nn.Module):
    classes: int
    width: int = 64
    stage_strides: tuple[int, ...] = (1, 2, 2, 2)

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        x = nn.relu(_conv_norm(images, self.width, 3, 1, training, "stem"))
        for stage, stride in enumerate(self.stage_strides):
            features = self.width * 2**stage
            x = ResidualBlock(features, stride, name=f"stage_{stage}_a")(x, training)
            x = ResidualBlock(features, 1, name=f"stage_{stage}_b")(x, training)
        return nn.Dense(self.classes, name="head")(x.mean(axis=(1, 2)))
