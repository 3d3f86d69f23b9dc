"""A plain PyTorch loop: a tagger that works out its accuracy one token at a time.

python examples/with_plain_loop.py
python examples/with_plain_loop.py --vectorized
tensorboard --logdir gpu_doctor
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gpu_doctor import region, watch


def accuracy(scores, tags):
    right = 0
    for token_scores, tag in zip(scores, tags, strict=True):
        right += int(token_scores.argmax() == tag)
    return right / len(tags)


def vectorized_accuracy(scores, tags):
    return (scores.argmax(-1) == tags).float().mean()


def main(measure):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    words = torch.randint(1000, (3200, 128))
    loader = DataLoader(TensorDataset(words, words % 12), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Embedding(1000, 128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 12)).to(
        device
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with watch() as doctor:  # the one edit
        for tokens, tags in loader:
            scores, tags = model(tokens.to(device)).flatten(0, 1), tags.to(device).flatten()
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, tags).backward()
            optimizer.step()
            with region("metrics"):  # optional: a named span in the report
                latest = measure(scores.detach(), tags)
    print(f"Accuracy {latest:.0%}, at {doctor.report.step_ms.total:.0f} ms a step.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--vectorized", action="store_true")
    main(vectorized_accuracy if parser.parse_args().vectorized else accuracy)
