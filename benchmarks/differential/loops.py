"""A program's training loop, under each framework. `doctor(name)` gives a list of one doctor, or of none."""

import contextlib
import functools

import torch

from . import parts


def _epochs(job, loader, train_on):
    spec = job.spec
    for _ in range(spec.epochs):
        job.net.train()
        for index, batch in enumerate(loader, 1):
            train_on(batch, index % spec.accumulate == 0)
            job.after_step()
        if spec.validates:
            job.net.eval()
            with torch.no_grad():
                for batch in loader:
                    job.net(batch)


def watch(job, doctor):
    spec, net, optimizer = job.spec, job.net, job.optimizer
    scaler = torch.amp.GradScaler("cpu", enabled=spec.scales)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)

    def closure(batch):
        optimizer.zero_grad()
        (loss := net(batch)).backward()
        return loss

    def train_on(batch, updates):
        if spec.optimizer == "lbfgs":
            optimizer.step(closure=functools.partial(closure, batch))
        elif spec.optimizer == "takes_model":
            closure(batch)
            optimizer.step(net, batch, rate=0.5)
        else:
            scaler.scale(net(batch)).backward()
            if not updates:
                return
            if spec.clips:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(parameters=net.parameters(), max_norm=0.5)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(set_to_none=False)
        schedule.step()

    with contextlib.ExitStack() as stack:
        for watching in doctor("watch"):
            stack.enter_context(watching)
        _epochs(job, parts.loader(spec), train_on)


def fabric(job, doctor):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", precision="bf16-mixed" if job.spec.scales else "32-true")
    model, optimizer = fabric.setup(job.net, job.optimizer)

    def train_on(batch, updates):
        fabric.backward(model(batch))
        if updates:
            optimizer.step(), optimizer.zero_grad()

    with contextlib.ExitStack() as stack:
        for watching in doctor("watch"):
            stack.enter_context(watching)
        _epochs(job, fabric.setup_dataloaders(parts.loader(job.spec)), train_on)
        fabric.save(path="fabric.pt", state={"model": model})


def accelerate(job, doctor):
    from accelerate import Accelerator, DataLoaderConfiguration

    spec = job.spec
    accelerator = Accelerator(
        cpu=True,
        log_with=doctor("GPUDoctorHook") or None,
        gradient_accumulation_steps=spec.accumulate,
        dataloader_config=DataLoaderConfiguration(dispatch_batches=spec.batch in ("dict", "tuple")),
    )
    model, optimizer, loader = accelerator.prepare(job.net, job.optimizer, parts.loader(spec))
    accelerator.init_trackers("project")

    def train_on(batch, updates):
        with accelerator.accumulate(model):
            accelerator.backward(loss=model(batch))
            if spec.clips and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), max_norm=0.5)
            optimizer.step(), optimizer.zero_grad()
        accelerator.log(values={"updates": updates})

    _epochs(job, loader, train_on)
    accelerator.save_model(model, save_directory="model")
    if spec.seed % 3:
        accelerator.end_training()


def lightning(job, doctor):
    import lightning.pytorch as pl

    spec = job.spec
    manual = spec.scales

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = job.net, not manual

        def training_step(self, batch, index):
            loss = self.net(batch)
            if manual:
                self.manual_backward(loss), self.optimizers().step(), self.optimizers().zero_grad()
            return loss

        def validation_step(self, batch, index):
            self.net(batch)

        def on_train_batch_end(self, *args):
            job.after_step()

        def configure_optimizers(self):
            return job.optimizer

    class Logger(pl.loggers.Logger):
        name, version = "own", 0

        def log_metrics(self, metrics, step=None):
            print("logged", metrics)

        def log_hyperparams(self, params):
            pass

    job.copied.append(logger := Logger())
    automatic = {"accumulate_grad_batches": spec.accumulate, "gradient_clip_val": 0.5 if spec.clips else None}
    pl.Trainer(
        accelerator="cpu",
        max_epochs=spec.epochs,
        callbacks=doctor("GPUDoctor"),
        logger=logger,
        enable_progress_bar=False,
        enable_model_summary=False,
        **({} if manual else automatic),
    ).fit(Module(), parts.loader(spec), parts.loader(spec) if spec.validates else None)


def trainer(job, doctor):
    import transformers

    spec = job.spec

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = job.net

        def forward(self, batch):
            return {"loss": self.net(batch)}

    class EachStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            job.after_step()

    class Copied(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            print("a step begins")

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(parts.loader(spec))

    settings = transformers.TrainingArguments(
        output_dir="output",
        use_cpu=True,
        max_steps=spec.batches * spec.epochs // spec.accumulate,
        gradient_accumulation_steps=spec.accumulate,
        accelerator_config={"dispatch_batches": False},
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    job.copied.append(copied := Copied())
    callbacks = [EachStep(), copied, *doctor("GPUDoctorTrainerCallback")]
    made = Trainer(Model(), settings, optimizers=(job.optimizer, None), callbacks=callbacks)
    made.remove_callback(transformers.PrinterCallback)  # it prints times
    print(made.train().training_loss)
    made.save_model("model")
