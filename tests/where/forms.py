"""The same records in every format."""

import csv
import gzip
import io
import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq

from lmshard.inputs.batches import Reading
from lmshard.inputs.discover import find_again
from lmshard.inputs.filter import count_reasons
from lmshard.inputs.records import Records
from tests.support import write

FORMS = ("a.jsonl", "a.jsonl.gz", "a.json", "wrapped.json", "a.csv", "a.tsv", "a.parquet", "a.arrow")


def save(path, records, schema=None):
    if path.suffix in (".parquet", ".arrow"):
        return save_table(path, pa.Table.from_pylist(records, schema))
    records = json.loads(json.dumps(records, default=datetime.isoformat))
    if path.suffix in (".csv", ".tsv"):
        return write(path, delimited(records, "," if path.suffix == ".csv" else "\t"))
    if path.suffix == ".json":
        return write(path, json.dumps({"version": 1, "data": records} if "wrapped" in path.name else records, indent=1))
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    return write(path, gzip.compress(lines) if path.suffix == ".gz" else lines)


def save_table(path, table):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=50)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=50)
    return path


def delimited(records, delimiter):
    names = list(dict.fromkeys(name for record in records for name in record))
    file = io.StringIO()
    writer = csv.DictWriter(file, names, delimiter=delimiter)
    writer.writeheader()
    for record in records:
        writer.writerow({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()})
    return file.getvalue()


def read(path, where, **options):
    """The rows that are kept, and the number of others by reason."""
    item = find_again(str(path))
    batches = list(Records(item, Reading(where=where, **options)))
    reasons = count_reasons(event for batch in batches for event in batch.events)
    return [row for batch in batches for row in batch.rows], dict(reasons)
