"""torch.compile makes the same graphs with the doctor as without it."""

import contextlib

import pytest
import torch
from job_parts import Job, train_loader
from training_jobs import accelerator_for, doctor_for, lightning_trainer, sound

from lightning_gpu_doctor import region

dynamo = pytest.importorskip("torch._dynamo")

# torch 2.0 traces no context manager of a user's, and takes the hooks off torch's own optimizers.
IS_RECENT = torch.__version__ >= "2.1"


class Net(torch.nn.Linear):
    def __init__(self, marked):
        super().__init__(8, 8)
        self.marked = marked

    def forward(self, x):
        if self.marked:
            with region("inside the graph"):
                return super().forward(x).sum()
        return super().forward(x).sum()


def compiled_model(doctor, backend):
    net = Net(marked=doctor is not None and IS_RECENT)
    model, optimizer = (
        torch.compile(net, backend=backend, fullgraph=True),
        torch.optim.SGD(net.parameters(), 0.1),
    )
    with doctor or contextlib.nullcontext():
        for batch in train_loader(Job()):
            model(batch["x"]).backward()
            optimizer.step()


def compiled_step(doctor, backend):
    net = Net(marked=False)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    @torch.compile(backend=backend)
    def step(x):
        optimizer.zero_grad()
        net(x).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()

    with doctor or contextlib.nullcontext():
        for batch in train_loader(Job()):
            step(batch["x"])


def compiled_under_accelerate(doctor, backend):
    accelerator, net = accelerator_for(Job(), [doctor] if doctor else None), Net(marked=False)
    model = torch.compile(net, backend=backend, fullgraph=True)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(net.parameters(), 0.1), train_loader(Job())
    )
    for batch in loader:
        accelerator.backward(model(batch["x"]))
        optimizer.step()
    accelerator.end_training()


def compiled_module(doctor, backend, automatic=True):
    class Module(pytest.importorskip("pytorch_lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = Net(marked=False), automatic

        def training_step(self, batch):
            loss = self.net(batch["x"])
            if not automatic:
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = torch.compile(Module(), backend=backend, fullgraph=automatic)
    lightning_trainer(Job(), [doctor] if doctor else []).fit(module, train_loader(Job()))


def compiled_manual_module(doctor, backend):
    compiled_module(doctor, backend, automatic=False)


def compilation(train, doctor):
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    dynamo.reset()
    dynamo.utils.counters.clear()
    train(doctor, backend)
    return graphs, sum(dynamo.utils.counters["graph_break"].values())


@pytest.mark.parametrize(
    ("framework", "train"),
    [
        ("plain", compiled_model),
        ("plain", compiled_step),
        ("accelerate", compiled_under_accelerate),
        ("lightning", compiled_module),
        pytest.param(
            "lightning",
            compiled_manual_module,
            marks=pytest.mark.skipif(not IS_RECENT, reason="torch 2.0 can't"),
        ),
    ],
)
def test_no_extra_graph_break_or_recompile(framework, train):
    graphs, breaks = compilation(train, None)
    doctor = doctor_for(framework)
    watched_graphs, watched_breaks = compilation(train, doctor)
    assert graphs and watched_graphs == graphs
    assert watched_breaks <= breaks
    report = sound(doctor.report)
    assert report.steps == 12
    assert min(report.step_ms.forward, report.step_ms.backward) > 0
    assert report.step_ms.optimizer > 0 or not IS_RECENT
