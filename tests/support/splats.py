"""Generating, encoding and decoding Gaussian splat PLY files without the code under test."""

import numpy as np

BINARY_DTYPES = {"binary_little_endian": "<f4", "binary_big_endian": ">f4"}


def make_splats(degree=3, axis_count=3, count=60):
    """Return `count` random splats, as a float32 array (count, k) for each prefix of PLY property names."""
    rng = np.random.default_rng(0)
    widths = {"f_dc": 3, "f_rest": 3 * degree * (degree + 2), "opacity": 1, "scale": axis_count, "rot": 4}
    splats = {name: rng.normal(size=(count, width)).astype(np.float32) for name, width in widths.items()}
    splats["scale"] = 3 * splats["scale"] - 6
    return {"xyz": rng.normal(size=(count, 3)).astype(np.float32)} | splats


def encode_splats(splats, encoding="binary_little_endian", type_name="float"):
    """Return `splats` as the bytes of a PLY file in `encoding`.

    The values are float32, regardless of the `type_name` that the header declares.
    """
    names = ["x", "y", "z"]
    for prefix, values in splats.items():
        if prefix != "xyz":
            names += [f"{prefix}_{column}" for column in range(values.shape[1])]
    rows = np.hstack(list(splats.values()))
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(rows)}\n"
    header += "".join(f"property {type_name} {name}\n" for name in names) + "end_header\n"
    if encoding == "ascii":
        body = "".join(" ".join(f"{value:.9g}" for value in row) + "\n" for row in rows)
        return (header + body).encode()
    return header.encode() + rows.astype(BINARY_DTYPES[encoding]).tobytes()


def decode_splats(path, template, encoding="binary_little_endian"):
    """Read the PLY file `path` into float64 arrays with the keys and widths of the splats `template`."""
    body = path.read_bytes().partition(b"end_header\n")[2]
    if encoding == "ascii":
        values = np.array(body.split(), float)
    else:
        values = np.frombuffer(body, BINARY_DTYPES[encoding]).astype(float)
    column_ends = np.cumsum([array.shape[1] for array in template.values()])
    arrays = np.split(values.reshape(-1, column_ends[-1]), column_ends[:-1], axis=1)
    return dict(zip(template, arrays, strict=True))
