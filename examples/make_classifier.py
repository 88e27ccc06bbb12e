"""Writes classifier.onnx: a tiny residual network with random weights and a dynamic batch.

It maps `images` [batch, 3, 32, 32] to `probabilities` [batch, 10]. Needs torch and onnx.
"""

from pathlib import Path

import torch
from torch import Tensor, nn


def conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(conv_norm(width, width), nn.ReLU(), conv_norm(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.branch(x))


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        conv_norm(3, 16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        Residual(16),
        conv_norm(16, 32, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
        nn.Softmax(1),
    )
    torch.onnx.export(
        model.eval(),
        (torch.zeros(2, 3, 32, 32),),
        Path(__file__).with_name("classifier.onnx"),
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_axes={"images": {0: "batch"}, "probabilities": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
