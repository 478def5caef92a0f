import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from tests.support import jsonl, library_texts, run_json, write


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet"])
def test_a_dry_run_predicts_the_run_and_writes_nothing(tokenize, tmp_path, name):
    texts = library_texts(9000)
    data = jsonl(texts)
    write(tmp_path / name, gzip.compress(data) if "gz" in name else zstandard.compress(data) if "zst" in name else data)
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=500)
    for flags in ([], ["--max-docs", 4000]):
        predicted = run_json(*tokenize.arguments(tmp_path / name, "--shard-tokens", "600k", "--dry-run", *flags))
        assert not tokenize.out.exists()
        manifest = tokenize(tmp_path / name, "--shard-tokens", "600k", *flags).manifest
        assert predicted["tokens"] == pytest.approx(manifest["accounting"]["tokens"], rel=0.1)
        assert abs(predicted["shards"] - len(manifest["shards"])) <= 1
        assert predicted["seconds"] >= 0
        assert predicted["peak_disk_bytes"] > 2 * predicted["tokens"]
