"""The display labels of metrics, settings, methods and loss terms."""

from typing import Any

# The order is that of the table columns. For every metric, a lower value is better.
METRIC_LABELS = {
    "volume": "Volume error (%)",
    "area": "Area error (%)",
    "edge": "Edge error (%)",
    "angle": "Angle error (deg)",
    "strain": "Strain (%)",
    "stretch_max": "Worst stretch (times)",
    "handle_mean": "Mean handle error",
    "handle_max": "Largest handle error",
    "field_volume": "Field's volume error (%)",
    "field_area": "Field's area error (%)",
    "surface_mean": "Mean surface error",
    "surface_max": "Largest surface error",
    "wrong_side": "On the wrong side (% of volume)",
    "patch_error_mean": "Mean patch error",
    "patch_error_max": "Largest patch error",
    "off_level": "Off the level set (%)",
    "cubes_error_mean": "Mean marching-cubes error",
    "cubes_error_max": "Largest marching-cubes error",
    "volume_drift": "Volume drift (%)",
    "raw_volume_drift": "Drift without offset (%)",
    "end_error": "End error (% of diagonal)",
    "landmark_error": "Landmark error (% of diagonal)",
    "eikonal_error": "Eikonal error",
    "seconds": "Time (s)",
    "peak_gb": "Peak memory (GB)",
    "peak_gpu_gb": "Peak GPU memory (GB)",
}
METHOD_LABELS = {
    "graph": "Deformation graph",
    "mlp": "Implicit-ARAP (MLP)",
    "invertible": "Implicit-ARAP (invertible)",
    "nfgp": "NFGP",
    "arap": "ARAP",
    "elastic": "Elastic",
    "sr_arap": "SR-ARAP",
    "sdf": "Neural SDF",
    "patches": "Patches",
    "morph": "Volume-preserving morph",
    "no_level_set": "No level-set term",
    "explicit_flow": "Explicit flow",
    "nise": "NISE",
    "insd": "INSD",
    "lipmlp": "LipMLP",
    "transport": "Optimal transport",
    "eisenberger": "Eisenberger et al.",
}
SETTING_LABELS = {
    "model.name": "Method",
    "preset_name": "Preset",
    "data.radius": "Patch radius",
    "data.density": "Patch density",
    "data.distribution": "Patch distribution",
    "data.projections": "Projection steps",
    "data.resolution": "Grid resolution",
    "data.surface": "Samples on the surface",
    "data.near": "Samples near the surface",
    "data.far": "Samples anywhere",
    "data.levels": "Further levels",
    "data.pool": "Pool size",
    "model.width": "Network width",
    "model.depth": "Network depth",
    "model.octaves": "Fourier octaves",
    "optimizer.lr": "Learning rate",
    "optimizer.name": "Optimiser",
    "subdivide": "Subdivisions",
    "study.noise": "Noise (%)",
    "study.turn": "Turn (deg)",
    "study.seconds": "Training time (s)",
    "loss.arap": "ARAP weight",
    "loss.level_set": "Level-set weight",
}
SETTING_LABELS |= {
    f"loss.{name}": f"{name.capitalize()} weight"
    for name in ("handle", "area", "volume", "normal", "eikonal", "flux", "stretching", "stretch", "bend")
}
# By setting key, the labels of its values.
VALUE_LABELS = {
    "model.name": METHOD_LABELS,
    "optimizer.name": {"soap": "SOAP", "adam": "Adam"},
    "data.distribution": {"normal_radius": "normal radius"},
    "data.discretisation": {"marching_cubes": "marching cubes"},
}
# The labels of history columns.
TERM_LABELS = {
    "loss": "Total loss",
    "lr": "Learning rate",
    "change": "Motion per iteration",
    "arap": "ARAP term",
    "moving": "Moving handles term",
    "pinned": "Pinned handles term",
    "level_set": "Level-set term",
}


def _format_identifier(name: str) -> str:
    """Convert the dotted snake_case identifier `name` to space-separated words in sentence case."""
    text = " ".join(name.replace(".", " ").replace("_", " ").split())
    return text[:1].upper() + text[1:]


def format_setting_label(key: str) -> str:
    """Return the display label of the setting `key`. A key without a predefined label is split into words."""
    return SETTING_LABELS.get(key) or _format_identifier(key.removeprefix("data.").removeprefix("study."))


def format_value_label(key: str, value: Any) -> str:
    """Return the single-line label of a `value` of the setting `key`, or "" if `value` is None."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(format_value_label(key, item) for item in value) or "none"
    if isinstance(value, float):
        return f"{value:.10g}"
    return VALUE_LABELS.get(key, {}).get(str(value)) or " ".join(str(value).split())


def format_term_label(name: str) -> str:
    """Return the label of the history column `name`, formatted as a loss term if none is predefined."""
    return TERM_LABELS.get(name) or f"{_format_identifier(name)} term"


def decapitalize_label(label: str) -> str:
    """Lowercase the first letter of `label`, unless it starts with an uppercase abbreviation."""
    return label if label[:2].isupper() else label[:1].lower() + label[1:]


def format_number(value: float) -> str:
    """Format `value` with 3 significant digits, or as an integer if its magnitude is from 1e3 to 1e7."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
