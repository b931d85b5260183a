"""Training programs that know nothing of anycomm: trainer_jobs.py LIBRARY FOLDER."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


def perceptron():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))


def loss_of(model, x):
    return nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))


def lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = perceptron()

        def training_step(self, x, index):
            self.log("train", loss := loss_of(self.model, x), on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, x, index):
            self.log("validation", loss_of(self.model, x), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 3}
    trainer = lightning.Trainer(**options, default_root_dir=folder, enable_progress_bar=False)
    trainer.fit(module := Module(), *(DataLoader(torch.randn(n, 8), 4) for n in (32, 16)))
    return module, [trainer.callback_metrics[name] for name in ("train_epoch", "validation")]


def accelerate(folder):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), perceptron()
    optimizer, data = torch.optim.SGD(model.parameters(), 0.05), torch.randn(64, 8)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 4, True))
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := loss_of(model, x))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder / "state")
    return model, [accelerator.reduce(loss, "mean"), *accelerator.gather(loss[None])]


def transformers(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 8))]
    options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    options |= {"per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.1}
    arguments = TrainingArguments(str(folder), **options)
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
    return model, [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(sys.argv[2])
    model, figures = globals()[sys.argv[1]](folder)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    kind = type(dist.group.WORLD).__name__
    figures = [float(each) for each in figures]
    np.savez(folder / f"{dist.get_rank()}.npz", weights=weights, figures=figures, kind=kind)
