"""Rows from Parquet, a saved `datasets` folder or the hub. These libraries load slowly, so they are imported late."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ninefold.core.errors import first_line
from ninefold.data.reading.cells import Row

_BATCH_ROWS = 256


def is_saved_dataset(folder: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    return (folder / "dataset_dict.json").is_file() or (folder / "dataset_info.json").is_file()


def parquet_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a Parquet file."""
    import pyarrow.parquet

    with _as_value_error("not readable as Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        features = _embedded_features(file.schema_arrow)
        for batch in file.iter_batches(_BATCH_ROWS):
            yield from _batch_rows(batch, features)


def saved_rows(folder: Path, split: str | None) -> Iterator[Row]:
    """Yield the rows of a saved dataset. `split` may be None if it has no more than one."""
    import datasets

    with _as_value_error("not readable as a saved dataset"):
        saved = datasets.load_from_disk(str(folder.resolve()))
    splits = saved if isinstance(saved, datasets.DatasetDict) else {None: saved}
    if split is None and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        available = ", ".join(filter(None, splits)) or "no splits"
        raise ValueError(f"choose its rows by adding :SPLIT to the path; it has {available}")
    yield from _dataset_rows(splits[split])


def hub_rows(name: str, subset: str | None, split: str) -> Iterator[Row]:
    """Yield the rows of one split of a dataset on the Hugging Face Hub."""
    import datasets

    datasets.disable_progress_bars()
    with _as_value_error("neither a file nor a dataset on the hub"):
        dataset = datasets.load_dataset(name, subset, split=split)
    yield from _dataset_rows(dataset)


def _dataset_rows(dataset: Any) -> Iterator[Row]:
    with _as_value_error("not readable as a dataset"):
        # As Arrow, pictures and sounds stay bytes, and need no library to decode them.
        for batch in dataset.with_format("arrow").iter(_BATCH_ROWS):
            yield from _batch_rows(batch, dataset.features)


def _embedded_features(schema: Any) -> Mapping[str, Any]:
    """Return the column features that `datasets` wrote into a Parquet file, if any is a `ClassLabel`."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    import datasets

    return datasets.Features.from_arrow_schema(schema)


def _batch_rows(batch: Any, features: Mapping[str, Any]) -> Iterator[Row]:
    for row in batch.to_pylist():
        yield {key: _plain_cell(value, features.get(key)) for key, value in row.items()}


def _plain_cell(value: Any, feature: Any) -> Any:
    """Return a cell with names for its `ClassLabel` numbers, and without the nulls that Arrow pads structs with."""
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {key: _plain_cell(part, fields.get(key)) for key, part in value.items() if part is not None}
    if isinstance(value, list):
        return [_plain_cell(part, getattr(feature, "feature", None)) for part in value]
    if isinstance(value, int) and hasattr(feature, "names"):
        # A split whose labels are withheld has -1.
        return feature.names[value] if 0 <= value < len(feature.names) else None
    return value


@contextlib.contextmanager
def _as_value_error(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Between them, these libraries raise dozens of kinds.
        raise ValueError(f"{message}: {first_line(error)}") from error
