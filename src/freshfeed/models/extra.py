"""The optional extra `deep`: whether it is installed, found out without importing it."""

from importlib.util import find_spec

from freshfeed.errors import FreshfeedError

TO_SERVE = ("onnxruntime",)
TO_TRAIN = ("torch", "onnx", "onnxscript", *TO_SERVE)


def require(packages: tuple[str, ...], setting: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise FreshfeedError(
            f"{setting} needs {', '.join(missing)}. Install the extra: `pip install 'freshfeed[deep]'`."
        )
