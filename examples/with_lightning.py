"""Lightning: a keyword spotter whose one loader worker can't keep up with its storage.

python examples/with_lightning.py              # the doctor says how many workers to use
python examples/with_lightning.py --workers 4
tensorboard --logdir lightning_logs
"""

import argparse
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_doctor import GPUDoctor


class Clips(Dataset):
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        time.sleep(0.004)  # stands in for a read from a network drive
        word = index % 10
        wave = torch.sin(torch.arange(8000) * (0.1 + 0.05 * word)) + torch.randn(8000)
        spectrum = torch.stft(wave, 254, window=torch.hann_window(254), return_complex=True)
        return spectrum.abs().log1p(), word


class Spotter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv1d(128, 64, 5), nn.ReLU(), nn.Conv1d(64, 64, 5), nn.ReLU())
        self.head = nn.Linear(64, 10)

    def training_step(self, batch, batch_index):
        spectra, words = batch
        loss = nn.functional.cross_entropy(self.head(self.encoder(spectra).mean(-1)), words)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=1)
    loader = DataLoader(Clips(), batch_size=16, shuffle=True, num_workers=parser.parse_args().workers)
    trainer = L.Trainer(max_epochs=1, devices=1, callbacks=[GPUDoctor()])  # the one edit
    trainer.fit(Spotter(), loader)
