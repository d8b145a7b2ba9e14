"""Moves recurrent state between its pages and a tensor, on the host."""

import ctypes

from torch import Tensor


def move_state(rows: Tensor, base: int, page_stride: int, pages: Tensor, to_pages: bool) -> None:
    for row, page in zip(rows, pages.tolist(), strict=True):
        ends = row.data_ptr(), base + page * page_stride
        if page >= 0:
            ctypes.memmove(*(ends[::-1] if to_pages else ends), row.nbytes)
        elif not to_pages:
            row.zero_()
