"""The morph job, which runs the level-set method, a baseline, or the morph between matched meshes."""

from typing import Any

import numpy as np
import torch

from iarap.config.schema import MorphConfig, MorphStudySettings
from iarap.datamodules import SamplerDataModule
from iarap.errors import InputError
from iarap.formats.shape_io import check_clip_output
from iarap.geometry.mesh.core import Mesh
from iarap.jobs.fit import fit_field
from iarap.jobs.job import Job
from iarap.jobs.training import run_training_stage
from iarap.models.maps.paths import PathNetwork
from iarap.morphing.diagnostics import DIAGNOSTICS_FILE, compute_morph_diagnostics
from iarap.morphing.inputs import (
    ShapePair,
    load_boundary_mesh,
    load_landmarks,
    load_morph_solids,
    rotate_solid,
    simulate_noisy_scan,
)
from iarap.morphing.matched import MatchedMorph, build_matched_sampler, load_matched_meshes
from iarap.morphing.metrics import compute_morph_metrics, compute_volume_metrics
from iarap.morphing.module import CpuBudget, MorphModule
from iarap.morphing.plots import compose_frame_overview
from iarap.morphing.result import (
    CLIP_UNSUPPORTED_MESSAGE,
    MatchedMorphResult,
    MorphResult,
    check_morph_output_directory,
)
from iarap.morphing.samplers import SpacetimeSampler
from iarap.runs.recorder import ResultMedia
from iarap.runtime.determinism import reserve_generator
from iarap.shapes.loading import load_shape
from iarap.training.modules import StepModule

MAX_VOLUME_DRIFT_PERCENT = 5.0  # a larger raw_volume_drift adds a note
STAGE_TITLE = "Morphing"


def _list_frame_times(config: MorphConfig) -> list[float]:
    return np.linspace(0, 1, config.frames).tolist()


def _morph_matched_meshes(job: Job[MorphConfig], shape: Any, target: Any) -> MatchedMorphResult:
    """Train the vertex paths between `shape` and `target`, which must be two poses of one mesh."""
    config = job.config
    matched_shapes = load_matched_meshes(shape, target)
    if not matched_shapes:
        raise InputError("model=matched requires two meshes with the same faces. Use model=morph.")
    source_shape, target_shape = matched_shapes
    source_shape.require_surface()
    job.set_input_digest([*source_shape.fingerprint, *target_shape.fingerprint])
    if job.clip_path:
        check_clip_output(job.clip_path, [*source_shape.paths, *target_shape.paths])
    job.start_recording()

    with reserve_generator(config.seed):
        morph = MatchedMorph.from_meshes(
            config.model(), source_shape.mesh, target_shape.mesh.vertices, config.morph.correct
        )
    data = SamplerDataModule(build_matched_sampler(morph, config.seed), config.trainer.measure_every)
    module = config.build_module(StepModule, morph.paths, config.seed)
    run_training_stage(job, config, STAGE_TITLE, module, data)

    morph.to(job.device)
    frames = [morph.extract_frame(time) for time in _list_frame_times(config)]
    metrics: dict[str, Any] = {"end_error": 0.0}
    if morph.volumes:
        metrics |= compute_volume_metrics(morph, frames)
    return MatchedMorphResult(
        metrics=metrics, morph=morph, frames=frames, view=config.view, shape=source_shape
    )


def _check_morph_settings(config: MorphConfig, motion: Any, loss: Any, landmark_count: int) -> None:
    """Raise InputError if the settings in `config` conflict with the model or the landmarks."""
    study = config.study
    if loss:
        loss.check_compatibility(motion, config.data)
    if landmark_count and not hasattr(loss, "landmarks"):
        raise InputError(
            f"model={config.model.name} does not support landmarks. "
            "Omit them, or use model=morph or model=insd."
        )
    if landmark_count and study.turn:
        raise InputError(
            f"study.turn={study.turn:g} would rotate the second shape but not its landmarks. "
            "Omit study.turn or the landmarks."
        )
    if (study.landmarks or 0) > landmark_count:
        raise InputError(
            f"study.landmarks is {study.landmarks}, but the number of landmarks is {landmark_count}. "
            "Decrease it, or give more with landmarks=FILE."
        )
    if study.seconds and not loss:
        raise InputError(
            f"study.seconds limits the training time, but model={config.model.name} is not trained. "
            "Omit study.seconds."
        )
    if study.noise and motion.dimensions == 2:
        raise InputError(f"study.noise must be 0 for 2D shapes, got {study.noise:g}.")


def _fit_noisy_scans(job: Job[MorphConfig], solids: list[Mesh]) -> list[Mesh]:
    """Replace each solid by the zero set of an SDF fitted to a noisy scan of it (supplement, section 3)."""
    config = job.config
    rng = np.random.default_rng(config.seed)
    scans = [load_shape(simulate_noisy_scan(solid, config.study.noise, rng)) for solid in solids]
    return [load_boundary_mesh(fit_field(job, config.fit, scan), job.recorder.notes) for scan in scans]


def _train_motion(job: Job[MorphConfig], motion: Any, pair: ShapePair) -> None:
    config = job.config
    sampler = SpacetimeSampler(pair, config.data, config.seed)
    callbacks = [CpuBudget(config.study.seconds)] if config.study.seconds else []
    module = config.build_module(MorphModule, motion, config.seed)
    data = SamplerDataModule(sampler, config.trainer.measure_every)
    run_training_stage(job, config, STAGE_TITLE, module, data, callbacks=callbacks)


def _morph_solids(job: Job[MorphConfig], shape: Any, target: Any, landmarks: Any) -> MorphResult:
    """Morph the solid `shape` into `target` with the level-set method or one of its baselines."""
    config = job.config
    if job.clip_path:
        raise InputError(CLIP_UNSUPPORTED_MESSAGE)
    solids = load_morph_solids(shape, target, job.recorder.notes)
    landmark_pairs = load_landmarks(config.landmarks if landmarks is None else landmarks, solids)
    if config.study.turn:
        solids[1] = rotate_solid(solids[1], config.study.turn)
    job.set_input_digest([*solids[0], *solids[1], landmark_pairs])
    with reserve_generator(config.seed):
        motion = config.model(solids[0].vertices.shape[1])
        loss = config.loss and config.loss()
    _check_morph_settings(config, motion, loss, landmark_count=landmark_pairs.shape[1])
    job.start_recording()

    with torch.inference_mode(False):
        if config.study.noise:
            solids = _fit_noisy_scans(job, solids)
        training_landmarks = landmark_pairs[:, : config.study.landmarks]
        pair = ShapePair(solids, training_landmarks, config.align, config.morph.resolution)
        if loss:
            _train_motion(job, motion, pair)
        else:
            motion.fit_to_endpoints(pair.endpoints, config.steps, np.random.default_rng(config.seed))
        morph = pair.morph(motion, config.morph.detail, config.morph.correct).eval().to(job.device)
        frames = morph.extract_frames(_list_frame_times(config))
        metrics = compute_morph_metrics(morph, frames, landmark_pairs)
    raw_drift = metrics["raw_volume_drift"]
    if config.morph.correct and raw_drift > MAX_VOLUME_DRIFT_PERCENT:
        job.recorder.notes.append(
            f"The volume drifts by {raw_drift:.1f}% without the offset, so parts may vanish between the "
            "ends. Increase steps, or align the shapes."
        )
    return MorphResult(metrics=metrics, morph=morph, frames=frames, view=config.view)


def _save_result(job: Job[MorphConfig], result: MorphResult) -> None:
    """Write `result` to the run directory, the output directory and the clip, and record it."""
    recorder = job.recorder
    if recorder.directory:
        recorder.add_output(result.write_outputs(recorder.directory.path))
        diagnostics = compute_morph_diagnostics(result, job.config.loss and job.config.loss())
        diagnostics.save_npz(recorder.directory.path / DIAGNOSTICS_FILE)
    job.save_output(result)
    if job.clip_path:
        recorder.add_output(result.save_clip(job.clip_path))
    middle_mesh = result.meshes[len(result.frames) // 2]
    logged_mesh = middle_mesh if result.morph.dimensions == 3 and len(middle_mesh.faces) else None
    image = compose_frame_overview(result.frames, result.frame_images) if recorder.needs_media else None
    job.record_result(result, ResultMedia(image, logged_mesh))


def run_morph_job(job: Job[MorphConfig], shape: Any, target: Any, landmarks: Any = None) -> MorphResult:
    """Morph `shape` into `target`, and write the outputs that the config of `job` names.

    Args:
        job: The job, with its config and its recorder.
        shape: The shape at t = 0.
        target: The shape at t = 1.
        landmarks: A path or an array of corresponding points. By default, the `landmarks` setting.

    Returns:
        The result, with its morph on the CPU.
    """
    config = job.config
    run_directory = job.recorder.directory
    if job.output_path and run_directory and job.output_path.resolve() == run_directory.path.resolve():
        config.out = None  # the run directory already receives every output
    if job.output_path:
        check_morph_output_directory(job.output_path)
    if config.model.target is not PathNetwork:
        result = _morph_solids(job, shape, target, landmarks)
    elif landmarks is not None or config.landmarks or config.align or config.study != MorphStudySettings():
        raise InputError("model=matched does not support landmarks, align or study.*. Use model=morph.")
    else:
        result = _morph_matched_meshes(job, shape, target)
    _save_result(job, result)
    result.morph.cpu()
    return result
