"""Adding a variable to a Stata file's own bytes. Rewriting it would lose notes, types and labels' names."""

import struct

import numpy as np

_OLD_WIDTHS = {251: 1, 252: 2, 253: 4, 254: 4, 255: 8}  # by type; a string's type is its width
_LISTS = b"variable_types", b"varnames", b"sortlist", b"formats", b"value_label_names", b"variable_labels"


def with_variable(content: bytes, name: str, values: np.ndarray) -> bytes:
    """The layout is in Stata's `help dta`: a header, six lists with an entry a variable, then the rows."""
    tagged = content.startswith(b"<stata_dta>")
    release = int(content[28:31]) if tagged else content[0]
    if release < 113:
        raise ValueError("the file is older than Stata 8; save it again")
    order = ">" if (content[52:55] == b"MSF" if tagged else content[1] == 1) else "<"
    counter, count_at = struct.Struct(order + "HI"[release == 119]), 70 if tagged else 4
    (count,) = counter.unpack_from(content, count_at)
    long_name, long_format, long_label = (
        (129, 57, 321) if release > 117 else (33, 49 if release > 113 else 12, 81)
    )
    entries = [
        struct.pack(f"{order}H", 65526) if tagged else b"\xff",  # a double
        name.encode().ljust(long_name, b"\0"),
        bytes(counter.size),
        b"%10.0g".ljust(long_format, b"\0"),
        bytes(long_name),
        bytes(long_label),
    ]
    map_at = content.index(b"</header><map>") + 14 if tagged else 0
    at = map_at + 118 if tagged else 109
    parts = [content[:count_at] + counter.pack(count + 1) + content[count_at + counter.size : at]]
    for tag, entry in zip(_LISTS, entries, strict=True):
        end = at + tagged * (len(tag) + 2) + len(entry) * (count + (tag == b"sortlist"))
        start, at = at, end + tagged * (len(tag) + 3)
        parts.append(content[start:end] + entry + content[end:at])
    if tagged:
        offsets = list(struct.unpack_from(f"{order}14Q", content, map_at))
        start, end = offsets[9] + len(b"<data>"), offsets[10] - len(b"</data>")
        grown = sum(map(len, entries))
        offsets[2:9] = np.cumsum(list(map(len, parts))).tolist()
        offsets[9:] = [offsets[9] + grown, *(offset + grown + 8 * len(values) for offset in offsets[10:])]
        parts[0] = parts[0][:map_at] + struct.pack(f"{order}14Q", *offsets) + b"</map>"
    else:
        start = at + 5
        while content[start - 5]:  # past the notes
            start += 5 + struct.unpack_from(f"{order}I", content, start - 4)[0]
        end = start + len(values) * sum(_OLD_WIDTHS.get(kind, kind) for kind in content[109 : 109 + count])
    rows = np.frombuffer(content[start:end], np.uint8).reshape(len(values), -1)
    added = values.astype(f"{order}f8").view(np.uint8).reshape(-1, 8)
    return b"".join([*parts, content[at:start], np.hstack([rows, added]).tobytes(), content[end:]])
