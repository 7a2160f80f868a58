"""The CIFAR-10 study of "Robustness and Accuracy of Image Matching Under Noise Interference".

An ImageNet ResNet-18 feeds a transformer encoder of two layers and eight heads. It trains on 100
images for 10 epochs with Adam at 0.001, and tested on 50, once clean and once under each noise.
The paper gives no input size or batch size: here they are 64 px, which makes four tokens, and 32.

    python examples/cifar10_noise.py cifar10.npz

The file holds train_x and test_x, (N, 32, 32, 3) uint8, with their labels train_y and test_y. This
needs the extra `pretrained`, and downloads timm/resnet18.a1_in1k from the model hub.
"""

import argparse

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from tiepoint.evaluation.conditions import add_noise

NOISES = {"clean": 0, "gaussian": 0.2, "saltpepper": 0.1, "speckle": 0.2}
TRAIN, TEST, EPOCHS, BATCH, SIDE = 100, 50, 10, 32, 64
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class Block(nn.Module):
    """Layers are named as in the published weights."""

    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.conv2, self.bn2 = (
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class Classifier(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.resnet = nn.Sequential()
        stem = {
            "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            "bn1": nn.BatchNorm2d(64),
            "relu": nn.ReLU(),
            "pool": nn.MaxPool2d(3, 2, 1),
        }
        for name, layer in stem.items():
            self.resnet.add_module(name, layer)
        for k, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            self.resnet.add_module(
                f"layer{k}", nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
            )
        self.resnet.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
        self.encoder = nn.Sequential(
            *(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(512, 10)

    def forward(self, images):
        tokens = self.resnet(F.interpolate(images, SIDE, mode="bilinear")).flatten(2).mT
        return self.head(self.encoder(tokens).mean(1))


def inputs(images, kind, rng):
    noisy = [
        add_noise(image, kind, NOISES[kind], rng) if NOISES[kind] else image for image in images
    ]
    return torch.tensor((np.array(noisy) / 255 - MEAN) / DEVIATION).float().permute(0, 3, 1, 2)


def confusion(data, weights, kind, seed):
    """(10, 10): how often each true class, a row, is taken for each class."""
    torch.manual_seed(seed)
    rng, model = np.random.default_rng(seed), Classifier(weights)
    images, labels = (
        inputs(data["train_x"][:TRAIN], kind, rng),
        torch.tensor(data["train_y"][:TRAIN]),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.001, fused=True)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch].long()).backward()
            optimizer.step()
    with torch.no_grad():
        guesses = model.eval()(inputs(data["test_x"][:TEST], kind, rng)).argmax(1).numpy()
    return np.bincount(10 * data["test_y"][:TEST] + guesses, minlength=100).reshape(10, 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a .npz file")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs of each")
    arguments = parser.parse_args()
    data, counts = np.load(arguments.data), {}
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for kind in NOISES:
        runs = [confusion(data, weights, kind, seed) for seed in range(arguments.seeds)]
        counts[kind], shares = sum(runs), [run.trace() / run.sum() for run in runs]
        print(
            f"{kind}: {np.mean(shares):.1%}, from {min(shares):.0%} to {max(shares):.0%}",
            flush=True,
        )
    best = max(counts, key=lambda kind: counts[kind].trace())
    print(f"The confusion matrix of {best}, over all runs:\n{counts[best]}")


if __name__ == "__main__":
    main()
