"""The private names that the doctor leans on. Most have a quiet fallback, which hides a move."""

import inspect
import operator
import threading
from importlib import import_module

import pytest
import torch
from job_parts import Job, train_loader
from torch.utils.data import DataLoader
from training_jobs import accelerator_for, hf_trainer, lightning_module, lightning_trainer


def assert_has(subject, names):
    for name in names.split():
        operator.attrgetter(name)(subject)


def test_torchs_loader():
    loader = DataLoader(range(8), num_workers=1)
    assert loader._iterator is None
    iterator = iter(loader)
    assert_has(iterator, "_next_index _worker_init_fn _data_queue.qsize _task_info _tasks_outstanding")
    inline = iter(DataLoader(range(8)))
    assert_has(inline, "_collate_fn _dataset_fetcher.collate_fn _dataset_fetcher.auto_collation")
    assert type(inline).__name__ == "_SingleProcessDataLoaderIter"
    assert "fetcher.fetch(" in inspect.getsource(torch.utils.data._utils.worker._worker_loop)


def test_torchs_other_parts():
    assert_has(torch, "serialization._save autograd._profiler_enabled")
    assert_has(torch.autograd, "Variable._execution_engine.queue_callback")
    assert_has(torch.distributed, "Reducer.prepare_for_backward distributed_c10d._get_default_store")
    assert_has(import_module("torch.multiprocessing.spawn"), "ProcessContext.join")
    if torch.__version__ >= "2.1":
        assert_has(torch.autograd, "_get_sequence_nr")
        assert_has(import_module("torch._dynamo.callback"), "callback_handler.start_callbacks")
        assert_has(import_module("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled")


def test_summary_writers_thread_knows_its_file():
    with pytest.importorskip("torch.utils.tensorboard").SummaryWriter("runs"):
        writers = [
            thread._record_writer for thread in threading.enumerate() if hasattr(thread, "_record_writer")
        ]
        assert "runs" in str(writers[-1]._writer.filename)


def test_tqdm_lists_its_bars():
    tqdm = pytest.importorskip("tqdm.std").tqdm
    with tqdm(total=1) as bar:
        assert bar in tqdm._instances


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_lightnings_loops_and_actions(namespace):
    job = Job(framework={"profiler": "simple"})
    trainer = lightning_trainer(job, [], namespace)
    trainer.fit(lightning_module(job, namespace), train_loader(job))
    assert trainer.fit_loop.epoch_loop._batches_that_stepped == 12
    assert callable(trainer.fit_loop.epoch_loop.val_loop.run)
    hooks = {action.rpartition(".")[2] for action in trainer.profiler.recorded_durations}
    assert hooks >= {"batch_to_device", "training_step", "backward", "optimizer_step", "optimizer_zero_grad"}
    assert type(lightning_trainer(Job(), [], namespace).profiler).__name__ == "PassThroughProfiler"
    if finder := getattr(import_module(f"{namespace}.callbacks"), "LearningRateFinder", None):
        assert finder()._early_exit is False


def test_accelerates_loaders():
    accelerator = accelerator_for(Job(), None)
    loaders = import_module("accelerate.data_loader")
    for iterable, kind in ((False, loaders.DataLoaderShard), (True, loaders.DataLoaderDispatcher)):
        prepared = accelerator.prepare(train_loader(Job(iterable=iterable)))
        assert type(prepared) is kind and prepared._non_blocking is False
        assert "send_to_device" in kind.__iter__.__code__.co_names
    assert_has(accelerator, "log_with trackers logging_dir project_dir")


def test_trainers_methods():
    assert_has(hf_trainer(Job(), []), "_prepare_inputs _save_checkpoint callback_handler.callbacks")


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabrics_copy(package):
    wrappers = pytest.importorskip(f"{package}.wrappers")
    assert "move_data_to_device" in wrappers._FabricDataLoader.__iter__.__code__.co_names
