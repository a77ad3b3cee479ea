"""Training under Lightning, Hugging Face's Trainer and Accelerate, and averaging weights."""

import accelerate
import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.data import DataLoader

import bnorm.torch as bt
from ecosystem.test_comparison import assert_agree, batches, count_kernels, network, train
from support import blocks


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), network()
        blocks.randomized(self)

    def forward(self, x):
        return self.body(torch.relu(self.norm(self.conv(x))))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.01)


def fit(model, *callbacks):
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="64-true",
        max_epochs=3,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    data = DataLoader(batches(), batch_size=None)
    trainer.fit(model, data, data)
    return model.state_dict(), trainer.callback_metrics


def statistics(norm):
    return norm.running_mean.clone(), norm.running_var.clone()


def test_lightning_fits():
    assert_agree(fit, Classifier())


def test_a_lightning_modules_own_forward_is_fused():
    model = bt.convert(Classifier())
    assert bt.report(model)[0] == ("norm", "fused", "pointwise convolution conv + norm + relu")
    assert not blocks.operators(lambda: model(batches()[0][0]))["relu"]


def test_lightning_averages_weights():
    assert_agree(lambda model: fit(model, StochasticWeightAveraging(0.01, 1)), Classifier())


def test_a_frozen_norm_keeps_its_statistics_under_lightnings_averaging():
    model = bt.convert(Classifier())
    before = statistics(bt.freeze(model.norm))
    fit(model, StochasticWeightAveraging(0.01, 1))
    assert_close(statistics(model.norm), before, rtol=0, atol=0)
    assert model.body.bn1.num_batches_tracked == len(batches()), "the others start anew"


@pytest.mark.parametrize("use_buffers", [False, True])
def test_pytorch_averages_weights(use_buffers):
    def average(model):
        averaged = swa_utils.AveragedModel(model, use_buffers=use_buffers)
        for _ in range(2):
            train(model)
            averaged.update_parameters(model)
        before = averaged.eval()(batches()[0][0])
        swa_utils.update_bn(batches(), averaged)
        return before, averaged.state_dict(), model.state_dict()

    assert_agree(average)


def test_the_averaged_copy_runs_on_the_kernels():
    averaged = swa_utils.AveragedModel(bt.convert(network()))
    assert count_kernels(lambda: averaged(batches()[0][0]))[1] == 8


def test_a_frozen_norm_keeps_its_statistics_under_update_bn():
    model = bt.convert(network())
    before = statistics(bt.freeze(model.bn1))
    swa_utils.update_bn(batches(), model)
    assert_close(statistics(model.bn1), before, rtol=0, atol=0)
    assert model.layers[0].bn1.num_batches_tracked == len(batches())


def test_hugging_faces_trainer(tmp_path):
    def train_and_evaluate(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=4,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        x, labels = map(torch.cat, zip(*batches(), strict=True))
        data = [{"pixel_values": x[i], "labels": labels[i]} for i in range(len(x))]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        saved = type(model).from_pretrained(tmp_path / "checkpoint-2", dtype=torch.float64)
        return trainer.predict(data).predictions, model.state_dict(), saved.state_dict()

    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [2]}
    config = transformers.ResNetConfig(num_channels=4, num_labels=5, **sizes)
    model = blocks.randomized(transformers.ResNetForImageClassification(config))
    assert_agree(train_and_evaluate, model)


def test_accelerate_accumulates_saves_and_restores(tmp_path):
    def train_and_restore(model):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        for x, labels in batches(4):
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), labels))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        model.bn1.reset_parameters()
        accelerator.load_state(tmp_path)
        return model.state_dict(), model.eval()(x)

    assert_agree(train_and_restore)


def test_accelerate_offloads_to_disk(tmp_path):
    """Its hooks replace each `forward`, and leave meta tensors in the norms between calls."""

    def offload(model):
        accelerate.disk_offload(model.eval(), tmp_path, torch.device("cpu"), offload_buffers=True)
        assert model.bn1.running_mean.is_meta
        return [model(x) for x, _ in batches()]

    assert_agree(offload)
