"""Read and copy the material libraries (MTL) of an OBJ file, with the textures that they reference."""

import math
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from iarap.formats.atomic import read_bytes
from iarap.formats.errors import MAX_FILE_BYTES
from iarap.formats.output_writer import OutputWriter, resolve_file_reference
from iarap.formats.polygon_mesh import Material

_STATEMENT = re.compile(rb"(?:^|[\r\n])[ \t]*(\w+)[ \t]+([^\r\n]*[^\s])")
_TEXTURE_STATEMENT = re.compile(
    rb"((?:^|[\r\n])[ \t]*(?:map_\w+|bump|disp|decal|refl|norm)[ \t]+)([^\r\n]*[^\s])", re.IGNORECASE
)
_TEXTURE_OPTIONS = re.compile(rb"(?:-(?:type|imfchan)\s+\S+\s+|-[a-z_]+\s+(?:(?:on|off|[-+.\d]+)\s+)+)*")
_FILE_NAME = re.compile(rb'\s*"?(.*?)"?(?:\s+#.*)?\s*$')
_LIBRARY_NAME = re.compile(rb"\S.*?\.mtl(?=\s|$)", re.IGNORECASE)
_NUMBER = re.compile(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")

_TEXTURE_KEYS = {b"map_kd": "base_color", b"norm": "normal", b"map_ke": "emissive"}
"""The key in `Material.textures` of each texture statement that a conversion preserves."""

_MAX_SPECULAR_EXPONENT = 1000

type _Span = tuple[int, int]


class _MaterialDefinition(NamedTuple):
    statements: dict[bytes, bytes]  # the arguments of each lowercase keyword
    library_directory: Path  # relative to the directory of the OBJ file


def _replace_span(text: bytes, span: _Span, name: str) -> bytes:
    start, end = span
    return text[:start] + os.fsencode(name) + text[end:]


def _decode_span(text: bytes, span: _Span) -> str:
    start, end = span
    return os.fsdecode(text[start:end])


def _find_file_name(text: bytes, directory: Path, start: int = 0) -> _Span:
    """Return the span of the file name in `text[start:]`.

    Quotes and a trailing comment are excluded, unless `directory` has a file whose name includes them.
    """
    if resolve_file_reference(os.fsdecode(text[start:]), directory):
        return start, len(text)
    return next(_FILE_NAME.finditer(text, start)).span(1)


def _find_texture_name(arguments: bytes, directory: Path) -> _Span:
    """Locate the file name in the `arguments` of a texture statement, after its options."""
    options = next(_TEXTURE_OPTIONS.finditer(arguments))
    return _find_file_name(arguments, directory, options.end())


def _find_library_names(arguments: bytes, directory: Path) -> list[_Span]:
    """Locate the file names in the `arguments` of an `mtllib` statement. A name may contain spaces."""
    start, end = _find_file_name(arguments, directory)
    single_name = [(start, end)] if start < end else []
    if resolve_file_reference(os.fsdecode(arguments[start:end]), directory):
        return single_name
    return [match.span() for match in _LIBRARY_NAME.finditer(arguments, start, end)] or single_name


def copy_material_libraries(arguments: bytes, writer: OutputWriter) -> bytes:
    """Copy the libraries that the `arguments` of an `mtllib` statement name, and their textures.

    Returns:
        The arguments with which the output of `writer` references the copies.
    """

    def copy_textures(library: bytes, library_directory: Path) -> bytes:
        def copy_texture(statement: re.Match[bytes]) -> bytes:
            keyword, text = statement.groups()
            span = _find_texture_name(text, writer.source_directory / library_directory)
            name = writer.copy_referenced_file(_decode_span(text, span), base_directory=library_directory)
            return keyword + _replace_span(text, span, name)

        return _TEXTURE_STATEMENT.sub(copy_texture, library)

    for span in reversed(_find_library_names(arguments, writer.source_directory)):
        name = writer.copy_referenced_file(_decode_span(arguments, span), copy_textures)
        arguments = _replace_span(arguments, span, name)
    return arguments


def _collect_textures(definition: _MaterialDefinition, writer: OutputWriter) -> dict[str, str]:
    """Return `Material.textures` for `definition`, and record the omitted features in `writer`."""
    textures = {}
    for keyword, text in definition.statements.items():
        if keyword in _TEXTURE_KEYS:
            span = _find_texture_name(text, writer.source_directory / definition.library_directory)
            path = definition.library_directory / _decode_span(text, span).replace("\\", "/")
            textures[_TEXTURE_KEYS[keyword]] = path.as_posix()
            has_options = span[0] > 1  # an opening quote alone is one byte
            writer.record_data_loss("texture options", has_options)
        elif _TEXTURE_STATEMENT.match(keyword + b" " + text):
            writer.record_data_loss(f"{keyword.decode()} textures")
    return textures


def _build_material(name: bytes, definition: _MaterialDefinition, writer: OutputWriter) -> Material:
    """Convert an MTL `definition` to a metallic-roughness material."""

    def parse_numbers(keyword: bytes) -> list[float]:
        return [float(number) for number in _NUMBER.findall(definition.statements.get(keyword, b""))]

    def parse_scalar(keyword: bytes, default: float) -> float:
        numbers = parse_numbers(keyword)
        return numbers[0] if numbers else default

    def parse_color(keyword: bytes, default: float) -> list[float]:
        numbers = parse_numbers(keyword) or [default]
        return (numbers * 3)[:3]  # a single number is a gray level

    textures = _collect_textures(definition, writer)
    white = [1.0, 1.0, 1.0]
    diffuse_color = white if "base_color" in textures else parse_color(b"kd", 0.8)
    specular_exponent = max(parse_scalar(b"ns", 0.0), 0)
    return Material(
        name.decode(errors="replace"),
        base_color=[*diffuse_color, parse_scalar(b"d", 1.0)],
        roughness=parse_scalar(b"pr", 1 - math.sqrt(specular_exponent / _MAX_SPECULAR_EXPONENT)),
        metalness=parse_scalar(b"pm", 0.0),
        emissive_color=white if "emissive" in textures else parse_color(b"ke", 0.0),
        textures=textures,
    )


def _iterate_library_paths(mtllib_arguments: list[bytes], writer: OutputWriter) -> Iterator[Path]:
    """Yield the paths of the libraries in `mtllib_arguments` that exist and that `writer` may copy."""
    for arguments in mtllib_arguments:
        for span in _find_library_names(arguments, writer.source_directory):
            path = resolve_file_reference(_decode_span(arguments, span), writer.source_directory)
            if path and writer.is_copyable(path):
                yield path


def _parse_library(path: Path, source_directory: Path) -> dict[bytes, _MaterialDefinition]:
    library_directory = Path(os.path.relpath(path.parent, source_directory))
    content = read_bytes(path, MAX_FILE_BYTES).removeprefix(BOM_UTF8)
    definitions = {}
    statements: dict[bytes, bytes] = {}
    for keyword, arguments in _STATEMENT.findall(content):
        if keyword.lower() == b"newmtl":
            statements = {}
            definitions[arguments] = _MaterialDefinition(statements, library_directory)
        statements[keyword.lower()] = arguments
    return definitions


def read_materials(
    mtllib_arguments: list[bytes], material_names: list[bytes], writer: OutputWriter
) -> dict[int, Material]:
    """Read the materials `material_names` from the libraries in `mtllib_arguments`.

    Args:
        mtllib_arguments: The arguments of each `mtllib` statement.
        material_names: The names in the `usemtl` statements.
        writer: Resolves the file references, and records the omitted features.

    Returns:
        Each material that a library defines, by its index in `material_names`.
    """
    definitions: dict[bytes, _MaterialDefinition] = {}
    for path in _iterate_library_paths(mtllib_arguments, writer):
        definitions |= _parse_library(path, writer.source_directory)
    has_undefined = any(name not in definitions for name in material_names)
    writer.record_data_loss("materials that no library in the model's directory defines", has_undefined)
    return {
        index: _build_material(name, definitions[name], writer)
        for index, name in enumerate(material_names)
        if name in definitions
    }
