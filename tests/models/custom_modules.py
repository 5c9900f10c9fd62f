"""User-defined Linen modules for `model.module`."""

import flax.linen as nn


class Flat(nn.Module):
    classes: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, images):
        return self.gain * nn.Dense(self.classes)(images.reshape(images.shape[0], -1))


class ConvolutionalModule(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, images, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Conv(4, (3, 3))(images)))
        return nn.Dense(self.classes)(x.reshape(x.shape[0], -1))
