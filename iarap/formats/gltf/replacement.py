"""Replacing the values of an accessor without affecting other users of that accessor or of its bytes."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from iarap.formats.gltf.asset import (
    COMPONENT_TYPE_FLOAT,
    GltfAsset,
    compute_accessor_bounds,
    is_stored_accessor,
)
from iarap.formats.gltf.validation import (
    UNRESOLVED_INDEX,
    JsonObject,
    Schema,
    build_index_schema,
    validate_document,
)

_FLOAT_BYTES = 4
_VECTOR_TYPES = ("VEC2", "VEC3", "VEC4")
_STORAGE_MEMBERS = ("byteOffset", "normalized", "sparse")  # do not apply to appended float data


def _build_channels_schema(animation: JsonObject, document: JsonObject) -> Schema:
    sampler_index = build_index_schema("samplers", len(animation.get("samplers", [])))
    return {"channels": [{"sampler": sampler_index}]}


_ATTRIBUTES_SCHEMA: Schema = {"*": UNRESOLVED_INDEX}
_ACCESSOR_USES_SCHEMA: Schema = {
    "meshes": [{"primitives": [{"attributes": _ATTRIBUTES_SCHEMA, "targets?": [_ATTRIBUTES_SCHEMA]}]}],
    "animations?": [({"samplers?": [{"output": UNRESOLVED_INDEX}]}, _build_channels_schema)],
}


def _iterate_accessor_uses(document: JsonObject) -> Iterator[int]:
    """Yield the accessor index of each vertex or morph attribute and animation channel in `document`."""
    for mesh in document["meshes"]:
        for primitive in mesh["primitives"]:
            for attributes in [primitive["attributes"], *primitive.get("targets", [])]:
                yield from attributes.values()
    for animation in document.get("animations", []):
        for channel in animation["channels"]:
            yield animation["samplers"][channel["sampler"]]["output"]


def _is_stored_as_float_vectors(accessor: JsonObject) -> bool:
    return (
        is_stored_accessor(accessor)
        and accessor["type"] in _VECTOR_TYPES
        and accessor["componentType"] == COMPONENT_TYPE_FLOAT
    )


def _find_aliased_accessors(asset: GltfAsset) -> set[int]:
    """Return the indices of the float vector accessors of `asset` whose bytes overlap.

    These accessors must not be overwritten in place.
    """
    # These buffers count the accessors of each float in the float's first byte, saturating at 2.
    count_buffers = [np.zeros(len(buffer) + _FLOAT_BYTES - 1, np.uint8) for buffer in asset.buffers]
    counts_by_accessor = {
        index: asset.get_accessor_view(index, count_buffers).view((np.uint8, _FLOAT_BYTES))[..., 0]
        for index, accessor in enumerate(asset.document["accessors"])
        if _is_stored_as_float_vectors(accessor)
    }
    for counts in counts_by_accessor.values():
        counts += counts < 2
    return {index for index, counts in counts_by_accessor.items() if (counts > 1).any()}


class AccessorReplacer:
    """Replaces accessor values in `asset`: in place if they have no other references, else by appending."""

    def __init__(self, asset: GltfAsset) -> None:
        validate_document(asset.document, _ACCESSOR_USES_SCHEMA)
        self.asset = asset
        self.reference_counts = Counter(_iterate_accessor_uses(asset.document))
        self.aliased_accessors = _find_aliased_accessors(asset)

    def replace_values(
        self, index: int, values: np.ndarray, use_count: int = 1, *, attribute_name: str = ""
    ) -> int:
        """Store `values` for `use_count` of the references to accessor `index`.

        Args:
            index: The index of the accessor.
            values: The new float32 values (N, C).
            use_count: The number of references to the accessor that the caller sets to the result.
            attribute_name: The name of the vertex attribute, or "" for other data.

        Returns:
            The index of the accessor that contains `values`.
        """
        asset = self.asset
        accessor = asset.get_item("accessors", index)
        self.reference_counts[index] -= use_count
        has_other_users = self.reference_counts[index] != 0
        needs_bounds = attribute_name == "POSITION" or "min" in accessor or "max" in accessor
        bounds = compute_accessor_bounds(values) if needs_bounds else {}
        has_view = "bufferView" in accessor
        buffer_index = asset.get_item("bufferViews", accessor["bufferView"])["buffer"] if has_view else 0

        is_dense_float = _is_stored_as_float_vectors(accessor) and "sparse" not in accessor
        if is_dense_float and not has_other_users and index not in self.aliased_accessors:
            asset.get_writable_buffer(buffer_index)
            asset.get_accessor_view(index)[:] = values
            accessor.update(bounds)
            return index

        replacement = {key: value for key, value in accessor.items() if key not in _STORAGE_MEMBERS}
        replacement |= asset.append_accessor_data(
            values, buffer_index, set_buffer_target=bool(attribute_name)
        )
        replacement |= bounds
        if has_other_users:
            return asset.add_item("accessors", replacement)
        asset.document["accessors"][index] = replacement
        return index
