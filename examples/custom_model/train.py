"""Trains the model for a few steps with accelerate. In this folder:

python train.py
optimum-cli ckpt export --recipe export.yaml
python -c "from reconstruction import *; print(PointMapModel.from_pretrained('releases/pointmap/width16/step_000020'))"
"""

from pathlib import Path

import torch
from accelerate import Accelerator
from omegaconf import OmegaConf
from reconstruction import PointMapModel

recipe = OmegaConf.load("export.yaml")
run = Path(recipe.run, recipe.experiment.parent, recipe.experiment.child)

accelerator = Accelerator()
model = PointMapModel(**recipe.model)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
for step in range(1, 21):
    images = torch.rand(8, 3, 16, 16, device=accelerator.device)
    target = torch.nn.functional.avg_pool2d(images, recipe.model.patch_size)
    accelerator.backward(torch.nn.functional.mse_loss(model(images), target))
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        accelerator.save_state(run / f"{step:06}")
