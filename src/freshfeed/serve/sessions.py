"""A worker's open networks. A thread opens those of a new model, so that no request waits for ONNX Runtime."""

import logging
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from weakref import WeakValueDictionary

from freshfeed.config.feed import Scorer
from freshfeed.models.network import Network
from freshfeed.models.serving import Model


class Sessions:
    def __init__(self, wanted: Collection[Scorer]) -> None:
        """`wanted` are the networks that some scene or arm names."""
        self._wanted, self._opener = wanted, ThreadPoolExecutor(1)
        self._known: WeakValueDictionary[tuple[object, ...], Network] = WeakValueDictionary()

    def adopt(self, models: Iterable[Model]) -> None:
        """A model comes anew with each online snapshot, and then gets the networks that it had."""
        for model in models:
            ranker = model.ranker
            for name in [name for name in self._wanted if ranker.serving(name) == name]:
                key, new = (model.versions["model"], ranker.card.trained_until, name), ranker.networks[name]
                ranker.networks[name] = self._known.setdefault(key, new)
                if ranker.networks[name] is new:
                    self._opener.submit(_open, new, f"{name} of model {model.versions['model']}")

    def settle(self) -> None:
        """Before the first request. The import would hold up pages even from a thread."""
        if self._wanted:
            self._opener.submit(import_module, "onnxruntime").result()


def _open(network: Network, name: str) -> None:
    try:
        network.open()
    except Exception as error:  # ONNX Runtime's errors have no base of their own
        logging.getLogger(__name__).warning("Cannot open the %s, so `online` ranks in its place. %s", name, error)
