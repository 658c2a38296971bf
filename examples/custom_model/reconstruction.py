"""A research model that is no transformers class: it predicts a 3D point for each patch of an image."""

import torch
from huggingface_hub import PyTorchModelHubMixin
from torch import nn


class PointMapModel(nn.Module, PyTorchModelHubMixin):
    def __init__(self, patch_size: int, width: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.GELU()) for _ in range(depth)
        )
        self.points = nn.Conv2d(width, 3, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.patches(images)
        for block in self.blocks:
            features = features + block(features)
        return self.points(features)
