"""A real training run that one slow worker starves. Its argument is the log folder."""

import sys
import time

import torch

from lightning_gpu_doctor import watch


class SlowStore(torch.utils.data.Dataset):
    def __len__(self):
        return 800

    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.ones(16)


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(log_dir=sys.argv[1]):
        for batch in torch.utils.data.DataLoader(SlowStore(), batch_size=8, num_workers=1):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
