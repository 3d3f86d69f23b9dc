"""The job's exceptions, signals, streams and exit code stay its own."""

import ctypes
import dis
import functools
import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

import processes
import pytest
import small_jobs
from torch.utils.data import DataLoader

import lightning_gpu_doctor
from lightning_gpu_doctor import watch
from lightning_gpu_doctor._integrations import outer, session
from lightning_gpu_doctor._probes import threads
from lightning_gpu_doctor._probes.guard import Guard

PACKAGE = str(Path(lightning_gpu_doctor.__file__).parent)
SAFETY = {"PYTHONPATH": Path(__file__).parent}


@pytest.fixture
def raising():
    """Has SIGUSR1 raise the given kind of exception."""
    before = signal.getsignal(signal.SIGUSR1)

    def install(kind):
        def handler(number, frame):
            raise kind("time is up")

        signal.signal(signal.SIGUSR1, handler)

    yield install
    signal.signal(signal.SIGUSR1, before)


def signalled_at_a_new_place(seen):
    """Python runs handlers as a function starts and after a call. Signals at the first new such place."""

    def profile(frame, event, arg):
        place = (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "YIELD_VALUE":
            return  # a generator is being closed, which runs no bytecode
        if event in ("call", "c_return") and place[0].startswith(PACKAGE) and place not in seen:
            seen.append(place)
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    return profile


def test_a_signal_handlers_exception_arrives_from_every_place_in_a_run(raising):
    raising(TimeoutError)  # an OSError, which much code tolerates
    seen, lost = [], []
    while True:
        count = len(seen)
        with watch():
            model, optimizer, loader = small_jobs.parts(batches=3)
            try:
                sys.setprofile(signalled_at_a_new_place(seen))
                for (batch,) in loader:
                    model(batch).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            except TimeoutError:
                continue
            finally:
                sys.setprofile(None)
        if len(seen) == count:
            break
        lost.append(seen[-1])
    assert len(seen) > 150
    assert lost == []
    assert session.current is None and outer.doctors == []


@pytest.fixture
def no_other_gc_callbacks():
    """Hypothesis leaves one behind, in which a handler's exception would be lost."""
    others, gc.callbacks[:] = list(gc.callbacks), []
    yield
    gc.callbacks[:0] = others


def test_a_signal_during_a_garbage_collection_arrives(raising, no_other_gc_callbacks):
    raising(TimeoutError)

    class Cycle:
        # All in C, so the first bytecode after the signal would be that of a collector's callback.
        __del__ = staticmethod(functools.partial(ctypes.PyDLL(None).kill, os.getpid(), signal.SIGUSR1))

    def collect_with_a_signal_pending():
        cycle = Cycle()
        cycle.me = cycle
        del cycle
        gc.collect()
        time.sleep(0.5)

    with pytest.raises(TimeoutError):
        small_jobs.plain(watch(), each_step=collect_with_a_signal_pending)


def test_an_exception_planted_by_another_thread_passes_the_guard():
    class Expired(Exception):
        pass

    def part():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Expired)
        )
        while True:
            pass

    with pytest.raises(Expired):
        Guard(pytest.fail).run("a part", part)


def test_a_blocked_signal_waits_for_the_script():
    script = """
import os, signal, time, small_jobs, lightning_gpu_doctor as d
def step():
    time.sleep(0.05)
    if len(small_jobs.doctors_threads()) >= 2 and not signal.sigpending():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
small_jobs.plain(d.watch(), each_step=step)
print(signal.sigpending(), signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    result = processes.run([sys.executable, "-c", script], ".", **SAFETY, OPENBLAS_NUM_THREADS=1)
    assert result.stdout == "{<Signals.SIGTERM: 15>} {<Signals.SIGTERM: 15>}\n"


@pytest.mark.parametrize("sigpipe", ["SIG_IGN", "SIG_DFL"])
def test_a_dead_stderr_changes_no_exit_code(sigpipe):
    script = f"""
import os, signal, small_jobs, lightning_gpu_doctor as d
signal.signal(signal.SIGPIPE, signal.{sigpipe})
reading, writing = os.pipe()
os.close(reading), os.dup2(writing, 2)
small_jobs.plain(d.watch())
"""
    processes.run([sys.executable, "-c", script], ".", **SAFETY)
    assert lightning_gpu_doctor.load_report(".").steps == 12


def test_a_script_that_joins_all_threads_finds_none_of_ours():
    before, seen = set(threading.enumerate()), set()
    small_jobs.plain(watch(), each_step=lambda: (time.sleep(0.02), seen.update(threading.enumerate())))
    assert seen <= before


def test_a_thread_on_which_a_finalizer_has_logged_is_not_listed():
    before, thread = threading.enumerate(), threads.Thread(threading.current_thread)
    thread.start(), thread.join(30)
    assert threading.enumerate() == before


def test_an_error_in_the_dataset_arrives_as_it_was_raised():
    error = KeyError("sample")

    def collate(samples):
        raise error

    with small_jobs.complaints() as complaints, pytest.raises(KeyError) as raised, watch():
        next(iter(DataLoader(range(4), collate_fn=collate)))
    assert raised.value is error and error.__context__ is None and complaints == []
