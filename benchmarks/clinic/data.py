"""The clinic's datasets. A line that is to blame for a fault is marked as guilty."""

import fcntl
import io
import multiprocessing
import random
import tempfile
import time

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, get_worker_info

FEATURES = 512


class Vectors(Dataset):
    """Costs next to nothing. Subclasses add a cost in `read`."""

    def __init__(self, length=20_000):
        self.length = length
        self.rows = torch.randn(64, FEATURES)

    def __len__(self):
        return self.length

    def read(self, index):
        pass

    def __getitem__(self, index):
        self.read(index)
        return {"x": self.rows[index % 64], "labels": index % 10}


class Remote(Vectors):
    def __init__(self, delay_s, length=20_000):
        super().__init__(length)
        self.delay_s = delay_s

    def read(self, index):
        time.sleep(self.delay_s)  # guilty


class OneReaderAtATime(Vectors):
    """A disk with one arm."""

    def __init__(self):
        super().__init__()
        self.file = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as the dataset)

    def read(self, index):
        with open(self.file.name) as arm:
            fcntl.flock(arm, fcntl.LOCK_EX)  # guilty
            time.sleep(0.002)  # guilty


class FullLink(Vectors):
    """A network link that all workers share. Nothing in a worker's stack shows the queue."""

    def __init__(self):
        super().__init__()
        self.free_at_s = multiprocessing.Value("d", 0.0)

    def read(self, index):
        with self.free_at_s.get_lock():
            self.free_at_s.value = done_s = max(self.free_at_s.value, time.monotonic()) + 0.0025
        time.sleep(max(0.0, done_s - time.monotonic()))  # guilty


class RareGiants(Vectors):
    def read(self, index):
        if index % 200 == 150:
            time.sleep(0.4)  # guilty


class LazyIndex(Vectors):
    """Reads an index when a process first uses it, as datasets on HDF5 or LMDB files do."""

    index = None

    def read(self, index):
        if self.index is None:
            time.sleep(0.25)
            self.index = {}


class Shards(IterableDataset):
    def __init__(self, shards):
        self.shards, self.source = shards, Remote(0.003)

    def __iter__(self):
        worker = get_worker_info()
        for _ in range(worker.id, self.shards, worker.num_workers):
            yield from (self.source[index] for index in range(len(self.source)))


class Whitened(Vectors):
    """Each sample goes through NumPy's BLAS, which has a pool of threads."""

    matrix = np.random.default_rng(0).standard_normal((192, 192), dtype=np.float32)

    def read(self, index):
        for _ in range(4):
            self.matrix @ self.matrix  # guilty


class Photos(Dataset):
    def __init__(self, side, blur=False):
        generator = np.random.default_rng(0)
        self.files, self.blur = [], blur
        for _ in range(8):
            coarse = Image.fromarray(generator.integers(0, 255, (side // 8, side // 8, 3), dtype=np.uint8))
            coarse.resize((side, side), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index % 8])).convert("RGB")  # guilty
        if self.blur:
            image = image.filter(ImageFilter.GaussianBlur(random.uniform(1, 2)))  # guilty
        image = image.resize((40, 40), Image.BILINEAR)  # guilty
        image = image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
        return {"x": torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, "labels": index % 10}


class Documents(Dataset):
    """Long texts, of which the model sees the first 32 tokens."""

    def __init__(self, words):
        from tokenizers import Tokenizer, models, pre_tokenizers, trainers

        generator = random.Random(0)
        vocabulary = [
            "".join(generator.choices("etaoinshrdlu", k=generator.randint(2, 9))) for _ in range(2000)
        ]
        self.texts = [" ".join(generator.choices(vocabulary, k=words)) for _ in range(32)]
        self.tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        self.tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        trainer = trainers.WordPieceTrainer(vocab_size=500, special_tokens=["[UNK]"], show_progress=False)
        self.tokenizer.train_from_iterator(self.texts, trainer)

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        tokens = self.tokenizer.encode(self.texts[index % 32]).ids  # guilty
        return {"input_ids": torch.tensor(tokens[:32]), "labels": index % 2}


class Clips(Dataset):
    """Audio of varying length, as spectrograms."""

    def __init__(self, frames, delay_s=0.0):
        self.frames, self.delay_s = frames, delay_s
        self.wave, self.window = torch.randn(max(frames) * 64), torch.hann_window(126)

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        if self.delay_s:
            time.sleep(self.delay_s)  # guilty
        wave = self.wave[: (self.frames[index] - 1) * 64]
        return torch.stft(wave, 126, 64, window=self.window, return_complex=True).abs().T + 1, index % 10


def pad_clips(samples):
    clips, labels = zip(*samples, strict=True)
    lengths = torch.tensor([len(clip) for clip in clips])
    return {"x": pad_sequence(clips, batch_first=True), "lengths": lengths, "labels": torch.tensor(labels)}


def clip_frames(count, shortest, longest, skew=1.0):
    generator = random.Random(0)
    return [shortest + round((longest - shortest) * generator.random() ** skew) for _ in range(count)]


def bucketed(frames, batch_size):
    """The same clips, in an order where each batch has like lengths."""
    ordered = sorted(frames)
    batches = [ordered[start : start + batch_size] for start in range(0, len(ordered), batch_size)]
    random.Random(0).shuffle(batches)
    return [length for batch in batches for length in batch]


def stack(samples):
    return torch.utils.data.default_collate(samples)


def with_parts(count, samples):
    return stack(samples) | {"parts": [torch.zeros(4) for _ in range(count)]}


def with_records(samples):
    return stack(samples) | {"records": np.zeros(24_000_000, dtype=np.uint8)}


def element_by_element(samples):
    rows = [[float(value) for value in sample["x"]] for sample in samples]  # guilty
    return {"x": torch.tensor(rows), "labels": torch.tensor([sample["labels"] for sample in samples])}


class BalancingSampler(torch.utils.data.Sampler):
    """Ranks all samples anew for each batch, in the training process."""

    batch_size, drop_last = 16, False

    def __init__(self, size):
        self.weights = [random.random() for _ in range(size)]

    def __len__(self):
        return 1000

    def __iter__(self):
        for _ in range(len(self)):
            ranked = sorted(range(len(self.weights)), key=self.weights.__getitem__)  # guilty
            yield [index % 20_000 for index in ranked[: self.batch_size]]
