"""Parse a PLY header, and compute the byte offsets of each property's values in the body."""

import re
import struct
from dataclasses import dataclass, field

import numpy as np

from iarap.formats.errors import MAX_FACES, MAX_VERTICES, FileFormatError, check_count
from iarap.formats.polygon_mesh import concatenate_ranges
from iarap.formats.text.tokenizer import TokenSpans, tokenize_lines

_TYPE_NAMES = {
    "b": "char int8",
    "B": "uchar uint8",
    "h": "short int16",
    "H": "ushort uint16",
    "i": "int int32",
    "I": "uint uint32",
    "q": "int64",
    "Q": "uint64",
    "e": "half float16",
    "f": "float float32",
    "d": "double float64",
}
_TYPE_CODES = {name: code for code, names in _TYPE_NAMES.items() for name in names.split()}
FLOAT_TYPE_CODES = frozenset("efd")
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_MAX_HEADER_BYTES = 1 << 20
_TEXT_VALUE_BYTES = 8  # each token of a text body is parsed to a float64
_MAGIC = re.compile(rb"(?:\xef\xbb\xbf)?\s*ply[ \t]*(?P<cr>\r?)(?P<lf>\n?)", re.IGNORECASE)
_LINE = re.compile(rb"[^\r\n]+")
_TOKEN = re.compile(rb"\S+")


@dataclass
class PlyProperty:
    """A scalar or list property of an element with N records.

    Attributes:
        type_code: The `struct` type code of a value.
        length_type_code: The `struct` type code of a list's length, or None for a scalar.
        type_span: The byte range of the value type's name in the header.
        byte_offsets: (N,) the offset in the body of each record's value, or of its list's first value. It is
            a slice if all records have the same layout.
        list_lengths: (N,) the length of each record's list. It is empty for a scalar.
    """

    name: str
    type_code: str
    length_type_code: str | None
    type_span: tuple[int, int]
    byte_offsets: slice | np.ndarray = field(default_factory=lambda: slice(0, 0, 1))
    list_lengths: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))

    def get_offset_array(self) -> np.ndarray:
        """Return `byte_offsets` as an array (N,)."""
        offsets = self.byte_offsets
        return np.arange(offsets.start, offsets.stop, offsets.step) if isinstance(offsets, slice) else offsets


@dataclass
class PlyElement:
    """A table of `count` records, which ends at the byte `end_offset` of the body."""

    name: str
    count: int
    properties: dict[str, PlyProperty] = field(default_factory=dict)
    end_offset: int = 0

    def add_property(self, prop: PlyProperty) -> None:
        """Add `prop` to `properties`. A duplicate name gets a key with a space, which no lookup matches."""
        is_duplicate = prop.name in self.properties
        key = f"{prop.name} {len(self.properties)}" if is_duplicate else prop.name
        self.properties[key] = prop

    def find_properties(self, *alternatives: str, is_list: bool = False) -> list[PlyProperty]:
        """Return the properties of the first of `alternatives` whose names all exist, or an empty list.

        Args:
            alternatives: Space-separated property names, such as "x y z".
            is_list: Whether to search the list properties instead of the scalar ones.
        """
        available = {name for name, prop in self.properties.items() if bool(prop.length_type_code) == is_list}
        for names in map(str.split, alternatives):
            if available.issuperset(names):
                return [self.properties[name] for name in names]
        return []


def _find_header_end(data: bytes) -> re.Match[bytes]:
    """Check the magic number of `data`, and return the match of its end_header line."""
    prefix = data[:_MAX_HEADER_BYTES]
    magic = _MAGIC.match(prefix)
    if not magic:
        raise FileFormatError("does not start with 'ply'", "Check that its suffix matches its format")
    # A binary body may start with a line feed, so only the header's line ending may be consumed.
    line_ending = rb"\r" if magic["cr"] and not magic["lf"] else rb"\r?\n"
    if len(prefix) == len(data):
        line_ending += rb"|\Z"
    header_end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(%b)" % line_ending, prefix)
    if header_end:
        return header_end
    if len(data) > _MAX_HEADER_BYTES:
        raise FileFormatError(
            f"its header is too large: it does not end within {_MAX_HEADER_BYTES >> 20} MiB",
            "Remove comments from the header, or export the file again",
        )
    raise FileFormatError("is truncated: its header has no end_header")


class PlyLayout:
    """The elements of a PLY file, and typed views of their values.

    A text body is parsed to an array of float64, and then treated as a binary body of doubles.

    Attributes:
        data: The whole file.
        body_start: The byte offset in `data` at which the header ends.
        body: The bytes that `PlyProperty.byte_offsets` index.
        tokens: The tokens of a text body, or None for a binary one.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.elements: list[PlyElement] = []
        self.encoding = ""
        self.body_start = self._parse_header()
        self.tokens: TokenSpans | None = None
        self.body = np.frombuffer(data, np.uint8)[self.body_start :]
        if self.encoding == "ascii":
            self.tokens = tokenize_lines(data, start=self.body_start).tokens
            self.body = self.tokens.parse_floats().view(np.uint8)
        offset = 0
        for element in self.elements:
            offset = self._locate_element(element, offset)
            element.end_offset = offset
        if self.tokens is not None and offset < len(self.body):
            declared_count = offset // _TEXT_VALUE_BYTES
            cause = f"there are more values than the {declared_count:,} that the header declares"
            raise self.tokens.build_error(declared_count, cause)

    def _parse_header(self) -> int:
        """Set `encoding` and `elements`, and return the byte offset of the body."""
        header_end = _find_header_end(self.data)
        for line in _LINE.finditer(self.data, 0, header_end.start()):
            try:
                self._parse_declaration(list(_TOKEN.finditer(self.data, *line.span())))
            except KeyError, IndexError, ValueError:
                raise FileFormatError(f"invalid header line {line[0][:80].decode('latin-1')!r}") from None
        if not self.encoding:
            raise FileFormatError("its header has no format line")
        return header_end.end()

    def _parse_declaration(self, tokens: list[re.Match[bytes]]) -> None:
        """Apply the header line that consists of `tokens`. Lines with unknown keywords are ignored."""
        match [token[0].decode("latin-1").lower() for token in tokens]:
            case ["format", encoding, *_]:
                self._byte_order = _BYTE_ORDERS[encoding]
                self.encoding = encoding
            case ["element", name, count]:
                check_count(int(count), MAX_VERTICES if name == "vertex" else MAX_FACES, f"{name} records")
                self.elements.append(PlyElement(name, int(count)))
            case ["property", "list", length_type, value_type, name]:
                prop = PlyProperty(name, _TYPE_CODES[value_type], _TYPE_CODES[length_type], tokens[3].span())
                self.elements[-1].add_property(prop)
            case ["property", value_type, name, *_]:
                prop = PlyProperty(name, _TYPE_CODES[value_type], None, tokens[1].span())
                self.elements[-1].add_property(prop)
            case ["element" | "property", *_]:
                raise ValueError

    def _get_storage_format(self, type_code: str) -> str:
        return self._byte_order + ("d" if self.encoding == "ascii" else type_code)

    def get_storage_dtype(self, type_code: str) -> np.dtype:
        """Return the dtype with which `body` stores a value whose declared type is `type_code`."""
        return np.dtype(self._get_storage_format(type_code))

    def _get_storage_size(self, type_code: str) -> int:
        return self.get_storage_dtype(type_code).itemsize

    def _compute_min_record_size(self, properties: list[PlyProperty]) -> int:
        """Return the size in bytes of a record of `properties` whose lists are all empty."""
        return sum(self._get_storage_size(prop.length_type_code or prop.type_code) for prop in properties)

    def _locate_element(self, element: PlyElement, start: int) -> int:
        """Set the property offsets of `element`, which begins at byte `start`, and return its end offset."""
        properties = list(element.properties.values())
        count = element.count
        if not (count and properties):
            return start
        truncation = FileFormatError(f"is truncated: the header declares {count:,} {element.name} records")
        if start + count * self._compute_min_record_size(properties) > len(self.body):
            raise truncation
        try:
            # In most files, all records have the list lengths of the first, so no sequential scan is needed.
            stride = self._scan_records(properties, start, 1) - start
            end = start + count * stride
            if end <= len(self.body) and self._try_apply_uniform_layout(properties, stride, count):
                return end
            end = self._scan_records(properties, start, count)
        except struct.error, ValueError, OverflowError:
            raise truncation from None
        if end > len(self.body):
            raise truncation
        return end

    def _try_apply_uniform_layout(self, properties: list[PlyProperty], stride: int, count: int) -> bool:
        """Set the offsets of `properties` for `count` records of `stride` bytes, from the first record.

        Returns:
            Whether the list lengths of all records equal those of the first.
        """
        for prop in properties:
            first_offset = int(prop.get_offset_array()[0])
            prop.byte_offsets = slice(first_offset, first_offset + count * stride, stride)
            if prop.length_type_code:
                view = self.get_unaligned_view(prop.length_type_code)
                lengths = view[first_offset - view.itemsize :: stride][:count]
                if (lengths != prop.list_lengths[0]).any():
                    return False
                prop.list_lengths = np.broadcast_to(prop.list_lengths[0], count)
        return True

    def _scan_records(self, properties: list[PlyProperty], start: int, count: int) -> int:
        """Set the offsets of `properties` for `count` records from the byte `start`, and return their end."""
        list_lengths, end = self._read_list_lengths(properties, start, count)
        fixed_size = self._compute_min_record_size(properties)
        item_sizes = [self._get_storage_size(prop.type_code) for prop in properties if prop.length_type_code]
        record_sizes = fixed_size + list_lengths @ np.array(item_sizes, np.int64)
        offsets = start + np.cumsum(record_sizes) - record_sizes
        length_columns = iter(list_lengths.T)
        for prop in properties:
            item_size = self._get_storage_size(prop.type_code)
            if prop.length_type_code:
                prop.byte_offsets = offsets + self._get_storage_size(prop.length_type_code)
                prop.list_lengths = next(length_columns)
                offsets = prop.byte_offsets + prop.list_lengths.astype(np.int64) * item_size
            else:
                prop.byte_offsets = offsets
                offsets = offsets + item_size
        return end

    def _read_list_lengths(
        self, properties: list[PlyProperty], start: int, count: int
    ) -> tuple[np.ndarray, int]:
        """Read `count` records of `properties` sequentially, from the byte offset `start`.

        Returns:
            The list lengths (`count`, lists), and the byte offset after the last record.
        """
        list_readers = []
        scalar_bytes = 0  # since the previous list
        for prop in properties:
            item_size = self._get_storage_size(prop.type_code)
            if prop.length_type_code:
                length_struct = struct.Struct(self._get_storage_format(prop.length_type_code))
                list_readers.append((scalar_bytes, length_struct.unpack_from, length_struct.size, item_size))
                scalar_bytes = 0
            else:
                scalar_bytes += item_size

        lengths = []
        offset = start
        body = self.body.data
        for _ in range(count):
            for skipped_bytes, unpack_length, length_size, item_size in list_readers:
                length = int(unpack_length(body, offset + skipped_bytes)[0])
                if length < 0:
                    raise ValueError
                lengths.append(length)
                offset += skipped_bytes + length_size + length * item_size
            offset += scalar_bytes
        return np.array(lengths, np.int32).reshape(count, len(list_readers)), offset

    def get_element(self, name: str) -> PlyElement:
        """Return the first element named `name`, or an empty element if there is none."""
        return next((element for element in self.elements if element.name == name), PlyElement(name, 0))

    def get_token_indices(self, properties: list[PlyProperty]) -> np.ndarray:
        """Return the indices (N, k) in `tokens` of the k scalar `properties` of a text file."""
        return np.column_stack([prop.get_offset_array() // _TEXT_VALUE_BYTES for prop in properties])

    def get_unaligned_view(self, type_code: str, body: np.ndarray | None = None) -> np.ndarray:
        """Return a view whose entry i is the value of type `type_code` at byte i of `body` or `self.body`."""
        if body is None:
            body = self.body
        dtype = self.get_storage_dtype(type_code)
        return np.ndarray(max(len(body) - dtype.itemsize + 1, 0), dtype, body, strides=(1,))

    def get_strided_view(
        self, properties: list[PlyProperty], body: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Return a view (N, k) of the scalar `properties` in `body`, which defaults to `self.body`.

        The result is None unless `properties` are adjacent and of one type, and the record size is constant.
        """
        type_code = properties[0].type_code
        offsets = properties[0].byte_offsets
        if not isinstance(offsets, slice):
            return None
        dtype = self.get_storage_dtype(type_code)
        for column, prop in enumerate(properties):
            if prop.type_code != type_code or not isinstance(prop.byte_offsets, slice):
                return None
            if prop.byte_offsets.start != offsets.start + column * dtype.itemsize:
                return None
        record_count = len(range(offsets.start, offsets.stop, offsets.step))
        return np.ndarray(
            (record_count, len(properties)),
            dtype,
            buffer=self.body if body is None else body,
            offset=offsets.start,
            strides=(offsets.step, dtype.itemsize),
        )

    def read_scalar_properties(
        self, properties: list[PlyProperty], min_dtype: type = np.float64
    ) -> np.ndarray:
        """Return a copy (N, k) of the scalar `properties`, as floats at least as wide as `min_dtype`."""
        view = self.get_strided_view(properties)
        if view is not None:
            return view.astype(np.promote_types(view.dtype, min_dtype))
        columns = [self.get_unaligned_view(prop.type_code)[prop.byte_offsets] for prop in properties]
        return np.stack(columns, axis=1, dtype=np.float64)

    def read_list_property(self, prop: PlyProperty, dtype: type) -> np.ndarray:
        """Return the lists of `prop` in all records, concatenated and cast to `dtype`."""
        storage_dtype = self.get_storage_dtype(prop.type_code)
        if isinstance(prop.byte_offsets, slice) and len(prop.list_lengths):
            view = np.ndarray(
                (len(prop.list_lengths), int(prop.list_lengths[0])),
                storage_dtype,
                buffer=self.body,
                offset=prop.byte_offsets.start,
                strides=(prop.byte_offsets.step, storage_dtype.itemsize),
            )
            return view.astype(dtype).ravel()
        values = self.get_unaligned_view(prop.type_code)[
            concatenate_ranges(prop.get_offset_array(), prop.list_lengths, storage_dtype.itemsize)
        ]
        return values.astype(dtype)
