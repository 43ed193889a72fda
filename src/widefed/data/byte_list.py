"""A list of byte strings in one allocation, for what is kept during a pass over large items.

Small allocations that were kept between the items would split the allocator's free memory, so that each item
took new memory, and the pass as much as all of them.
"""

from array import array


class ByteList:
    def __init__(self) -> None:
        self._content, self._offsets = bytearray(), array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, value: bytes) -> None:
        self._content += value
        self._offsets.append(len(self._content))

    def __getitem__(self, index: int) -> bytes:
        return bytes(self._content[self._offsets[index] : self._offsets[index + 1]])
