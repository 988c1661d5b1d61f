"""The pool of KV pages, which is also the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict

GONE = -1  # in a page table, a page that is not held


def page_key(previous_key: bytes, tokens: list[int]) -> bytes:
    """Hashes a full page's tokens and all before them. A collision would leak between users."""
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=16).digest()


def salt_key(salt: str, lora_version: bytes = b"") -> bytes:
    """The key before a sequence's first page. It is hashed apart, so no salt equals a prefix."""
    return hashlib.blake2b(salt.encode(), digest_size=16, key=lora_version, person=b"salt").digest()


class PagePool:
    """A page is blank, in use by one or more sequences, or idle: unused but still findable."""

    def __init__(self, page_count: int, caches_prefixes: bool = True) -> None:
        self.page_count = page_count
        self._caches_prefixes = caches_prefixes
        # A stack, so that a server that needs few pages touches little memory.
        self._blank = list(reversed(range(page_count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users = [0] * page_count
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: list[bytes]) -> list[int]:
        return [self._page_by_key.get(key, GONE) for key in keys]

    def acquire(self, shared: list[int], new: int) -> list[int] | None:
        """Takes the shared pages and `new` more. If too few are free, takes none and gives None."""
        if new + sum(page in self._idle for page in shared) > self.available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._blank.pop() if self._blank else self._evict() for _ in range(new)]
        for page in pages:
            self._users[page] += 1
        return pages

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def publish(self, page: int, key: bytes) -> None:
        """Puts a full page in the prefix cache, unless another already has its key."""
        if self._caches_prefixes and key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def is_published(self, page: int) -> bool:
        return page in self._key_by_page

    def unpublish(self, page: int) -> None:
        """Takes a page out of the prefix cache, if it is there."""
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix is evicted from its end and the rest stays useful.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def forget(self) -> None:
        """Empties the prefix cache."""
        self._blank += self._idle
        self._idle.clear()
        self._page_by_key.clear()
        self._key_by_page.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
