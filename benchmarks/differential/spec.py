"""Draws a program from a seed."""

import random
from dataclasses import dataclass

# With their weights. `run` is dear, since it can't be forked from a process that has imported torch.
INTEGRATIONS = {"watch": 42, "lightning": 18, "accelerate": 16, "trainer": 11, "fabric": 8, "run": 5}
_HABITS = {
    "busy_threads": 3,
    "garbage": 3,
    "unclosed_file": 3,
    "alarm": 3,
    "blocked_signal": 2,
    "joins_threads": 2,
    "patches_before": 3,
    "patches_during": 3,
    "copies": 3,
    "saves": 2,
    "forks": 2,
    "random_numbers": 2,
    "warns": 2,
    "dead_stderr": 1,
    "torchscript": 1,
    "profiles": 1,
    "compiles": 1,
    "secret": 2,
}
_ENDINGS = {"normal": 10, "dataset": 1, "exception": 1, "exit": 1, "interrupt": 1, "sigterm": 1, "os_exit": 1}


@dataclass(frozen=True)
class Spec:
    seed: int
    integration: str
    loop: str
    flags: tuple[str, ...]
    dataset: str
    sampler: str
    loader: str
    workers: int
    persistent: bool
    batch: str
    optimizer: str
    clips: bool
    scales: bool
    accumulate: int
    batches: int
    epochs: int
    validates: bool
    pace_s: float
    habits: tuple[str, ...]
    ending: str


def draw(seed):
    dice = random.Random(seed)

    def weighted(options, count=1):
        return dice.choices(list(options), list(options.values()), k=count)

    def one_of(words):
        return dice.choice(words.split())

    (integration,) = weighted(INTEGRATIONS)
    loop = one_of("watch watch lightning accelerate trainer") if integration == "run" else integration
    plain, workers = loop == "watch", dice.choice([0, 0, 1, 2])
    return Spec(
        seed=seed,
        integration=integration,
        loop=loop,
        flags=dice.choice([(), ("-u",), ("-u", "-X", "utf8"), ("-Wdefault::UserWarning",)]),
        dataset=one_of("map map bulk stream"),
        sampler=one_of("order shuffle weighted" + " own_sampler" * plain),
        loader=one_of("plain plain subclass" + " prefetching" * plain),
        workers=workers,
        persistent=workers > 0 and dice.random() < 0.4,
        batch=one_of("tuple dict named dataclass lists counting subclass"),
        optimizer=one_of("sgd adamw lookahead" + " lbfgs takes_model" * plain),
        clips=dice.random() < 0.4,
        scales=dice.random() < 0.2,
        accumulate=dice.choice([1, 1, 2]),
        batches=dice.randint(4, 9),
        epochs=dice.randint(1, 3),
        validates=dice.random() < 0.3,
        pace_s=dice.choice([0.0, 0.005, 0.02]),
        habits=tuple(sorted(set(weighted(_HABITS, dice.randint(0, 5))))),
        ending=weighted(_ENDINGS)[0],
    )
