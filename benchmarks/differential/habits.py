"""What scripts do besides training. Each is a generator: it sets up, and then goes on once a step."""

import contextlib
import copy
import functools
import gc
import itertools
import json
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy
import torch
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import fetch

from .parts import calls

SECRET = "Zq7x"  # part of the key in `secret`


class Cycle:
    def __init__(self):
        self.me, self.local = self, threading.local()


def busy_threads(job):
    def work(_):
        Cycle()
        time.sleep(0.0005)
        return sum(range(2000))

    while True:
        yield
        with ThreadPoolExecutor(6) as pool:
            print(sum(pool.map(work, range(24))))


def garbage(job):
    gc.set_threshold(10)
    for step in itertools.count():
        yield
        gc.disable() if step % 3 == 1 else gc.enable()
        cycles = [weakref.ref(Cycle()) for _ in range(200)]
        time.sleep(0.003)
        print("collector on:", gc.isenabled(), len(cycles))


def unclosed_file(job):
    values = {str(key): key / 7 for key in range(200)}
    while True:
        yield
        sizes, end_s = set(), time.monotonic() + 0.04
        while time.monotonic() < end_s:
            json.dump(values, open("metrics.json", "w"))  # noqa: SIM115
            sizes.add(os.path.getsize("metrics.json"))
        print("sizes", sizes)


def alarm(job):
    """A time limit runs out at some moment of a side job, whose results are not kept."""

    def expire(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    weight, dice = torch.zeros((), requires_grad=True), random.Random()
    side = DataLoader(range(10**9), collate_fn=sum, generator=torch.Generator())

    def run_out():  # a function, since a signal at a loop's jump can escape the `try` around that loop
        batches, late = iter(side), 0
        signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0001, 0.001))
        while late < 200:
            (weight * next(batches)).backward()
            late += not signal.getitimer(signal.ITIMER_REAL)[0]
        time.sleep(0.5)
        print("a time limit was lost")

    while True:
        yield
        with _quietly():
            for _ in range(8):
                with contextlib.suppress(TimeoutError):
                    run_out()


@contextlib.contextmanager
def _quietly():
    """Python itself drops an exception inside a finalizer, and the side job's length is left to chance."""
    was_on, counts = gc.isenabled(), calls.copy()
    gc.disable()
    yield
    calls.clear(), calls.update(counts)
    if was_on:
        gc.enable()


def blocked_signal(job):
    for _ in range(3):
        yield
    time.sleep(0.05)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    if not job.spec.workers and job.spec.loop == "watch":  # else libraries have threads that take it
        os.kill(os.getpid(), signal.SIGUSR2)
    while True:
        time.sleep(0.002)
        print("pending", signal.sigpending())
        yield


def joins_threads(job):
    yield
    before = set(threading.enumerate()) if job.spec.workers or job.spec.loop != "watch" else None
    while True:
        yield
        if before is None:
            print("threads", threading.active_count())
        threading.Thread(target=time.sleep, args=[0.001], name="helper").start()
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and (before is None or thread.name == "helper"):
                thread.join()


def _count_calls(moment):
    def count(owner, name):
        original = getattr(owner, name)

        @functools.wraps(original)
        def theirs(*args, **kwargs):
            calls[f"{moment} {name}({', '.join(type(arg).__name__ for arg in args[1:])})"] += 1
            return original(*args, **kwargs)

        setattr(owner, name, theirs)

    count(DataLoader, "__iter__"), count(dataloader._BaseDataLoaderIter, "__next__")
    count(torch.autograd, "backward"), count(torch.optim.Optimizer, "zero_grad"), count(torch, "save")
    if moment == "before":
        count(fetch._MapDatasetFetcher, "fetch")


def patches_before(job):
    _count_calls("before")
    yield from itertools.repeat(None)


def patches_during(job):
    yield
    _count_calls("during")
    yield from itertools.repeat(None)


def copies(job):
    while True:
        yield
        for part in job.copied:
            pickled = cloudpickle.dumps(part)
            print("copied", type(pickle.loads(pickled)).__name__, b"gpu_doctor" in pickled)
        copy.deepcopy(job.net.layers)
        print(pickle.loads(pickle.dumps(torch.serialization.save)).__name__)


def saves(job):
    for step in itertools.count():
        yield
        torch.save(obj=job.net.state_dict(), f=f"weights-{step % 2}.pt")


def forks(job):
    while True:
        yield
        sys.stdout.flush()
        if not (child := os.fork()):
            os._exit(int(sum(DataLoader(range(4), collate_fn=sum))))
        print("child", os.waitpid(child, 0)[1])


def random_numbers(job):
    while True:
        yield
        print(random.random(), numpy.random.rand(), torch.rand(1).item())


def warns(job):
    while True:
        yield
        warnings.warn("once only", stacklevel=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.nn.utils.clip_grad_norm_(iter([]), 1.0)
        print([(os.path.basename(warning.filename), warning.lineno) for warning in caught])


def dead_stderr(job):
    yield
    reading, writing = os.pipe()
    os.close(reading), os.dup2(writing, 2)
    yield from itertools.repeat(None)


def _learn(loss: torch.Tensor):
    torch.autograd.backward([loss])
    torch.save(loss, "scripted.pt")


def torchscript(job):
    yield
    weight = torch.ones((), requires_grad=True)
    torch.jit.script(_learn)(weight * 3)
    print("scripted", weight.grad)
    yield from itertools.repeat(None)


def profiles(job):
    yield
    side = DataLoader([{"attention_mask": torch.ones(3)}] * 4, 2, generator=torch.Generator())
    with torch.autograd.profiler.profile() as profile:
        list(side)
    print(sorted(event.name for event in profile.function_events))
    yield from itertools.repeat(None)


def compiles(job):
    """It is warmed up before training, and must not be compiled again."""

    def backend(graph, inputs):
        print("compiled", len(graph.graph.nodes))
        return graph.forward

    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    clip = torch.compile(lambda: torch.nn.utils.clip_grad_norm_([weight], 1.0), backend=backend)
    while True:
        print("clipped", clip())
        yield


def secret(job):
    while True:
        yield
        # fmt: off
        time.sleep(0.02), "a line that is long enough to be cut just inside of the key that follows it, and so on and on, and on and on and on", "hf_Zq7xZq7xZq7xZq7xZq7xZq7xZq7xZq7xZq7xZq7xZq7x"  # noqa: E501
        # fmt: on
