"""JSON and JSON Lines, by rows or by columns, in each of the layouts of pandas that names the columns."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from orchestrator.suites.formats.columns import REQUIRED, REQUIRED_IN_WORDS, FormatError, Record, field_of, positions

_NOT_BLANK = re.compile(r"\S")


def records(text: str, from_folders: dict[str, str | None]) -> Iterator[Record]:
    for line, document in _documents(text):
        if _is_record(document):
            yield _record(document, f"line {line}", from_folders)
            continue
        shared = from_folders | _model_of_all(document)
        for at, item in enumerate(_items(document, f"line {line}"), 1):
            yield _record(item, f"record {at}" if line == 1 else f"line {line}, record {at}", shared)


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    """One document or several in a row, which takes in JSON Lines, each with the line that it starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_distinct_keys)
    start, end, line = 0, 0, 1
    while following := _NOT_BLANK.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise FormatError(f"it is not valid JSON: {error.msg}", f"line {error.lineno}") from None
        except RecursionError:
            raise FormatError("it nests too deeply", f"line {line}") from None
        except ValueError as error:
            raise FormatError(str(error), f"line {line}") from None
        yield line, document


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def _is_record(document: Any) -> bool:
    """Anything else holds several."""
    if not isinstance(document, dict):
        return not isinstance(document, list)
    nested = {key for key, value in document.items() if isinstance(value, list | dict)}
    if not REQUIRED.isdisjoint(map(field_of, document)):
        return not all(key in nested for key in document if field_of(key))
    return not nested or isinstance(document.get("row"), dict)


def _model_of_all(document: Any) -> dict[str, str | None]:
    """`{"model": "resnet", "rows": [...]}` names the model of its rows."""
    members = document.items() if isinstance(document, dict) else ()
    named = [value for key, value in members if isinstance(value, str) and field_of(key) == "model"]
    return {"model": named[0]} if named else {}


def _items(document: list[Any] | dict[str, Any], where: str) -> Iterable[Any]:
    if isinstance(document, list):
        return document
    if not REQUIRED.isdisjoint(map(field_of, document)):
        return _by_columns({key: column for key, column in document.items() if field_of(key)}, where)
    if isinstance(headers := document.get("columns"), list) and isinstance(rows := document.get("data"), list):
        return (_under_headers(headers, row, where) for row in rows)  # orient="split"
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) == 1 or isinstance(document.get("rows"), list):
        return lists[0] if len(lists) == 1 else document["rows"]
    if all(isinstance(value, dict) for value in document.values()):  # orient="index"
        return document.values()
    return [document]


def _by_columns(columns: dict[str, Any], where: str) -> Iterator[dict[str, Any]]:
    """Each column is a list, or as pandas writes it by default, an object whose keys are the rows' labels."""
    labels = [range(len(column)) if isinstance(column, list) else column.keys() for column in columns.values()]
    if any(other != labels[0] for other in labels):
        raise FormatError(f"its columns {', '.join(columns)} do not have the same rows", where)
    return ({header: column[label] for header, column in columns.items()} for label in labels[0])


def _under_headers(headers: list[Any], row: Any, where: str) -> Any:
    if not isinstance(row, list):
        return row
    if not len(row) == len(headers) == len(set(map(str, headers))):
        raise FormatError("each row of 'data' needs one value for each of the distinct 'columns'", where)
    return dict(zip(map(str, headers), row, strict=True))


def _record(item: Any, where: str, shared: dict[str, str | None]) -> Record:
    if not isinstance(item, dict):
        raise FormatError(f"a record must be an object with {REQUIRED_IN_WORDS}", where)
    item = item["row"] if isinstance(item.get("row"), dict) else item  # as the dataset viewer's API wraps them
    values = list(item.values())
    return Record(where, **(shared | {name: values[at] for name, at in positions(item, where, shared).items()}))
