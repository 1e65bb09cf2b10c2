"""Source code, to run in a sandbox, that serialises values between a function and its tests in another process.

`_pack` turns a value into plain data, and `_unpack` builds an equal one from the standard library's own classes. So the
tests meet none of the function's objects, and data that is forged can only stand for another harmless value.
"""

PACKING = """
_TAG = "<packed>"
_MOST_ITEMS = 100000

def _pack(value):
    kind = type(value).__name__
    if value is None:
        return None
    if kind in ("Counter", "OrderedDict"):
        return (_TAG, kind, _pack(tuple(value.items())))
    if isinstance(value, dict):
        return {_pack(key): _pack(item) for key, item in value.items()}
    for plain in (bool, int, float, str, bytes):
        if isinstance(value, plain):
            return plain(value)
    for plain in (list, tuple, set):
        if isinstance(value, plain):
            return plain([_pack(item) for item in value])
    if kind in ("frozenset", "deque", "bytearray", "dict_keys", "dict_values", "dict_items"):
        return (_TAG, kind, _pack(tuple(value)))
    if kind in ("complex", "Decimal", "Fraction", "date", "time", "datetime"):
        return (_TAG, kind, str(value))
    if kind == "timedelta":
        return (_TAG, kind, _pack((value.days, value.seconds, value.microseconds)))
    if kind == "range":
        return (_TAG, kind, _pack((value.start, value.stop, value.step)))
    if kind in ("Match", "re.Match"):
        return (_TAG, "Match", _pack((value.group(), value.groups(), value.span())))
    if hasattr(value, "tolist"):
        return _pack(value.tolist())
    if kind in ("generator", "iterator", "map", "filter", "zip", "enumerate", "reversed") or hasattr(value, "__next__"):
        items = []
        for item in value:
            items.append(_pack(item))
            if items[_MOST_ITEMS:]:
                raise TypeError(f"an iterator of over {_MOST_ITEMS} items cannot pass between a function and its tests")
        return (_TAG, "iterator", tuple(items))
    raise TypeError(f"an object of class {kind} cannot pass between a function and its tests")

def _unpack(value):
    if isinstance(value, tuple) and value[:1] == (_TAG,):
        return _rebuild(value[1], _unpack(value[2]))
    if isinstance(value, dict):
        return {_unpack(key): _unpack(item) for key, item in value.items()}
    for plain in (list, tuple, set):
        if isinstance(value, plain):
            return plain([_unpack(item) for item in value])
    return value

def _rebuild(kind, parts):
    if kind == "Match":
        return _Match(*parts)
    if kind == "iterator":
        return (item for item in parts)
    if kind == "frozenset":
        return frozenset(parts)
    if kind == "range":
        return range(*parts)
    if kind == "complex":
        return complex(parts)
    if kind == "bytearray":
        return bytearray(parts)
    if kind == "dict_keys":
        return dict.fromkeys(parts).keys()
    if kind == "dict_values":
        return dict(enumerate(parts)).values()
    if kind == "dict_items":
        return dict(parts).items()
    if kind in ("Counter", "OrderedDict", "deque"):
        import collections
        return getattr(collections, kind)(parts if kind == "deque" else dict(parts))
    if kind in ("date", "time", "datetime", "timedelta"):
        import datetime
        return datetime.timedelta(*parts) if kind == "timedelta" else getattr(datetime, kind).fromisoformat(parts)
    import decimal, fractions
    return {"Decimal": decimal.Decimal, "Fraction": fractions.Fraction}[kind](parts)

class _Match:
    def __init__(self, whole, groups, span):
        self._texts = (whole, *groups)
        self._span = span

    def __getitem__(self, index):
        return self._texts[index]

    def group(self, index=0):
        return self._texts[index]

    def groups(self):
        return self._texts[1:]

    def span(self):
        return self._span

    def start(self):
        return self._span[0]

    def end(self):
        return self._span[1]
"""
