"""A sequence's page tables: one for each group of layers, all drawing on one pool.

A table with a sliding window takes pages only as they are needed, and gives back those behind it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from nereid.engine.pages import GONE, PagePool

Tables = list[list[int]]
PageCopy = tuple[int, int, int]  # a table's number, a shared page, and the copy that replaces it


def count_gone(table: list[int]) -> int:
    return bisect_left(table, True, key=GONE.__ne__) if table and table[0] == GONE else 0


def longest(pages: int, page_size: int, windows: Sequence[int | None], chunk: int) -> int:
    """The most tokens that one sequence can have, if a step computes up to `chunk` of them."""

    def needed(length: int) -> int:
        return sum(min(length, (w + chunk) // page_size + 2) if w else length for w in windows)

    return page_size * (bisect_right(range(1 << 27), pages, key=needed) - 1)


class PageTables:
    def __init__(self, pool: PagePool, page_size: int, windows: Sequence[int | None]) -> None:
        self._pool, self._size, self._windows = pool, page_size, windows
        self._sliding = [(number, window) for number, window in enumerate(windows) if window]
        self._is_plain = len(windows) == 1 and not self._sliding

    def cached(self, keys: list[bytes]) -> Tables:
        """The tables of the longest cached prefix that every layer can continue. Takes no page."""
        found = [self._pool.find(_own(keys, table)) for table in range(len(self._windows))]
        count, settled = len(keys), None
        while count != settled:
            settled = count
            for pages, window in zip(found, self._windows, strict=True):
                first = self._behind(window, count * self._size)
                if GONE in pages[first:count]:
                    count = pages.index(GONE, first)
        firsts = [self._behind(window, count * self._size) for window in self._windows]
        return [[GONE] * at + pages[at:count] for pages, at in zip(found, firsts, strict=True)]

    def prepare_write(
        self, tables: Tables, start: int, end: int, known: int
    ) -> list[PageCopy] | None:
        """Gives the slots from `start` to `end` pages of their own. None if too few are free."""
        if self._is_plain:  # most steps go on in a page that is already the sequence's own
            table, size = tables[0], self._size
            if known <= size * len(table) and not self._pool.is_shared(table[start // size]):
                return []
        self._slide(tables, start)
        return self._unshare(tables, start) if self.extend(tables, known, end) else None

    def extend(self, tables: Tables, known: int, end: int, is_new: bool = False) -> bool:
        """Makes room for all known tokens, or only up to `end` in a window. All or nothing.

        If `is_new`, the tables also acquire the cached pages that they already list.
        """
        if not is_new and known <= self._size * min(map(len, tables)):  # as in most steps
            return True
        missing = self.missing_pages(tables, known, end)
        shared = [page for table in tables for page in table if page != GONE] if is_new else []
        if (pages := self._pool.acquire(shared, sum(missing))) is None:
            return False
        taken = len(shared)
        for table, count in zip(tables, missing, strict=True):
            table += pages[taken : (taken := taken + count)]
        return True

    def missing_pages(self, tables: Tables, known: int, end: int) -> list[int]:
        """How many pages `extend` would add to each table."""
        return [
            max(0, self._pages_for(end if window else known) - len(table))
            for table, window in zip(tables, self._windows, strict=True)
        ]

    def publish(self, tables: Tables, index: int, key: bytes) -> None:
        for number, table in enumerate(tables):
            if table[index] != GONE:
                self._pool.publish(table[index], _own([key], number)[0])

    def shorten(self, tables: Tables, slots: int) -> None:
        kept = self._pages_for(slots)
        # Page by page, so that the pool evicts a prefix from its end in all tables together.
        ends = range(kept, max(map(len, tables), default=0))
        pages = (table[index] for index in ends for table in tables if index < len(table))
        self._pool.release([page for page in pages if page != GONE])
        for table in tables:
            del table[kept:]

    def _unshare(self, tables: Tables, slot: int) -> list[PageCopy] | None:
        """Replaces shared pages that hold this slot with copies. None if too few are free."""
        index = slot // self._size
        sharing = [n for n, table in enumerate(tables) if self._pool.is_shared(table[index])]
        if not sharing:
            return []
        if (own := self._pool.acquire([], len(sharing))) is None:
            return None
        copies = [(n, tables[n][index], page) for n, page in zip(sharing, own, strict=True)]
        for number, shared, page in copies:
            self._pool.release([shared])
            tables[number][index] = page
        return copies

    def _slide(self, tables: Tables, computed: int) -> None:
        for number, window in self._sliding:
            table = tables[number]
            if (first := count_gone(table)) < (end := self._behind(window, computed)):
                self._pool.release(table[first:end])
                table[first:end] = [GONE] * (end - first)

    def _pages_for(self, slots: int) -> int:
        return -(-slots // self._size)

    def _behind(self, window: int | None, computed: int) -> int:
        """How many of a table's first pages have left the sliding window for good."""
        return max(0, computed + 1 - window) // self._size if window else 0


def _own(keys: list[bytes], table: int) -> list[bytes]:
    """One table's keys. They must differ from the other tables', as all share one pool."""
    return [key + bytes([table]) for key in keys] if table else keys
