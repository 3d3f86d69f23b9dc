"""The programs' datasets, batches, loaders, models and optimizers."""

import functools
import queue
import random
import threading
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch.utils import data

BATCH_SIZE = 2
calls = Counter()  # of the program's own code that anything might call. It is printed at the end


class Samples(data.Dataset):
    def __init__(self, spec):
        self.spec = spec

    def __len__(self):
        return self.spec.batches * BATCH_SIZE

    def __getitem__(self, index):
        if self.spec.ending == "dataset" and index == 5:
            raise KeyError("a bad sample")
        if self.spec.loader == "prefetching" and not self.spec.workers:  # threads would race for the numbers
            return torch.full((4,), index / 7), index
        return torch.rand(4) + random.random() + numpy.random.rand(), index


class Bulk(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices if type(indices) is list]


class Stream(data.IterableDataset):
    def __init__(self, spec):
        self.samples = Samples(spec)

    def __iter__(self):
        worker = data.get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.samples.__getitem__, range(first, len(self.samples), stride))


class Named(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor


@dataclass
class Fields:
    x: torch.Tensor
    ids: torch.Tensor


class Counting(dict):
    """As a batch that loads lazily."""

    def __getattr__(self, name):
        calls[f"batch.{name}"] += 1
        raise AttributeError(name)

    def items(self):
        calls["batch.items"] += 1
        return super().items()


class Traced(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if threading.current_thread() is threading.main_thread():
            calls["tensor"] += 1
        return super().__torch_function__(function, types, args, kwargs)


_BATCHES = {
    "tuple": lambda x, ids: (x, ids),
    "dict": lambda x, ids: {"x": x, "ids": ids, "attention_mask": torch.ones(len(x), 3)},
    "named": Named,
    "dataclass": Fields,
    "lists": lambda x, ids: [x, ids, [[[0.5] * 5] * 5] * 5],
    "counting": lambda x, ids: Counting(x=x, ids=ids),
    "subclass": lambda x, ids: [x.as_subclass(Traced), ids],
}


def collate(spec, samples):
    batch = _BATCHES[spec.batch](*data.default_collate(samples))
    return {"batch": batch} if spec.loop == "trainer" else batch


def unpack(batch):
    if isinstance(batch, dict):
        return batch["x"], batch["ids"]
    return (batch.x, batch.ids) if isinstance(batch, Fields) else (batch[0], batch[1])


class BatchSamplerOfItself:
    def __init__(self, count):
        self.count, self.sampler = count, self

    def __iter__(self):
        return iter([[index + 1, index] for index in range(0, self.count, BATCH_SIZE)])


class Subclass(data.DataLoader):
    def __iter__(self):
        calls["loader.iter"] += 1
        yield from super().__iter__()


class Prefetching:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        def fill():
            try:
                for batch in self.loader:
                    ready.put(batch)
                ready.put(None)
            except KeyError as error:
                ready.put(error)

        ready = queue.Queue()
        (thread := threading.Thread(target=fill)).start()
        thread.join(0.002)
        batches = [ready.get()]
        thread.join()  # or its calls would be counted in no fixed order
        while isinstance(batches[-1], (tuple, list, dict, Fields)):
            yield batches[-1]
            batches.append(ready.get())
        if batches[-1] is not None:
            raise batches[-1]


def seed_worker(worker):
    numpy.random.seed(worker)


def loader(spec):
    dataset = {"map": Samples, "bulk": Bulk, "stream": Stream}[spec.dataset](spec)
    count, settings = spec.batches * BATCH_SIZE, {"batch_size": BATCH_SIZE}
    if spec.dataset != "stream":
        settings = {
            "order": settings,
            "shuffle": {**settings, "shuffle": True},
            "weighted": {**settings, "sampler": data.WeightedRandomSampler(range(1, count + 1), count)},
            "own_sampler": {"batch_sampler": BatchSamplerOfItself(count)},
        }[spec.sampler]
    made = (Subclass if spec.loader == "subclass" else data.DataLoader)(
        dataset,
        collate_fn=functools.partial(collate, spec),
        num_workers=spec.workers,
        persistent_workers=spec.persistent,
        worker_init_fn=seed_worker if spec.seed % 2 else None,
        multiprocessing_context="fork" if spec.workers else None,
        **settings,
    )
    return Prefetching(made) if spec.loader == "prefetching" else made


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def forward(self, batch):
        x, ids = unpack(batch)
        loss = self.layers(x).square().mean()
        print("samples", ids.tolist(), "loss", loss.item().hex())
        return loss


class Lookahead(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        calls["optimizer.step"] += 1
        return loss


class TakesModel(torch.optim.SGD):
    def step(self, model, batch, *, rate=1.0):
        print("step with", type(model).__name__, type(batch).__name__, rate)
        super().step()


def optimizer(spec, net):
    if spec.optimizer == "lbfgs":
        return torch.optim.LBFGS(net.parameters(), lr=0.05, max_iter=2)
    kinds = {
        "sgd": torch.optim.SGD,
        "adamw": torch.optim.AdamW,
        "lookahead": Lookahead,
        "takes_model": TakesModel,
    }
    return kinds[spec.optimizer](net.parameters(), lr=0.01)
