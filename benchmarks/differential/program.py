"""One generated program. All that it can observe goes to stdout, or into its folder."""

import atexit
import gc
import os
import random
import signal
import sys
import time
from importlib import import_module

import numpy
import torch

from . import habits, loops, parts
from .spec import draw

_LAST_STEP = 4  # of a program that ends early


class Job:
    def __init__(self, spec):
        torch.manual_seed(spec.seed), numpy.random.seed(spec.seed), random.seed(spec.seed)
        self.spec, self.steps, self.net = spec, 0, parts.Net()
        self.optimizer = parts.optimizer(spec, self.net)
        self.copied = [parts.loader(spec)]
        self._habits = [getattr(habits, name)(self) for name in spec.habits]
        self._practise()

    def _practise(self):
        for habit in self._habits:
            next(habit)

    def after_step(self):
        self.steps += 1
        time.sleep(self.spec.pace_s)
        self._practise()
        if self.steps == _LAST_STEP:
            _end(self.spec.ending)

    def describe(self):
        print("weights", [parameter.tolist() for parameter in self.net.parameters()])
        print("random numbers", torch.rand(1).item(), numpy.random.rand(), random.random())
        print("calls", sorted(parts.calls.items()))
        print("collector", gc.isenabled(), gc.get_threshold(), "grad", torch.is_grad_enabled())
        print("blocked", signal.pthread_sigmask(signal.SIG_BLOCK, []))
        handlers = (signal.getsignal(number) for number in signal.valid_signals())
        print("handlers", [getattr(handler, "__qualname__", type(handler).__name__) for handler in handlers])


def _end(ending):
    if ending == "exception":
        raise FloatingPointError("the loss is not a number")
    if ending == "exit":
        sys.exit(3)
    if ending == "os_exit":
        os._exit(4)
    if ending in ("interrupt", "sigterm"):
        signal.raise_signal(signal.SIGINT if ending == "interrupt" else signal.SIGTERM)


def main(seed, attaches):
    def doctor(name):
        return [getattr(import_module("lightning_gpu_doctor"), name)()] if attaches else []

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    atexit.register(lambda: print("at exit", sys.getswitchinterval(), sys.flags, sys.warnoptions))
    job = Job(draw(seed))
    try:
        getattr(loops, job.spec.loop)(job, doctor)
    except BaseException as error:
        print("raised", type(error).__name__, str(error).strip().rpartition("\n")[2], type(error.__context__))
        raise
    finally:
        job.describe()


if __name__ == "__main__":
    main(int(sys.argv[1]), attaches=False)
