"""Error and warning texts for the page. Their remedies name its controls, not command-line settings."""

from iarap.editor.edits import get_size_parameters
from iarap.editor.handle_set import HandleSetItem
from iarap.errors import IarapError, Remedy
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.handles.constraints import Constraint
from iarap.handles.hints import JointHint
from iarap.handles.writing import HandleFileEntry
from iarap.metrics.defects import Defect

# The page's replacement for a remedy that names a setting.
_PAGE_REMEDIES = {
    "steps": "Reduce the handle's motion, or enlarge its region.",
    "subdivide": "Enlarge the handle's region, or open a finer mesh.",
    "model": "Choose another Map.",
    "optimizer.lr": "Undo, or choose another Map.",
    "out": "",  # an output that cannot be written becomes a download
}


def _append_remedy(cause: str, remedy: Remedy | None) -> str:
    remedy_text = _PAGE_REMEDIES.get(remedy.setting or "", remedy.text) if remedy else ""
    return f"{cause} {remedy_text}".rstrip()


def format_error(error: IarapError) -> str:
    return _append_remedy(error.cause, error.remedy)


def format_defect(defect: Defect) -> str:
    suffix = " at the red ring" if defect.locations else ""
    return _append_remedy(f"{defect.description}{suffix}.", defect.remedy)


def format_binding_error(entry: HandleFileEntry) -> str:
    """Return the message for an edit after which `entry` cannot be bound to the shape."""
    if isinstance(entry, JointHint):
        return f"“{entry.name}” would lie outside the shape. Keep its center inside a limb."
    return f"“{entry.name}” would select nothing. Keep its region large enough to intersect the shape."


def format_overlap_error(first: Constraint, second: Constraint) -> str:
    """Return the message for constraints `first` and `second` that assign one point different targets.

    `first` and `second` may be the same constraint.
    """
    if first is second:
        return f"“{first.handle.name}” already contains that point."
    smaller, larger = sorted((first, second), key=lambda each: compute_bbox_diagonal(each.sources))
    cause = f"“{larger.handle.name}” and “{smaller.handle.name}” overlap, so they must have the same motion."
    for constraint in (larger, smaller):
        if get_size_parameters(HandleSetItem(constraint.handle, constraint)):
            return f"{cause} Select “{constraint.handle.name}” and lower its Size, or Delete one of them."
    return f"{cause} Delete one of them."
