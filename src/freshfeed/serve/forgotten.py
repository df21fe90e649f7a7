"""The loader's keeper of forgotten ids. They are in every server's memory, so that they hold while Redis is down."""

import threading
from collections.abc import Iterable

import numpy as np

from freshfeed.lake_format import ERASURES
from freshfeed.serve.changes import Change, ChangeCopy, Mark
from freshfeed.serve.forgetting import told
from freshfeed.serve.keepers import NewDraft
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.shared import DIGESTS, Part
from freshfeed.state.tombstones import Digests


class ForgottenKeeper:
    """The set only grows, so the lake and the topic may tell of an id in any order."""

    def __init__(self, lake: LakeReader, copy: ChangeCopy, new_draft: NewDraft) -> None:
        self._lake, self._copy, self._new_draft = lake, copy, new_draft
        self._lock, self._digests = threading.Lock(), Digests()
        self._table_name = ""
        self._searched: tuple[Digests, int] = self._digests, 0  # for whom, and how far, the copy was searched
        self._share()

    def start(self) -> None:
        for _, changes in self._copy.since(Mark()):
            self.apply(changes)
        self.refresh()

    def apply(self, changes: list[Change]) -> None:
        self._add(each.digest for each in told(changes))

    def refresh(self) -> None:
        """Take in the table, and delete these people's blocks and follows from the host's copy of the topic."""
        if (table := self._lake.open(ERASURES)) and table.name != self._table_name:
            self._add(digest for batch in table.batches("digest") for digest in batch["digest"].to_pylist())
            self._table_name = table.name
        if digests := self._digests:
            searched, after = self._searched
            self._searched = digests, self._copy.erase(digests, after if searched is digests else 0)

    def _add(self, digests: Iterable[str]) -> None:
        if digests := list(digests):
            with self._lock:
                if len(more := self._digests.plus(digests)) > len(self._digests):
                    self._digests = more
                    self._share()

    def _share(self) -> None:
        draft = self._new_draft(Part.FORGOTTEN)
        np.save(draft.folder / DIGESTS, self._digests.array)
        draft.share()
