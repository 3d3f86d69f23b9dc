"""The Hugging Face Trainer: a small BERT whose texts are all padded to the longest possible length.

python examples/with_trainer.py
python examples/with_trainer.py --pad-to 48
tensorboard --logdir trainer_output
"""

import argparse

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from lightning_gpu_doctor import GPUDoctorTrainerCallback


def review(index, pad_to):
    label, length = index % 2, 8 + index % 40
    mask = (torch.arange(pad_to) < length).long()
    tokens = torch.randint(1, 500, (pad_to,)) + 500 * label
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": label}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--pad-to", type=int, default=192)
    pad_to = parser.parse_args().pad_to
    config = BertConfig(
        vocab_size=1000, hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    )
    trainer = Trainer(
        BertForSequenceClassification(config),
        TrainingArguments("trainer_output", num_train_epochs=1, report_to="tensorboard", save_strategy="no"),
        train_dataset=[review(index, pad_to) for index in range(640)],
        callbacks=[GPUDoctorTrainerCallback()],  # the one edit
    )
    trainer.train()
