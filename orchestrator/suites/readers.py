"""Reads rows from a CSV file."""

import csv
from pathlib import Path

from orchestrator import notation
from orchestrator.errors import UserError
from orchestrator.records import Row


def read(path: str) -> list[Row]:
    rows, ids = [], {}
    try:
        with Path(path).expanduser().open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, restval="")
            if not {"operator name", "args"} <= set(reader.fieldnames or []):
                raise UserError(f"{path} needs the headers 'operator name' and 'args'.")
            for found in reader:
                op, args = key = found["operator name"], found["args"]
                try:
                    if key not in ids:
                        ids[key] = notation.case_id(op, notation.parse(args))
                    rows.append(
                        Row(ids[key], op, args, found.get("used in model") or None, int(found.get("count") or 1))
                    )
                except ValueError as error:
                    raise UserError(f"{path}, line {reader.line_num}: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read suite.path={path}: {error.strerror}.") from None
    except (UnicodeError, csv.Error) as error:
        raise UserError(f"Cannot read suite.path={path} as CSV: {error}.") from None
    if not rows:
        raise UserError(f"{path} holds no rows.")
    return rows
