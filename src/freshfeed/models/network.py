"""A trained network as ONNX Runtime scores it. It reads the slots that FTRL reads, as rows of its own tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshfeed.live.hashing import Records
from freshfeed.models.extra import TO_SERVE, require
from freshfeed.models.forest import Floats, Slots

ON_TREES = "wide_deep"  # the one that reads the leaves, and adds to the trees' margins


def rows_by_slot(vocabulary: Slots, size: int) -> NDArray[np.uint16]:
    """All slots outside the vocabulary share the row 0, which stays zero."""
    rows = np.zeros(size, np.uint16)
    rows[vocabulary] = np.arange(1, len(vocabulary) + 1)
    return rows


class Network:
    """It costs nothing until it is opened, which its first use does."""

    def __init__(self, graph: Records, vocabulary: Slots, size: int, first_field: int) -> None:
        self._graph, self._vocabulary, self._size, self._first_field = graph, vocabulary, size, first_field
        self._session: Any = None

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def open(self) -> None:
        require(TO_SERVE, "A network")
        import onnxruntime  # type: ignore[import-untyped]

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # the other cores have workers of their own
        session = onnxruntime.InferenceSession(self._graph.tobytes(), options, ["CPUExecutionProvider"])
        session.run(None, {"rows": np.zeros((1, session.get_inputs()[0].shape[1]), np.uint16)})
        self._rows, self._session = rows_by_slot(self._vocabulary, self._size), session

    def margins(self, slots: Slots) -> Floats:
        """[goal, row]: what it adds to its offsets."""
        if not self.is_open:
            self.open()
        margins: Floats = self._session.run(None, {"rows": self._rows.take(slots[:, self._first_field :])})[0].T
        return margins
