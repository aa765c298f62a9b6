"""The public modules under a user's Trainer, and custom classes and Trainer arguments in a job."""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from support.shapes import BEND_HANDLES, FAST_OVERRIDES, make_bar, make_icosphere

import iarap

SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def build_trainer(**arguments):
    return Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )


def build_bend_data(**settings):
    """Return a `PatchDataModule` with `settings` for `BEND_HANDLES` on a transformed bar.

    The bar is scaled by 10 and centered at (100, 100, 100).
    """
    vertices, faces = make_bar()
    handles = [
        handle | {"select": {"box": 10 * np.array(handle["select"]["box"]) + 100}}
        for handle in BEND_HANDLES["handles"]
    ]
    return iarap.PatchDataModule((10 * vertices + 100, faces), handles, pool=600, **settings)


class LearningRateRecorder(Callback):
    def __init__(self):
        self.learning_rates = []

    def on_train_batch_start(self, trainer, *_):
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])


class TranslationMap(iarap.Map):
    """A map that translates points by `gain * offset`, and declares no `kind`."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.offset = torch.nn.Parameter(torch.zeros(3))

    def forward(self, points):
        return points + self.gain * self.offset


def compute_height_loss(network, batch, target_height=0.0):
    return (network(batch.patches.centres)[:, 1].mean() - target_height).square()


def get_process_rank(network, batch):
    """Return this process's DDP rank, as a loss term."""
    return torch.tensor(float(torch.distributed.get_rank()))


class TrainingCase(NamedTuple):
    build_module: Callable
    build_data: Callable
    inputs: tuple  # of the module's `forward`


TRAINING_CASES = {
    "deform": TrainingCase(iarap.DeformModule, build_bend_data, (100 + torch.randn(5, 3),)),
    "nfgp": TrainingCase(
        lambda: iarap.DeformModule(iarap.ResidualMap(layers=2), iarap.NfgpLoss()),
        partial(build_bend_data, density=1),
        (100 + torch.randn(5, 3),),
    ),
    "fit": TrainingCase(
        lambda: iarap.FitModule(iarap.NeuralField(width=16)),
        lambda: iarap.SdfDataModule(make_icosphere(2, 40), pool=2000, surface=64, near=64),
        (40 * torch.randn(5, 3),),
    ),
    "morph": TrainingCase(
        lambda: iarap.MorphModule(iarap.FlowMotion(2, width=16), iarap.LevelSetLoss(tracers=32)),
        lambda: iarap.SpacetimeDataModule(SQUARE, 2 * SQUARE + 9, resolution=32),
        (torch.randn(5, 2), 0.3),
    ),
}


def train_case(case, max_steps, resume_path=None):
    """Train `case` up to step `max_steps` of a 12-step schedule, and return the module and its Trainer."""
    torch.manual_seed(0)
    module = case.build_module()
    module.steps = 12
    data = case.build_data()
    data.epoch_steps = 5
    trainer = build_trainer(max_steps=max_steps)
    trainer.fit(module, data, ckpt_path=resume_path)
    return module, trainer


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_checkpoint_restores_module_and_resumes_exactly(name, tmp_path):
    case = TRAINING_CASES[name]
    checkpoint_path = tmp_path / "last.ckpt"
    module, trainer = train_case(case, max_steps=7)
    trainer.save_checkpoint(checkpoint_path)

    loaded = type(module).load_from_checkpoint(checkpoint_path, weights_only=True)
    assert torch.equal(loaded(*case.inputs), module(*case.inputs))
    assert module.placement != {}
    assert loaded.placement == module.placement
    assert type(loaded.loss) is type(module.loss)
    assert loaded.loss.settings == module.loss.settings

    uninterrupted, _ = train_case(case, max_steps=12)
    resumed, _ = train_case(case, max_steps=12, resume_path=checkpoint_path)
    assert torch.equal(uninterrupted(*case.inputs), resumed(*case.inputs))
    assert not torch.equal(uninterrupted(*case.inputs), module(*case.inputs))


def test_forward_uses_input_coordinates():
    module = iarap.DeformModule()
    data = build_bend_data()
    build_trainer(max_epochs=3).fit(module, data)
    with torch.no_grad():
        root, tip = module(torch.tensor([[90.0, 100, 100], [109.3, 100, 100]]))
    assert root.tolist() == pytest.approx([90, 100, 100], abs=0.03)
    assert tip.tolist() == pytest.approx([109.22, 100.45, 100], abs=0.1)
    assert data.hparams["pool"] == 600
    assert module.hparams["loss"]["settings"]["arap"] == 0.1


SHORT_SCHEDULE = iarap.Schedule("adam", lr=0.1, warmup=2, decay=0.5)


def test_schedule_spans_all_trainer_steps():
    recorder = LearningRateRecorder()
    trainer = build_trainer(max_epochs=2, callbacks=[recorder])
    trainer.fit(iarap.DeformModule(schedule=SHORT_SCHEDULE), build_bend_data(epoch_steps=4))
    assert recorder.learning_rates == pytest.approx([0.05, 0.1, 0.1, 0.1, 0.1, 0.075, 0.05, 0.025])


def test_custom_optimizer_learning_rate_stays_zero_after_schedule():
    recorder = LearningRateRecorder()
    module = iarap.DeformModule(schedule=SHORT_SCHEDULE, steps=4, optimizer=partial(torch.optim.SGD, lr=1e-3))
    build_trainer(max_steps=7, callbacks=[recorder]).fit(module, build_bend_data())
    assert recorder.learning_rates == pytest.approx([5e-4, 1e-3, 1e-3, 5e-4, 0, 0, 0])


def test_schedule_rejects_unbounded_run():
    with pytest.raises(iarap.InputError, match="finite, positive number of steps"):
        build_trainer(max_epochs=-1).fit(iarap.DeformModule(), build_bend_data())


def test_early_stopping_can_monitor_losses_and_errors():
    history = iarap.History()
    callbacks = [
        iarap.DistortionMonitor(),
        history,
        EarlyStopping("train/loss", min_delta=1e9, patience=2),
        EarlyStopping("train/angle_error", min_delta=1e9, patience=2),
    ]
    data_loader = build_bend_data(epoch_steps=3).train_dataloader()
    build_trainer(max_epochs=50, callbacks=callbacks).fit(iarap.DeformModule(), data_loader)
    assert [row["step"] for row in history.rows] == [3, 6, 9]
    assert history.rows[-1].keys() > {"loss", "arap", "moving", "volume_error", "handle_max"}


def test_map_without_kind_trains_but_cannot_be_stored(tmp_path):
    overrides = (
        f"model._target_={__name__}.TranslationMap",
        "model.gain=2",
        "loss.handle=0",
        f"+loss.height._target_={__name__}.compute_height_loss",
        "loss.height.target_height=0.4",
        "loss.height.weight=3",
        "rigid_start=false",
        "steps=150",
        "data.pool=600",
    )
    bar = make_bar()
    result = iarap.deform(bar, BEND_HANDLES, *overrides, run=tmp_path / "run")
    displacements = result.vertices - bar.vertices
    assert np.allclose(displacements[:, 1], 0.5, atol=0.02)  # 0.4 in normalized coordinates
    assert result.map.network.gain == 2
    assert "needs a `kind`" in result.notes[0]
    with pytest.raises(iarap.InputError, match="cannot be stored"):
        iarap.save(result.map, tmp_path / "map.safetensors")


@pytest.mark.slow
def test_logged_loss_is_averaged_over_ddp_ranks():
    overrides = (
        "model=mlp",
        "model.width=8",
        "data.pool=300",
        "steps=3",
        "trainer.accelerator=cpu",
        "trainer.devices=2",
        f"+loss.rank._target_={__name__}.get_process_rank",
    )
    history = iarap.deform(make_bar(), BEND_HANDLES, *overrides).history
    assert [row["rank"] for row in history] == [0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    "config_change", [{"loss": {"custom": {"_target_": "this.s"}}}, {"model": {"name": "../../x"}}]
)
def test_resume_imports_no_code_named_by_stored_config(config_change, tmp_path):
    iarap.deform(make_bar(), BEND_HANDLES, *FAST_OVERRIDES, run=tmp_path)
    config_path = tmp_path / "config.yaml"
    config = yaml.safe_load(config_path.read_text())
    config_path.write_text(yaml.safe_dump(config | config_change))
    with pytest.raises(iarap.InputError, match="imports no code"):
        iarap.deform(make_bar(), BEND_HANDLES, run=tmp_path, resume=True)
    assert "this" not in sys.modules


def test_job_passes_callbacks_and_logger_to_trainer(tmp_path):
    overrides = (
        "callbacks=early_stopping",
        "callbacks.early_stopping.min_delta=1e9",
        "trainer.measure_every=4",
        "logger=tensorboard",
        "data.pool=600",
    )
    result = iarap.deform(make_bar(), BEND_HANDLES, *overrides, run=tmp_path)
    assert result.history[-1]["step"] == 16
    assert list(tmp_path.glob("tensorboard/events.*"))


def test_job_rejects_learning_rate_monitor_without_logger():
    with pytest.raises(iarap.InputError, match=r"LearningRateMonitor.*no logger"):
        iarap.deform(make_bar(), BEND_HANDLES, *FAST_OVERRIDES, "callbacks=learning_rate")


@pytest.mark.parametrize(
    "override", ["+trainer.precision=64", "trainer.precision=bf16-mixed", "trainer.accumulate_grad_batches=2"]
)
@pytest.mark.slow
def test_job_converges_with_extra_trainer_argument(override):
    common_overrides = ("steps=150", "data.pool=1000")
    result = iarap.deform(make_bar(), BEND_HANDLES, *common_overrides, override)
    assert result.metrics["handle_mean"] < 0.005
    assert result.metrics["strain"] < 4
    default_result = iarap.deform(make_bar(), BEND_HANDLES, *common_overrides)
    assert not np.array_equal(result.vertices, default_result.vertices)


def test_overrides_apply_to_fit_and_animation_stages():
    fit_overrides = ("fit_first=true", "fit.steps=3", "fit.model.width=8", "fit.data.pool=500")
    animation_overrides = ("animation.steps=2", "animation.model.width=6")
    overrides = (*FAST_OVERRIDES, *fit_overrides, *animation_overrides, "trainer.precision=64")
    loss_calls = []

    def record_loss_call(module, arguments):
        if isinstance(module, iarap.Loss):
            network, batch, _, total_steps = arguments
            width = len(next(network.parameters()))
            loss_calls.append((type(module).__name__, width, total_steps, batch.patches.vertices.dtype))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_loss_call):
        iarap.deform(make_bar(), BEND_HANDLES, *overrides, frames=2)
    distinct_calls = list(dict.fromkeys(loss_calls))
    assert distinct_calls == [
        ("SdfLoss", 8, 3, torch.float64),
        ("ArapLoss", 64, 20, torch.float64),
        ("InterpolationLoss", 6, 2, torch.float64),
    ]
