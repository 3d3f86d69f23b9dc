"""Quick jobs whose final weights show whether the doctor did any harm."""

import contextlib
import warnings

import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_gpu_doctor import GPUDoctorWarning, region


def parts(workers=0, batches=6):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
    data = TensorDataset(torch.randn(2 * batches, 4))
    loader = DataLoader(data, batch_size=2, shuffle=True, num_workers=workers)
    return model, torch.optim.SGD(model.parameters(), lr=0.1), loader


def plain(doctor=None, workers=0, epochs=2, each_step=lambda: None):
    model, optimizer, loader = parts(workers)
    with doctor or contextlib.nullcontext():
        for _ in range(epochs):
            for (batch,) in loader:
                with region("model"):
                    model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                each_step()
    return weights_of(model)


def weights_of(model):
    return [parameter.tolist() for parameter in model.parameters()]


@contextlib.contextmanager
def complaints():
    """The doctor's warnings about itself, as opposed to its advisories."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        yield found
    texts = [str(warning.message) for warning in caught if warning.category is GPUDoctorWarning]
    found += [text for text in texts if "not affected" in text or "could not" in text]
