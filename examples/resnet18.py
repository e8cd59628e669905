"""Classify a photograph with a pretrained ResNet-18, in NumPy and convdispatch alone.

The first run downloads 47 MB of weights from the Hugging Face Hub.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data

import convdispatch as cd

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES_FROM = "microsoft/resnet-50"  # The model's own files do not name ImageNet's classes.
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Convolution:
    """A convolution with the batch normalisation after it folded into its kernel and bias."""

    def __init__(self, weights, conv, norm, stride=1):
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        self.w = cd.prepare(weights[f"{conv}.weight"] * scale[:, None, None, None])
        self.bias = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
        self.stride = stride

    def __call__(self, x):
        return cd.conv(x, self.w, self.bias, stride=self.stride, padding=self.w.shape[-1] // 2)


class ResidualBlock:
    def __init__(self, weights, name):
        is_downsampling = f"{name}.downsample.0.weight" in weights
        self.first = Convolution(
            weights, f"{name}.conv1", f"{name}.bn1", 2 if is_downsampling else 1
        )
        self.second = Convolution(weights, f"{name}.conv2", f"{name}.bn2")
        self.shortcut = None
        if is_downsampling:
            self.shortcut = Convolution(weights, f"{name}.downsample.0", f"{name}.downsample.1", 2)

    def __call__(self, x):
        y = self.second(relu(self.first(x)))
        y += self.shortcut(x) if self.shortcut else x
        return relu(y)


class ResNet18:
    def __init__(self, weights):
        self.stem = Convolution(weights, "conv1", "bn1", stride=2)
        names = [f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)]
        self.blocks = [ResidualBlock(weights, name) for name in names]
        self.head, self.head_bias = weights["fc.weight"], weights["fc.bias"]

    def __call__(self, x):
        """The scores of ImageNet's 1000 classes for each image of a batch."""
        x = cd.max_pool(relu(self.stem(x)), 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return np.einsum("nc,oc->no", x.mean(axis=(2, 3)), self.head) + self.head_bias


def relu(x):
    return np.maximum(x, 0, out=x)


def to_batch(photograph):
    """The central square, at the size and scale that the network was trained on."""
    square = ImageOps.fit(ImageOps.exif_transpose(photograph).convert("RGB"), (224, 224))
    pixels = (np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION
    return pixels.transpose(2, 0, 1)[None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", help="an image file; default: scikit-image's cat")
    path = parser.parse_args().photograph
    try:
        batch = to_batch(Image.open(path) if path else Image.fromarray(data.chelsea()))
    except OSError as error:
        parser.error(str(error))

    network = ResNet18(load_file(hf_hub_download(MODEL, "model.safetensors")))
    config = Path(hf_hub_download(CLASS_NAMES_FROM, "config.json"))
    names = json.loads(config.read_bytes())["id2label"]

    network(batch)  # The first pass compiles, and packs the kernels.
    start = time.perf_counter()
    scores = network(batch)[0]
    seconds = time.perf_counter() - start

    probabilities = np.exp(scores - scores.max())
    probabilities /= probabilities.sum()
    for index in np.argsort(-scores)[:5]:
        print(f"{probabilities[index]:6.1%}  {names[str(index)]}")
    print(f"One pass took {1e3 * seconds:.0f} ms.")


if __name__ == "__main__":
    main()
