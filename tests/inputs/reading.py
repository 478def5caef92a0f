"""Read one file without tokenizing it."""

from lmshard.inputs.batches import Reading
from lmshard.inputs.discover import find_again
from lmshard.inputs.records import Records


def read(path, **options):
    """The file's values by row, and its events."""
    item = find_again(str(path))
    batches = list(Records(item, Reading(**options)))
    values = {row: value for batch in batches for row, value in zip(batch.rows, batch.values)}
    return values, [(event.row, event.reason) for batch in batches for event in batch.events]
