"""Rows from Parquet, a saved `datasets` folder or the hub. Their libraries are slow to load, so imports wait."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ninefold.envs.reading.values import Row
from ninefold.errors import first_line

_BATCH = 256


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "dataset_info.json").is_file()


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with _plain_errors("not readable as Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(_BATCH):
            yield from _rows(batch.to_pylist())


def saved_rows(folder: Path, split: str | None) -> Iterator[Row]:
    import datasets

    with _plain_errors("not readable as a saved dataset"):
        saved = datasets.load_from_disk(str(folder.resolve()))
    splits = saved if isinstance(saved, datasets.DatasetDict) else {None: saved}
    if split is None and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        has = ", ".join(filter(None, splits)) or "no splits"
        raise ValueError(f"choose its rows by adding :SPLIT to the path; it has {has}")
    yield from _dataset_rows(splits[split])


def hub_rows(name: str, subset: str | None, split: str) -> Iterator[Row]:
    import datasets

    datasets.disable_progress_bars()
    with _plain_errors("neither a file nor a dataset on the hub"):
        dataset = datasets.load_dataset(name, subset, split=split)
    yield from _dataset_rows(dataset)


def _dataset_rows(dataset: Any) -> Iterator[Row]:
    with _plain_errors("not readable as a dataset"):
        for batch in dataset.iter(_BATCH):
            yield from _rows([dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)])


def _rows(batch: list[Row]) -> Iterator[Row]:
    return ({key: _own_fields(value) for key, value in row.items()} for row in batch)


def _own_fields(value: Any) -> Any:
    """Arrow gives every struct of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _own_fields(part) for key, part in value.items() if part is not None}
    return list(map(_own_fields, value)) if isinstance(value, list) else value


@contextlib.contextmanager
def _plain_errors(meaning: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Between them, these libraries raise dozens of kinds.
        raise ValueError(f"{meaning}: {first_line(error)}") from error
