"""Accelerate: an image classifier that reads its files in the training process.

python examples/with_accelerate.py             # or: accelerate launch examples/with_accelerate.py
python examples/with_accelerate.py --workers 4
tensorboard --logdir runs
"""

import argparse
import time

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_doctor import GPUDoctorHook


class Images(Dataset):
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        time.sleep(0.003)  # stands in for a read from a network drive
        label = index % 4
        return torch.randn(3, 48, 48) + label / 4, label


def main(workers):
    accelerator = Accelerator(log_with=["tensorboard", GPUDoctorHook()], project_dir="runs")  # the one edit
    accelerator.init_trackers("classifier")
    features = [nn.Conv2d(3, 32, 3, stride=2), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
    model = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4))
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=3e-3),
        DataLoader(Images(), batch_size=16, shuffle=True, num_workers=workers),
    )
    for step, (images, labels) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(images), labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            accelerator.log({"loss": loss.item()}, step=step)
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    main(parser.parse_args().workers)
