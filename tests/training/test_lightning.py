"""With the manual's lines, Lightning's run over replicas is its run on as many plain processes."""

import os

import pytest
import torch
import torch.distributed as dist

import seqpar
from tests.support import models, trainers
from tests.support.ranks import torchruns_variables


def _fit(replicas, folder):
    """Train for an epoch and validate, and then resume for another. With no `replicas`, seqpar is left out."""
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from torch.utils.data import DataLoader, DistributedSampler

    os.environ.update(torchruns_variables())
    seen = []

    class Model(lightning.LightningModule):
        mesh = None

        def __init__(self):
            super().__init__()
            self.transformer, self.data = models.HandWritten(), trainers.clips(6)

        def setup(self, stage):
            if replicas and self.mesh is None:
                self.mesh = seqpar.init(dp=replicas)
                seqpar.parallelize(self.transformer, self.mesh)

        def on_train_batch_start(self, batch, index):
            if replicas:
                self.mesh.sync_rng()

        def train_dataloader(self):
            shard = (self.mesh.dp, self.mesh.dp_rank) if replicas else ()
            return DataLoader(self.data, sampler=DistributedSampler(self.data, *shard))

        val_dataloader = train_dataloader

        def training_step(self, clean):
            seen.append((loss := trainers.flow_loss(self.transformer, clean)).item())
            return loss

        def validation_step(self, clean):
            self.log("error", self.transformer(clean)[0].square().mean(), sync_dist=True)

        def configure_optimizers(self):
            optimiser = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.5, steps)
            return [optimiser], [{"scheduler": schedule, "interval": "step"}]

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    for epochs in (1, 2):
        lightning.seed_everything(0 if not replicas or dist.get_rank() % 2 == 0 else 1, verbose=False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=dist.get_world_size(),
            strategy="ddp",
            plugins=[LightningEnvironment()],
            use_distributed_sampler=False,
            max_epochs=epochs,
            **quiet,
        )
        trainer.fit(Model(), ckpt_path=folder / "last.ckpt" if epochs == 2 else None)
        trainer.save_checkpoint(folder / "last.ckpt")
        seen += [trainer.global_step, trainer.callback_metrics["error"].item()]
    return seen


def test_two_replicas_through_a_validation_and_a_resume(on_own_ranks, tmp_path):
    expected = on_own_ranks(2, _fit, None, tmp_path / "plain")
    found = on_own_ranks(4, _fit, 2, tmp_path / "replicas")
    assert found == [pytest.approx(x, rel=1e-3) for x in expected for _ in range(2)] and expected[0][-2] == 6
