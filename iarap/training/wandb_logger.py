"""The Weights & Biases logger, which continues the same W&B run when a job is resumed."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image

from iarap.errors import InputError
from iarap.formats.attributes import quantize_colors
from iarap.formats.documents import read_document, write_json
from iarap.formats.shape_io import write_mesh
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh
from iarap.settings import Injected

STEP_METRIC_KEY = "trainer/global_step"  # the x-axis of the curves
RUN_RECORD_FILE_NAME = "wandb.json"  # holds the W&B run's project, entity, ID and last logged step
ONLINE_MODES = ("online", "run", "shared")  # the W&B modes that need a login
LOGIN_INSTRUCTIONS = "Run `wandb login`, set WANDB_API_KEY, or add logger.offline=true."


def _build_startup_error(error: Exception) -> InputError:
    reason = " ".join(str(error).split()).rstrip(".")
    return InputError(f"W&B failed to start ({reason}). {LOGIN_INSTRUCTIONS}")


def _read_previous_run(path: Path | None, destination: dict[str, str | None]) -> tuple[str | None, int]:
    """Return the ID and the last logged step of the W&B run that is recorded at `path`.

    The result is (None, -1) if there is no record, or if its project or entity differs from `destination`.
    """
    if not (path and path.exists()):
        return None, -1
    record = read_document(path, resolve_scalars=True)
    if not (isinstance(record, dict) and "id" in record and isinstance(record.get("step"), int)):
        raise InputError(
            f"{path}: invalid W&B run record: expected a mapping with an 'id' and an integer 'step'. "
            "Delete it to start a new W&B run."
        )
    if not destination.items() <= record.items():
        return None, -1
    return record["id"], record["step"]


class WandbRun(WandbLogger):
    """A logger that starts a separate W&B run. Lightning's logger would reuse the caller's active run.

    The job supplies `save_dir`, its run directory, and `config`, its serialized config.
    """

    def __init__(
        self,
        project: str = "iarap",
        entity: Annotated[str | None, "W&B user or team; null: your default entity"] = None,
        group: str | None = None,
        offline: Annotated[bool, "log only to the run directory, for a later `wandb sync`"] = False,
        save_dir: Injected[Path | None] = None,
        config: Injected[dict[str, Any] | None] = None,
    ) -> None:
        import wandb

        self.check_ready(offline)
        destination = {"project": project, "entity": entity}
        record_path = save_dir / RUN_RECORD_FILE_NAME if save_dir and config and config["run"] else None
        previous_id, self.resume_step = _read_previous_run(record_path, destination)
        try:
            run = wandb.init(
                id=previous_id,
                resume="allow" if previous_id else None,
                name=save_dir.name if save_dir and save_dir.name else None,
                dir=save_dir,
                project=project,
                entity=entity,
                group=group,
                job_type=config["job"] if config else None,
                config=config,
                mode="offline" if offline else None,
                reinit="create_new",
                settings=wandb.Settings(console="off"),  # otherwise W&B redirects the caller's output
            )
        except wandb.Error as error:
            raise _build_startup_error(error) from None
        for prefix in ("train", "loss", "error"):
            run.define_metric(f"{prefix}/*", step_metric=STEP_METRIC_KEY)
        super().__init__(experiment=run)
        self.run_record = destination | {"id": run.id}
        self.record_path = None if run.disabled else record_path
        self._write_run_record(self.resume_step)

    @staticmethod
    def check_ready(offline: bool = False, **_: Any) -> None:
        """Raise InputError if W&B is online without a login, since `wandb.init` would block on a prompt.

        With `offline`, the check is skipped.
        """
        import wandb

        if offline or wandb.run:
            return
        try:
            if wandb.setup().settings.mode not in ONLINE_MODES:
                return
            is_logged_in = wandb.login(prompt=False, verify=False)
        except (wandb.Error, ValueError) as error:
            raise _build_startup_error(error) from None
        if not is_logged_in:
            raise InputError(f"logger=wandb needs a login, but none was found. {LOGIN_INSTRUCTIONS}")

    def _write_run_record(self, step: int) -> None:
        if self.record_path:
            write_json(self.record_path, self.run_record | {"step": step})

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log `metrics`, unless `step` is already logged: a resumed job repeats some steps."""
        if step is not None and step <= self.resume_step:
            return
        super().log_metrics(metrics, step)
        if step is not None:
            self._write_run_record(step)

    def log_result(
        self, metrics: dict[str, float], image: Image.Image | None, mesh: Mesh | None, colors: Array | None
    ) -> None:
        """Log a job's final `metrics`, its `image`, and its `mesh` with RGB `colors` (V, 3) from 0 to 1."""
        import wandb

        values: dict[str, Any] = dict(metrics)
        if self.experiment.sweep_id:  # a W&B sweep's objective may be a key of metrics.json, with no prefix
            values |= {name.removeprefix("result/"): value for name, value in metrics.items()}
        with tempfile.TemporaryDirectory() as directory:
            if image:
                values["picture"] = wandb.Image(image)
            if mesh:
                mesh_path = Path(directory, "result.glb")
                uint8_colors = None if colors is None else quantize_colors(colors, 1)
                write_mesh(mesh.vertices, mesh.faces, mesh_path, uint8_colors)
                values["mesh"] = wandb.Object3D(str(mesh_path))
            self.experiment.log(values)

    def close(self, status: str) -> None:
        """Finish the W&B run. It is marked as failed if `status` is "failed"."""
        self.experiment.finish(exit_code=int(status == "failed"))
