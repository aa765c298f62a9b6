"""The typed config of each job. A section that a model does not use is None."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import hydra

from iarap.errors import InputError
from iarap.models.fields.base import DEFAULT_RESOLUTION, Resolution
from iarap.models.fields.neural import NeuralField
from iarap.models.maps.paths import PathNetwork
from iarap.morphing.endpoints import MorphResolution
from iarap.morphing.samplers import SpacetimeSettings
from iarap.rendering.cameras import View
from iarap.runtime.determinism import reserve_generator
from iarap.settings import Count, Injected, LengthRange, Range, StepCount, get_settings
from iarap.training.interpolation import InterpolationLoss
from iarap.training.losses.base import CustomLossTerm
from iarap.training.losses.sdf import SdfLoss
from iarap.training.optimizers import MORPH_SCHEDULE, SDF_SCHEDULE, Schedule
from iarap.training.samplers.patches import SDF_SAMPLING_SETTINGS, PatchSettings
from iarap.training.settings import TrainerSettings

DEFAULT_TASK_SHAPES = ("rest.ply", "field.pt", "field.safetensors")
FRAME_COUNT_RANGE = Range(2, 1000)


def is_component(value: Any) -> bool:
    """Return whether `value` is a section that names a class or a function with `_target_`."""
    return isinstance(value, Mapping) and "_target_" in value


def _instantiate_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_instantiate_value(item) for item in value]
    if not is_component(value):
        return value
    # Hydra warns if it has no allowlist of targets, but a user's classes are not known in advance.
    # It still rejects targets such as `eval`.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"hydra\.utils\.instantiate\(\) resolved", UserWarning)
        return hydra.utils.instantiate(value, _convert_="all")


def instantiate_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with each value or list item that has a `_target_` instantiated."""
    return {name: _instantiate_value(value) for name, value in arguments.items()}


@dataclass(frozen=True)
class Component:
    """A config section that names a class or a function. Calling it calls `target` with `arguments`.

    Attributes:
        target: The class or function that `_target_` names.
        arguments: The keyword arguments of `target`.
        extra_values: The section's other keys: a model's `name`, a term's `weight`, a loss's custom terms,
            and a `_target_` from outside iarap. A built-in `_target_` is omitted, so that stored runs stay
            valid when the class moves to another module.
    """

    target: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    extra_values: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.extra_values["name"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **(kwargs | instantiate_arguments(self.arguments)))


@dataclass(frozen=True)
class OptimizerSettings(Schedule):
    """The `optimizer` section. If it has a `_target_`, `custom` holds that class and its arguments."""

    custom: Injected[Component | None] = None

    @property
    def schedule(self) -> Schedule:
        return Schedule(**{name: getattr(self, name) for name in get_settings(Schedule)})

    def build_optimizer(self, parameters: Any) -> Any:
        """Return an optimizer for `parameters`: `custom` if it is set, and otherwise the built-in one."""
        if not self.custom:
            return super().build_optimizer(parameters)
        arguments: dict[str, Any] = {"lr": self.lr}
        if "betas" in get_settings(self.custom.target):
            arguments["betas"] = tuple(self.betas)
        return self.custom(parameters, **arguments)


@dataclass(kw_only=True)
class TrainingSection:
    """The settings of one run of the Trainer."""

    steps: Annotated[StepCount, "number of training steps, or maximum number of solver iterations"] = 1000
    model: Component = Component()
    loss: Component = Component()
    optimizer: OptimizerSettings = OptimizerSettings()

    def build_module[M](self, module_class: Callable[..., M], network: Any, seed: int) -> M:
        """Return a LightningModule of `module_class` that trains `network` with this section's settings."""
        with reserve_generator(seed):
            return module_class(
                network,
                self.loss(),
                self.optimizer.schedule,
                optimizer=self.optimizer.build_optimizer,
                terms=self.build_loss_terms(),
            )

    def build_loss_terms(self) -> dict[str, Callable[..., Any]]:
        """Return the custom loss terms by name.

        The `_target_` of a term is a class to instantiate, or a function of the network and the batch.
        """
        terms: dict[str, Callable[..., Any]] = {}
        for name, component in self.loss.extra_values.items():
            if isinstance(component, Component):
                function = component() if isinstance(component.target, type) else partial(component)
                terms[name] = CustomLossTerm(function, component.extra_values.get("weight", 1.0))
        return terms


@dataclass(kw_only=True)
class FittingSection(TrainingSection):
    """The settings for fitting a neural SDF."""

    steps: Annotated[StepCount, "number of SDF training steps"] = 640
    model: Component = Component(NeuralField)
    loss: Component = Component(SdfLoss)
    optimizer: OptimizerSettings = OptimizerSettings(**vars(SDF_SCHEDULE))
    data: PatchSettings = SDF_SAMPLING_SETTINGS


@dataclass(kw_only=True)
class AnimationSection(TrainingSection):
    """The settings for training the paths from rest to the pose."""

    steps: Annotated[StepCount, "number of training steps of the path network"] = 400
    model: Component = Component(PathNetwork)
    loss: Component = Component(InterpolationLoss)
    frames: Annotated[
        int | None, FRAME_COUNT_RANGE, "number of frames, including rest and pose; null: no animation"
    ] = None


@dataclass(kw_only=True)
class Config(TrainingSection):
    """The settings that all jobs have.

    Attributes:
        job: The name of the job, as in the config `job/NAME`.
        job_function_name: The import path of the function that runs the job.
        required_input_keys: The settings whose values are passed to that function, in order.
        preset_name: The selected option of the `preset` group.
        inputs: The digest of the inputs' content, once the job has read them.
        errors: An error for each invalid setting.
    """

    job: ClassVar[str]
    job_function_name: ClassVar[str]
    required_input_keys: ClassVar[tuple[str, ...]] = ("shape",)

    shape: Annotated[str | None, "path of the input mesh, point cloud or field"] = None
    handles: Annotated[str | None, "path of the handle file"] = None
    target: Annotated[str | None, "path of the target shape of a morph"] = None
    landmarks: Annotated[str | None, "path of a morph's landmark file, with a point pair on each line"] = None
    tasks: Annotated[str | None, "directory of tasks, used instead of shape and handles"] = None
    task: Annotated[str | None, "name of a task in the task directory, as SHAPE/HANDLES"] = None
    task_shapes: Annotated[
        Sequence[str], LengthRange(1, 8), "file names of a task's shape, in order of preference"
    ] = DEFAULT_TASK_SHAPES
    out: Annotated[str | None, "output path; null: inside the run directory"] = None
    clip: Annotated[str | None, "glTF output path for the animation of a pose or a morph"] = None
    run: Annotated[str | None, "run directory; null: a new directory under runs/"] = None
    resume: Annotated[bool, "resume an interrupted run"] = False
    reuse: Annotated[Literal["same_code", "any_code"], "which earlier runs a sweep reuses"] = "same_code"
    name: Annotated[str | None, "name of a sweep's directory under runs/, and of its W&B group"] = None
    seed: Annotated[int, Range(0, 2**32 - 1), "seed of all random number generators"] = 0
    trainer: TrainerSettings = TrainerSettings()
    view: View = View()
    logger: Component = Component()
    callbacks: dict[str, Component] = field(default_factory=dict)
    preset_name: Injected[str] = "default"
    inputs: Injected[str | None] = None
    errors: Injected[list[InputError]] = field(default_factory=list)

    def raise_if_invalid(self) -> None:
        """Raise the first of `errors`, unless it is empty."""
        if self.errors:
            raise self.errors[0]

    def build_trainer_settings(self) -> TrainerSettings:
        """Return the `trainer` section, with each Trainer argument that has a `_target_` instantiated."""
        return replace(self.trainer, extra=instantiate_arguments(self.trainer.extra))


@dataclass(kw_only=True)
class FitConfig(FittingSection, Config):
    """The settings of `iarap fit`."""

    job = "fit"
    job_function_name = "iarap.jobs.fit.run_fit_job"


@dataclass(kw_only=True)
class PatchStudyConfig(Config):
    """The settings of `model=patches`."""

    job = "patches"
    job_function_name = "iarap.jobs.patches.run_patch_study_job"

    data: PatchSettings = PatchSettings()
    match_cubes: Annotated[
        bool, "derive the patch radius and count from marching cubes at data.resolution"
    ] = True


@dataclass(kw_only=True)
class DeformConfig(Config):
    """The settings of `iarap deform`."""

    job = "deform"
    job_function_name = "iarap.jobs.deform.run_deform_job"
    required_input_keys = ("shape", "handles")

    data: PatchSettings = PatchSettings()
    rigid_start: Annotated[bool, "initialize with the rigid motion that best fits the handles"] = True
    fit_first: Annotated[bool, "sample patches from a neural SDF, fitted with the fit.* settings"] = False
    resolution: Annotated[Resolution, "grid resolution for extracting the mesh of a deformed field"] = (
        DEFAULT_RESOLUTION
    )
    subdivide: Annotated[int, Range(0, 5), "number of 1-to-4 triangle subdivisions of the input mesh"] = 0
    animation: AnimationSection = field(default_factory=AnimationSection)
    fit: FittingSection = field(default_factory=FittingSection)

    @property
    def is_animated(self) -> bool:
        return bool(self.animation.frames or self.clip)


@dataclass(frozen=True)
class MorphOutputSettings:
    """The `morph` section, which controls how frames are extracted."""

    resolution: Annotated[
        MorphResolution, "grid samples along the domain's longest axis; null: derived from the shapes"
    ] = None
    detail: Annotated[bool, "advect the network's residual at each endpoint along the flow"] = False
    correct: Annotated[bool, "offset each frame's level set to match the target volume"] = False


@dataclass(frozen=True)
class MorphStudySettings:
    """The `study` section, for the experiments of the morphing supplement."""

    turn: Annotated[float, Range(-360, 360), "rotation of the target shape about x, in degrees"] = 0.0
    noise: Annotated[float, Range(0, 20), "noise of simulated scans that replace the shapes, in percent"] = (
        0.0
    )
    landmarks: Annotated[Count | None, "number of leading landmarks to train on; all are evaluated"] = None
    seconds: Annotated[float | None, Range(0.01, 1e9), "CPU time limit of training; steps still applies"] = (
        None
    )


@dataclass(kw_only=True)
class MorphConfig(Config):
    """The settings of `iarap morph`."""

    job = "morph"
    job_function_name = "iarap.jobs.morph.run_morph_job"
    required_input_keys = ("shape", "target")

    optimizer: OptimizerSettings = OptimizerSettings(**vars(MORPH_SCHEDULE))
    data: SpacetimeSettings = SpacetimeSettings()
    align: Annotated[bool, "align the principal axes first, and interpolate that rotation over time"] = False
    frames: Annotated[int, FRAME_COUNT_RANGE, "number of frames, including both endpoints"] = 13
    morph: MorphOutputSettings = MorphOutputSettings()
    study: MorphStudySettings = MorphStudySettings()
    fit: FittingSection = field(default_factory=FittingSection)


JOB_CONFIG_CLASSES = {
    config_class.job: config_class
    for config_class in (DeformConfig, FitConfig, MorphConfig, PatchStudyConfig)
}
