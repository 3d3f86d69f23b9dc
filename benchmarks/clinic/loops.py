"""Runs a job under each kind of loop. Each function calls `tick` at the end of every step."""

import torch
from torch.utils.data import DataLoader


def make_loader(dataset, settings):
    return DataLoader(dataset, **({} if "batch_sampler" in settings else {"batch_size": 16}), **settings)


def _optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def _is_due(every, step):
    return bool(every) and step % every == 0


def _loop(job, model, optimizer, loader, validation, backward, save, tick):
    step = 0
    while step < job.steps:
        for batch in loader:
            backward(model(**batch))
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            tick()
            if step == job.steps:
                break
            if _is_due(job.validate_every, step):
                model.eval()
                with torch.no_grad():
                    for held_out in validation:
                        model(**held_out)
                model.train()
            if _is_due(job.save_every, step):
                save()


def plain(job, folder, watched, tick):
    """Knows nothing of the doctor, which `gpudoctor run` brings."""
    validation = job.validation and make_loader(job.validation, job.validation_loader)

    def save():
        torch.save(job.model.state_dict(), folder / "model.pt")

    loader = make_loader(job.data, job.loader)
    _loop(job, job.model, _optimizer(job.model), loader, validation, torch.Tensor.backward, save, tick)


def accelerate(job, folder, watched, tick):
    from accelerate import Accelerator

    from lightning_gpu_doctor import GPUDoctorHook

    accelerator = Accelerator(log_with=[GPUDoctorHook(log_dir=folder)] if watched else None)
    model, optimizer, loader = accelerator.prepare(
        job.model, _optimizer(job.model), make_loader(job.data, job.loader)
    )
    validation = job.validation and accelerator.prepare(make_loader(job.validation, job.validation_loader))

    def save():
        accelerator.save_state(folder / "state")

    _loop(job, model, optimizer, loader, validation, accelerator.backward, save, tick)
    accelerator.end_training()


def lightning(job, folder, watched, tick):
    import lightning.pytorch as pl

    from lightning_gpu_doctor import GPUDoctor

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch, index):
            return self.model(**batch)

        def validation_step(self, batch, index):
            self.model(**batch)

        def configure_optimizers(self):
            return _optimizer(self.model)

    class Clock(pl.Callback):
        def on_train_batch_end(self, *args):
            tick()

    class Histograms(pl.Callback):
        def on_train_batch_end(self, *args):
            job.after_step()

    callbacks = [
        Clock(),
        *[Histograms()] * bool(job.after_step),
        *([GPUDoctor(log_dir=folder)] if watched else []),
    ]
    if job.save_every:
        callbacks.append(pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=job.save_every))
    settings = {"val_check_interval": job.validate_every} if job.validation else {"limit_val_batches": 0}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        max_steps=job.steps,
        callbacks=callbacks,
        enable_checkpointing=bool(job.save_every),
        **quiet | settings | job.trainer,
    )
    validation = job.validation and make_loader(job.validation, job.validation_loader)
    trainer.fit(Module(), make_loader(job.data, job.loader), validation)


def trainer(job, folder, watched, tick):
    import transformers as hf

    from lightning_gpu_doctor import GPUDoctorTrainerCallback

    class JobTrainer(hf.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(make_loader(job.data, job.loader))

        def get_eval_dataloader(self, eval_dataset=None):
            return self.accelerator.prepare(make_loader(job.validation, job.validation_loader))

        def compute_loss(self, model, inputs, return_outputs=False, **unused):
            loss = model(**inputs)
            return (loss, {}) if return_outputs else loss

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            tick()

    class Histograms(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            job.after_step()

    arguments = hf.TrainingArguments(
        folder,
        max_steps=job.steps,
        eval_strategy="steps" if job.validation else "no",
        eval_steps=job.validate_every,
        save_strategy="steps" if job.save_every else "no",
        save_steps=job.save_every or 500,
        save_total_limit=1,
        label_names=["labels"],
        prediction_loss_only=True,
        max_grad_norm=0,
        disable_tqdm=True,
        report_to=[],
        use_cpu=True,
    )
    callbacks = [Clock(), *[Histograms()] * bool(job.after_step)]
    callbacks += [GPUDoctorTrainerCallback(log_dir=folder)] if watched else []
    optimizers = (_optimizer(job.model), None)
    JobTrainer(
        job.model,
        arguments,
        train_dataset=job.data,
        eval_dataset=job.validation,
        callbacks=callbacks,
        optimizers=optimizers,
    ).train()
