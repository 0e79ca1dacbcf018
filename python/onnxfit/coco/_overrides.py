"""Telling whether a method is still the one that the native evaluator stands in for."""

_HOMES = ("onnxfit.coco._dataset", "onnxfit.coco._evaluation", "onnxfit.coco.mask", "pycocotools.coco")


def overrides(owner: object, *names: str) -> bool:
    """Whether any of these functions comes from elsewhere: a subclass, or a patch on the class, object or module."""
    for name in names:
        if (found := getattr(owner, name, None)) is None:
            continue
        function = getattr(found, "__func__", found)
        # A wrapper may copy `__module__`, but not the globals that it runs in.
        if getattr(function, "__globals__", {}).get("__name__") not in _HOMES or function.__name__ != name:
            return True
        if getattr(found, "__self__", owner) is not owner:
            return True
    return False
