"""Reading the records of an offline W&B run.

W&B has no public reader for its `.wandb` files, so this module depends on their format and on W&B's internal
protobuf schema. The format is LevelDB's log: after a file header, fixed-size blocks hold record fragments.
"""

FILE_HEADER_SIZE = 7
BLOCK_SIZE = 32768
FRAGMENT_HEADER_SIZE = 7  # a checksum (4 bytes), the payload's size (2 bytes) and the fragment's type
FULL_FRAGMENT = 1  # the type of a fragment that holds a whole record
LAST_FRAGMENT = 4  # the type of a fragment that ends a record


def read_wandb_records(path):
    """Yield the protobuf records of the `.wandb` file at `path`."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    offset = FILE_HEADER_SIZE
    payload = b""
    while offset + FRAGMENT_HEADER_SIZE <= len(data):
        remaining_block_size = BLOCK_SIZE - offset % BLOCK_SIZE
        if remaining_block_size < FRAGMENT_HEADER_SIZE:  # the rest of the block is padding
            offset += remaining_block_size
            continue
        fragment_size = int.from_bytes(data[offset + 4 : offset + 6], "little")
        fragment_type = data[offset + 6]
        offset += FRAGMENT_HEADER_SIZE
        payload += data[offset : offset + fragment_size]
        offset += fragment_size
        if fragment_type in (FULL_FRAGMENT, LAST_FRAGMENT):
            yield Record.FromString(payload)
            payload = b""
