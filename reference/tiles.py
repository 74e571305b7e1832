"""Tile memory one lane at a time, on a bytearray that starts at address `start`, from the PTO ISA's formulas."""

ADDRESSES = 2**64


class Fault(Exception):
    """Its arguments are "alignment" or "page", and the address."""


def strided(base, stride, rows, columns, bits):
    """Each lane's address, and the position of its lowest bit there."""
    return [
        ((base + row * stride + column * bits // 8) % ADDRESSES, column * bits % 8)
        for row in range(rows)
        for column in range(columns)
    ]


def indexed(form, base, index, columns, stride, size):
    """`index` has one entry for each lane, or in the form "row" one for each row."""
    if form == "row":
        displacements = [i * stride + column * size for i in index for column in range(columns)]
    elif form == "linear":
        displacements = [i // columns * stride + i % columns * size for i in index]
    else:
        displacements = [i * {"byte": 1, "element": size}[form] for i in index]
    return [((base + displacement) % ADDRESSES, 0) for displacement in displacements]


def _probe(memory, start, lanes, bits):
    size = -(-bits // 8)
    for address, _ in filter(None, lanes):
        if address % size:
            raise Fault("alignment", address)
        if not start <= address <= start + len(memory) - size:
            raise Fault("page", address)


def read(memory, start, lanes, bits):
    """A lane that is None is inactive, and gives None."""
    _probe(memory, start, lanes, bits)
    whole = int.from_bytes(memory, "little")
    return [lane and (whole >> (8 * (lane[0] - start) + lane[1])) % 2**bits for lane in lanes]


def written(memory, start, lanes, bits, codes):
    """The memory after the lanes have written in the order given."""
    _probe(memory, start, lanes, bits)
    whole = int.from_bytes(memory, "little")
    for lane, code in zip(lanes, codes, strict=True):
        if lane:
            place = 8 * (lane[0] - start) + lane[1]
            whole = whole & ~((2**bits - 1) << place) | code << place
    return whole.to_bytes(len(memory), "little")
