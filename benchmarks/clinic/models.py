"""The clinic's models. A line that is to blame for a fault is marked as guilty."""

import gc
import time

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from .data import FEATURES


class Mlp(nn.Module):
    """A few large operations, with room for a fault in `extra`."""

    def __init__(self, extra=None, repeat=16):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(FEATURES, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
        self.head = nn.Linear(512, 10)
        self.extra, self.repeat = extra, repeat

    def forward(self, x, labels, **unused):
        hidden = self.net(x.repeat(self.repeat, 1))
        logits = self.head(hidden)
        if self.extra and self.training:
            self.extra(hidden.detach())
        return cross_entropy(logits, labels.repeat(self.repeat))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
        )

    def forward(self, x, labels):
        return cross_entropy(self.features(x), labels)


class FrameClassifier(nn.Module):
    def __init__(self, plans=False):
        super().__init__()
        self.frames = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
        self.head = nn.Linear(128, 10)
        self.planned = set() if plans else None

    def forward(self, x, lengths, labels):
        if self.planned is not None and x.shape not in self.planned:
            self.planned.add(x.shape)
            for _ in range(12):  # as a library tries its algorithms for each new shape
                self.frames(x).detach()  # guilty
        return cross_entropy(self.head(self.frames(x).sum(1) / lengths[:, None]), labels)


class Decoder(Mlp):
    def __init__(self, turns):
        super().__init__()
        self.cell, self.turns = nn.GRUCell(8, 8), turns

    def decode(self, frames):
        state = frames
        for _ in range(self.turns):
            state = self.cell(frames, state)  # guilty
        return state

    def forward(self, x, labels):
        return super().forward(x, labels) + self.decode(x[:, :8]).mean()


class PerSample(Mlp):
    def __init__(self, looped):
        super().__init__()
        self.style = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(16, 16), nn.Tanh())))
        self.looped = looped

    def forward(self, x, labels):
        crops = x[:, :64].reshape(-1, 16)
        if self.looped:
            styles = []
            for crop in crops:
                styles.append(self.style(crop[None]))  # guilty
            style = torch.cat(styles)
        else:
            style = self.style(crops)
        return super().forward(x, labels) + style.mean()


class Deep(nn.Module):
    """Many operations of middling size."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(128, 128), nn.Tanh())))

    def forward(self, x, labels):
        return cross_entropy(self.net(x.reshape(-1, 128)), labels.repeat(FEATURES // 128))


class Annealed(Mlp):
    """Compiled code that depends on a Python value, which changes."""

    def __init__(self, every):
        super().__init__()
        self.calls, self.every = 0, every
        self.squash = torch.compile(_squash, backend="aot_eager")

    def forward(self, x, labels):
        self.calls += 1
        return super().forward(self.squash(x, f"1.{self.calls // self.every}"), labels)  # guilty


def _squash(x, temperature):
    for _ in range(8):
        x = torch.tanh(x / float(temperature))
    return x


class Pretrained(nn.Module):
    """One of transformers' architectures, small and with random weights."""

    def __init__(self, kind):
        super().__init__()
        import transformers as hf

        self.kind = kind
        if kind == "bert":
            sizes = {"hidden_size": 96, "num_attention_heads": 4, "intermediate_size": 256}
            self.model = hf.BertForSequenceClassification(
                hf.BertConfig(vocab_size=512, num_hidden_layers=2, **sizes)
            )
        elif kind == "gpt2":
            tokens = {"vocab_size": 512, "bos_token_id": 0, "eos_token_id": 0}
            self.model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=96, n_head=4, n_layer=2, **tokens))
        else:
            sizes = {"embedding_size": 32, "hidden_sizes": [32, 64, 128], "depths": [2, 2, 2]}
            self.model = hf.ResNetForImageClassification(
                hf.ResNetConfig(layer_type="basic", num_labels=10, **sizes)
            )

    def forward(self, labels, x=None, input_ids=None):
        if self.kind == "resnet":
            return self.model(x, labels=labels).loss
        return self.model(input_ids, labels=input_ids if self.kind == "gpt2" else labels).loss


def align(cells):
    def best_path(hidden):
        score = 0
        for cell in range(cells):  # guilty
            score = (score + cell * cell) % 1009  # guilty

    return best_path


def rank_with_numpy(hidden):
    np.argsort(hidden.numpy().ravel(), kind="stable")  # guilty


def wait_for_server(hidden):
    time.sleep(0.012)  # guilty


def read_each_value(hidden):
    return [value.item() for value in hidden.flatten()[:8000]]  # guilty


def collect_garbage(hidden):
    gc.collect()  # guilty


class Annotations:
    """Keeps a window of many small objects, which sets the automatic collector off."""

    def __init__(self):
        self.kept = []

    def __call__(self, hidden):
        self.kept = [*self.kept[-5:], [[] for _ in range(30_000)]]


class History:
    """Averages over a list that grows with every step."""

    def __init__(self, grows):
        self.losses, self.grows = [0.0], grows

    def __call__(self, hidden):
        self.losses += [0.5] * (1500 * self.grows)
        return sum(loss * loss for loss in self.losses) / len(self.losses)  # guilty


class Leak:
    def __init__(self):
        self.outputs = []

    def __call__(self, hidden):
        self.outputs.append(hidden.repeat(6, 1))


def draw_histogram():
    time.sleep(0.015)  # guilty
