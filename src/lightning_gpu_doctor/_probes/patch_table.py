"""Every change that the doctor makes to other people's code. `Patches` applies only these rows.

Where there is a choice, a row is for a private function beneath the public one. Then TorchScript,
torch.compile, pickle and `from ... import` all go on seeing the public function that they know.
docs/patches.md is made from this file.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

from .._records.names import CHECKPOINT, COMMUNICATION, OPTIMIZER, OTHER, TRANSFER


class Patch(NamedTuple):
    under: str  # the integration that applies it
    owner: str  # "module" or "module:object". A subclass, or Lightning's other namespace, may take its place
    names: str  # with spaces between them. One that this version lacks is passed over, unless `required`
    purpose: str
    phase: str | None = None  # that its calls count as, if that is all it does
    required: bool = False
    inside_decorator: bool = False  # wrap what torch's own decorator calls, and leave the name alone
    differs: str = ""  # what is not passed on as it came
    any_thread: bool = False  # otherwise only the training thread's calls are observed


_ANY, _PLAIN, _RUN = "Any doctor", "Any doctor, but for Lightning's automatic optimization", "`gpudoctor run`"
_DEEP, _TUNED = "`deep=True`", "`gpudoctor tune` and `run --apply`"
_LOADER, _FETCH = "torch.utils.data.dataloader", "torch.utils.data._utils.fetch"
_PL, _HF = "lightning.pytorch", "transformers.trainer"
_ACCELERATOR = "accelerate.accelerator:Accelerator"
_BATCH_TIMES = (
    "If torch's own `fetch` is beneath, it gets a list of indices and a `collate_fn` that note the time. "
    "In a worker the batch enters torch's queue in an envelope, which unpickles as the bare batch"
)
_SAME_BATCHES = "A generator of the same batches is returned"
_ONE_MORE = "`Optimizer.step` alone finds one more hook. A registered one would make compiled steps recompile"

_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
_LENDS = "For the length of the call, `worker_init_fn` is one that calls the loader's own first"


def _loading(owner: str, names: str, purpose: str, required: bool = False, differs: str = "") -> Patch:
    """A script may read its loader on a thread of its own."""
    return Patch(_ANY, owner, names, purpose, required=required, differs=differs, any_thread=True)


LOADER_BUILT = _loading(
    f"{_LOADER}:DataLoader", "check_worker_number_rationality", "Finds the line that builds it"
)
LOADER_ITER = _loading(f"{_LOADER}:DataLoader", "__iter__", "Finds each epoch", required=True)
LOADER_NEXT = _loading(f"{_LOADER}:_BaseDataLoaderIter", "__next__", "Times `fetch`", required=True)
SAMPLER_NEXT = _loading(f"{_LOADER}:_BaseDataLoaderIter", "_next_index", "Times the sampler", required=True)
INLINE_START = _loading(f"{_LOADER}:_SingleProcessDataLoaderIter", "__init__", "Finds a subclass's epochs")
WORKER_START = _loading(
    f"{_LOADER}:_MultiProcessingDataLoaderIter", "__init__", "Brings the probe into workers", differs=_LENDS
)
WORKER_RESET = _loading(f"{_LOADER}:_MultiProcessingDataLoaderIter", "_reset", "Finds a subclass's epochs")
WORKER_END = Patch(_ANY, f"{_LOADER}:_MultiProcessingDataLoaderIter", "_shutdown_workers", "Times `fetch`")
STATEFUL_INLINE_START = INLINE_START._replace(owner=f"{_STATEFUL}:_StatefulSingleProcessDataLoaderIter")
STATEFUL_START, STATEFUL_RESET, STATEFUL_END = (
    row._replace(owner=f"{_STATEFUL}:_StatefulMultiProcessingDataLoaderIter")
    for row in (WORKER_START, WORKER_RESET, WORKER_END)
)
WORKER_STARTS, INLINE_STARTS = (WORKER_START, STATEFUL_START), (INLINE_START, STATEFUL_INLINE_START)
MAP_FETCH = _loading(f"{_FETCH}:_MapDatasetFetcher", "fetch", "Times loading", differs=_BATCH_TIMES)
STREAM_FETCH = _loading(f"{_FETCH}:_IterableDatasetFetcher", "fetch", "Times loading", differs="As above")
_ONCE_PREFETCHING = "Times `fetch`, only once another thread has read a DataLoader"
THREAD_WAIT = Patch(_ANY, "threading:Condition", "wait", _ONCE_PREFETCHING)
THREAD_JOIN = Patch(_ANY, "threading:Thread", "join", _ONCE_PREFETCHING)
_NO_GRAD = "Times evaluation and generation. `no_grad` calls it"
GRAD_MODE = Patch(_ANY, "torch.autograd.grad_mode:set_grad_enabled", "__init__ __exit__", _NO_GRAD)
INFERENCE_MODE = Patch(_ANY, "torch.autograd.grad_mode:inference_mode", "__enter__ __exit__", "As above")
BACKWARD_ENGINE = Patch(_ANY, "torch.autograd", "_engine_run_backward", "Times `backward`")
OLD_BACKWARD = Patch(
    _ANY, "torch.autograd", "backward", "Times `backward`, only on a torch without the above"
)
SAVE = Patch(_ANY, "torch.serialization", "_save", "Times `torch.save`", CHECKPOINT)
LEGACY_SAVE = Patch(_ANY, "torch.serialization", "_legacy_save", "Times `torch.save` in its old format")
SAFETENSORS = Patch(
    _ANY, "safetensors.torch", "serialize_file _flatten _flatten_as_ptr", "Times `save_file`", CHECKPOINT
)
SHARDED_SAVE = Patch(
    _ANY, "torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", "Times `save`", CHECKPOINT
)
COLLECTIVES = Patch(
    _ANY,
    "torch.distributed",
    "all_gather all_gather_into_tensor all_gather_object all_gather_single all_reduce all_to_all "
    "all_to_all_single barrier broadcast broadcast_object_list gather gather_object recv reduce "
    "reduce_scatter reduce_scatter_single reduce_scatter_tensor scatter _broadcast_coalesced",
    "Times `communication`",
    COMMUNICATION,
    inside_decorator=True,
)
DDP_REDUCTION = Patch(_ANY, "torch.distributed:Reducer", "prepare_for_backward", "Sees that DDP will reduce")
GROUP_END = Patch(
    _ANY,
    "torch.distributed.distributed_c10d",
    "_update_default_pg",
    "Ends the run before the job's store goes",
)
DATA_PARALLEL = Patch(_ANY, "torch.nn:DataParallel", "scatter", "Finds the cards")
_DEEPSPEED = "deepspeed.runtime.engine:DeepSpeedEngine"
DEEPSPEED_STEP = Patch(_ANY, _DEEPSPEED, "step", "Times `optimizer`", OPTIMIZER)
DEEPSPEED_REDUCTION = Patch(_ANY, _DEEPSPEED, "allreduce_gradients", "Times `communication`", COMMUNICATION)
_LAST_REPORT = "Writes the last report, if the call is about to end this process"
KILL = Patch(_ANY, "os", "kill", _LAST_REPORT)
RAISE_SIGNAL = Patch(_ANY, "signal", "raise_signal", "As above")
EXIT = Patch(_ANY, "os", "_exit", "As above")
ADD_SCALAR = Patch(
    _ANY,
    "torch.utils.tensorboard.writer:SummaryWriter",
    "add_scalar",
    "Reads the step, to put the curves on the loss's axis. Also tensorboardX's",
)
FAULT_HANDLER = Patch(_ANY, "faulthandler", "register", "Leaves SIGTERM to the script, if it asks for that")

STEP_BEGINS = Patch(
    _PLAIN,
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "values",
    "Times `optimizer`",
    differs=_ONE_MORE,
)
STEP_ENDS = Patch(
    _PLAIN,
    "torch.optim.optimizer:_global_optimizer_post_hooks",
    "values",
    "Times `optimizer`",
    differs="As above",
)
NEW_OPTIMIZER = Patch(
    "`watch`", "torch.optim:Optimizer", "add_param_group", "Finds the next job in a process"
)
ZERO_GRAD = Patch(_PLAIN, "torch.optim:Optimizer", "zero_grad", "Times `optimizer`", OPTIMIZER)
SCALER = Patch(_PLAIN, "torch.amp:GradScaler", "step unscale_ update", "Times `optimizer`", OPTIMIZER)
CLIPPING = Patch(
    _PLAIN,
    "torch.nn.utils",
    "clip_grad_norm_",
    "Times `optimizer`, from the first update until torch.compile first compiles anything",
    OPTIMIZER,
    inside_decorator=True,
)

_TORCH_PROFILER, _GIVES_WAY = "torch.autograd.profiler", "Gives way to a profiler of the script's"
USERS_PROFILER = Patch(_DEEP, f"{_TORCH_PROFILER}:profile", "_prepare_trace", _GIVES_WAY, any_thread=True)
USERS_SCHEDULE = Patch(_DEEP, "torch.profiler.profiler:profile", "step", "As above", any_thread=True)
USERS_NVTX = Patch(_DEEP, f"{_TORCH_PROFILER}:emit_nvtx", "__enter__", "As above")
USERS_ITT = Patch(_DEEP, f"{_TORCH_PROFILER}:emit_itt", "__enter__", "As above")
USERS_LEGACY = Patch(_DEEP, f"{_TORCH_PROFILER}_legacy:profile", "__enter__", "As above")
USERS_PROFILERS = (USERS_PROFILER, USERS_SCHEDULE, USERS_NVTX, USERS_ITT, USERS_LEGACY)

PROFILER_START = Patch("Lightning", f"{_PL}.profilers:PassThroughProfiler", "start", "Begins a phase")
PROFILER_STOP = Patch("Lightning", f"{_PL}.profilers:PassThroughProfiler", "stop", "Ends a phase")
PROFILER_PROFILE = Patch(
    "Lightning",
    f"{_PL}.profilers:PassThroughProfiler",
    "profile",
    "Spares Lightning's generator and the two wrappers above, some 28 times per step",
    differs="Hooks get a context of the doctor's, unless the run has a profiler or this has another's patch",
)
LIGHTNING_SAVE = Patch("Lightning", f"{_PL}:Trainer", "save_checkpoint", "Times `checkpoint`", CHECKPOINT)
LIGHTNING_REMOVE = Patch(
    "Lightning", f"{_PL}.strategies:Strategy", "remove_checkpoint", "Times `checkpoint`", CHECKPOINT
)
LIGHTNING_ERROR = Patch("Lightning", f"{_PL}.strategies:Strategy", "on_exception", "Ends the run")
LIGHTNING_VALIDATION = Patch("Lightning", f"{_PL}.loops:_EvaluationLoop", "run", "Times `validation`")
LIGHTNING_LOGGER = Patch("Lightning", f"{_PL}.loggers:Logger", "log_metrics save", "Times each logger")

ACCELERATE_PREPARE = Patch(
    "Accelerate",
    _ACCELERATOR,
    "prepare prepare_model prepare_data_loader prepare_optimizer",
    "Finds the hook's Accelerator, from the hook's creation until then",
)
ACCELERATE_END = Patch("Accelerate", _ACCELERATOR, "end_training", "Ends the run")
ACCELERATE_LOG = Patch(
    "Accelerate",
    _ACCELERATOR,
    "log",
    "Times logging",
    differs="With `to_loggers`, the values gain our scalars",
)
ACCELERATE_SAVE = Patch(
    "Accelerate", _ACCELERATOR, "save_state save_model save", "Times `checkpoint`", CHECKPOINT
)
ACCELERATE_CLIP = Patch("Accelerate", _ACCELERATOR, "clip_grad_norm_", "Times `optimizer`", OPTIMIZER)
ACCELERATE_COPY = Patch(
    "Accelerate", "accelerate.data_loader", "send_to_device", "Times `transfer`", TRANSFER
)
SHARD_ITER = Patch(
    "Accelerate", "accelerate.data_loader:DataLoaderShard", "__iter__", "Times `fetch`", differs=_SAME_BATCHES
)
DISPATCHER_ITER = Patch(
    "Accelerate",
    "accelerate.data_loader:DataLoaderDispatcher",
    "__iter__",
    "Times `fetch`",
    differs="As above",
)

FABRIC_COPY = Patch(
    "Fabric", "lightning.fabric.wrappers", "move_data_to_device", "Times `transfer`", TRANSFER
)
FABRIC_SAVE = Patch("Fabric", "lightning.fabric:Fabric", "save", "Times `checkpoint`", CHECKPOINT)
FABRIC_LOG = Patch("Fabric", "lightning.fabric:Fabric", "log_dict", "Times logging", OTHER)

TRAINER_STEP = Patch("Trainer", f"{_HF}:Trainer", "training_step", "Times `forward`", required=True)
TRAINER_EVALUATE = Patch("Trainer", f"{_HF}:Trainer", "evaluate", "Times `validation`")
TRAINER_INFERENCE = Patch(
    "Trainer",
    f"{_HF}:Trainer",
    "evaluate predict",
    "Starts a run of inference, from a Trainer's creation until its callback sees training or is dropped",
)
TRAINER_LOG = Patch(
    "Trainer",
    f"{_HF}:Trainer",
    "log",
    "Serves `to_loggers`",
    differs="With `to_loggers`, the logs gain our scalars",
)
TRAINER_ERROR = Patch(
    "Trainer",
    f"{_HF}:Trainer",
    "_run_epoch get_batch_samples _maybe_log_save_evaluate",
    "Ends the run on an error",
)
TRAINER_COPY = Patch("Trainer", f"{_HF}:Trainer", "_prepare_inputs", "Times `transfer`", TRANSFER)
TRAINER_SAVE = Patch(
    "Trainer", f"{_HF}:Trainer", "_save_checkpoint save_model", "Times `checkpoint`", CHECKPOINT
)
TRAINER_CALLBACK = Patch(
    "Trainer",
    "transformers.trainer_callback:TrainerCallback",
    "on_epoch_begin on_step_begin on_substep_end on_pre_optimizer_step on_optimizer_step on_step_end "
    "on_log on_evaluate on_save on_epoch_end",
    "Times each callback that overrides them",
)

RUN_LIGHTNING = Patch(
    _RUN,
    f"{_PL}:Trainer",
    "fit validate test predict tune",
    "Adds the callback, but not for the tuner",
    differs="`callbacks` holds it meanwhile",
)
RUN_TRAIN = Patch(_RUN, f"{_HF}:Trainer", "train", "Adds the callback", differs="As above")
RUN_TRAINER = Patch(_RUN, f"{_HF}:Trainer", "evaluate predict", "Starts a run of inference")
RUN_PREPARE = Patch(_RUN, _ACCELERATOR, "prepare", "Finds the Accelerator")
RUN_JOIN = Patch(
    _RUN, "torch.multiprocessing.spawn:ProcessContext", "join", "With `--steps`, ends the parent"
)

LOGGER_CONNECTOR_PATH = ".trainer.connectors.logger_connector.logger_connector"
TUNED_ANOMALY = Patch(
    _TUNED, "torch", "set_anomaly_enabled", "Keeps anomaly detection off", differs="It is given False"
)
TUNED_LOGGING = Patch(
    _TUNED, f"{_PL}{LOGGER_CONNECTOR_PATH}:_LoggerConnector", "on_batch_start", "Sets `log_every_n_steps`"
)
TRIAL_CUDA = Patch(_TUNED, "torch.cuda", "_lazy_init", "In a trial, forks before CUDA starts")
TRIAL_STATEFUL = Patch(_TUNED, f"{_STATEFUL}:StatefulDataLoader", "__iter__", "In a trial, finds each epoch")

PATCHES = tuple(row for row in list(globals().values()) if isinstance(row, Patch))


def backward_row() -> Patch:
    return BACKWARD_ENGINE if hasattr(sys.modules["torch.autograd"], BACKWARD_ENGINE.names) else OLD_BACKWARD


# Changes that wrap no function: under which integration, what, and why.
SETTINGS = (
    (_ANY, "`gc.callbacks` has one more entry", "Times garbage collection"),
    (
        _ANY,
        "`sys.getswitchinterval()` is shorter for 6 ms before each sample",
        "Lets the sampler see pure Python",
    ),
    (_ANY, "Handlers for exit, fork and the end of a notebook's cell", "End the run"),
    (
        _ANY,
        "On Linux, SIGTERM has a handler while the script has none. `signal.getsignal` still gives `SIG_DFL`",
        "Writes the last report, and then lets the signal end the process",
    ),
    (
        _ANY,
        "On Linux, a free real-time signal has faulthandler's handler, also in each worker",
        "Writes the stacks when a native call keeps the GIL. Only a stuck worker is sent the signal",
    ),
    (_ANY, "Under DDP, the loss has a hook during `backward`", "Times the wait for gradients"),
    (_ANY, "torch.compile skips the doctor's own frames", "Keeps them out of graphs"),
    (_PLAIN, "torch.compile has one more start callback", "Takes the patch for clipping back first"),
    (_DEEP, "For a few steps, torch's profiler is on", "Records operators and kernels"),
    (
        _DEEP,
        "For those steps, `sys.gettrace()` is the doctor's, if it was None",
        "Finds each operator's line",
    ),
    (_RUN, "`PYTHONPATH` has one more folder, and `GPU_DOCTOR_RUN` is set", "Reaches child processes"),
    (_RUN, "A thread runs from Python's start until the first step", "Samples start-up"),
    (_RUN, "`sys.meta_path` has one more finder", "Waits for the script's own import of torch"),
    (
        _RUN,
        "The rows that find a loader, its epochs and `backward` last until exit",
        "Start a run when training does",
    ),
    (_TUNED, "The cures' settings are made, and made again at each epoch and step", "That is their job"),
    (_TUNED, "`os.environ` keeps a cure's variables as they are", "The script may set them itself"),
    (
        _TUNED,
        "In a trial, functions that write, move or remove files, and trackers",
        "See [Tuning](tuning.md)",
    ),
)
