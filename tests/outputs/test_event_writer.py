import math
import os
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_gpu_doctor._outputs.events import EventWriter


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_reads_scalars_and_text(tmp_path):
    writer = EventWriter(tmp_path)
    writer.add_scalars({"gpu_doctor/a": 1.5, "gpu_doctor/unknown": math.nan}, 10)
    writer.flush()
    writer.add_scalars({"gpu_doctor/a": 2.5}, 20)
    writer.add_text("gpu_doctor/advisories", "# Größe", 20)
    writer.flush()
    assert len(os.listdir(tmp_path)) == 1
    assert scalars(tmp_path) == {"gpu_doctor/a": [(10, 1.5), (20, 2.5)]}
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.SummaryMetadata("gpu_doctor/advisories").plugin_data.plugin_name == "text"
    assert events.Tensors("gpu_doctor/advisories")[0].tensor_proto.string_val == ["# Größe".encode()]


def test_writing_goes_on_after_the_folder_is_deleted(tmp_path):
    (tmp_path / "run").mkdir()
    writer = EventWriter(tmp_path / "run")
    writer.add_scalars({"a": 1}, 1)
    writer.flush()
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "run").mkdir()  # as `RunFolder.restore` does
    writer.add_scalars({"a": 2}, 2)
    writer.flush()
    assert scalars(tmp_path / "run") == {"a": [(2, 2)]}


def test_half_a_record_from_a_full_disk_hides_nothing_written_later(tmp_path, monkeypatch):
    def half(descriptor, data, write=os.write):
        write(descriptor, data[:9])
        raise OSError(28, "No space left on device")

    writer = EventWriter(tmp_path)
    writer.add_scalars({"a": 1}, 1)
    writer.flush()
    writer.add_scalars({"a": 2}, 2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "write", half)
        writer.flush()
    writer.add_scalars({"a": 3}, 3)
    writer.flush()
    assert scalars(tmp_path) == {"a": [(1, 1), (3, 3)]}
