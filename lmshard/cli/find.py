"""`lmshard find`, and its report of the hits."""

from collections.abc import Iterator

from lmshard.cli.flags import command
from lmshard.cli.reports import run_job
from lmshard.display import by_reason, duration, table
from lmshard.errors import counted, safe
from lmshard.jobs.perform import Result
from lmshard.options.commands import FindOptions

_TEXTS_SHOWN = 20
_COMMON = 10  # documents; text that so many hold may be a stock phrase, and no leak
_VERBATIM = "Only verbatim text is found: not a paraphrase, a translation, or other case or spacing."


@command(FindOptions, "Find the documents that hold a text, overlap a test set, or meet a condition.")
def find(options: FindOptions) -> None:
    """Find the documents that hold a text, that share --ngram tokens in a row with a record of a test set, or whose
    fields meet a condition. Both splits of each dataset are searched. Only verbatim text is found: not a paraphrase, a
    translation, or other case or spacing.

    -o lists all hits for Loader(exclude=), pack --exclude and export --exclude, and FILE.report.json says which test
    records were found. With -o, the same command resumes.

    \b
    Examples:
      lmshard find out --text "some words"
      lmshard find out --text spam.example --text junk.example -o hits.jsonl
      lmshard find out --overlap test.jsonl --ngram 13 -o hits.jsonl
      lmshard find web code --overlap cais/mmlu --subset all -o hits.jsonl
      lmshard find out --where "url.startswith('https://spam.example/')" -o hits.jsonl
    """
    run_job(options, search_report, even_if_quiet=not options.out)


def is_search_result(result: Result) -> bool:
    """As against that of a job which writes a dataset."""
    return "report" in result


def search_report(result: Result) -> list[str]:
    if result["state"] == "submitted":
        jobs = " and ".join(result["slurm_jobs"])
        return [safe(f"Submitted Slurm jobs {jobs}, which do the rest. Follow with: lmshard status {result['path']}")]
    found = result.get("datasets", [result])
    names = ", ".join(each["dataset"] for each in found)
    if result["state"] == "finished":
        heading = f"Searched {names} in {duration(result['seconds'])}."
    else:
        heading = f"{result['path']} is done: it holds the hits of a search of {names}."
    files = [("list", result["path"]), ("report", result["report"])] if result["path"] else []
    lines = table(heading, [*_rows(result), *files])
    for each in found:
        if each is not result:
            lines += ["", *table(f"In {each['dataset']}:", _rows(each))]
        lines += _first_hits(each, result["path"])
    if "texts" in found[0] or "overlap" in found[0]:
        lines += [_VERBATIM] if found[-1]["hits"] > len(found[-1]["first_hits"]) else ["", _VERBATIM]
    return [safe(line) for line in lines]


def _first_hits(found: Result, path: str | None) -> Iterator[str]:
    for hit in found["first_hits"]:
        match = f"⟦{hit['match']}⟧" if hit["match"] else ""
        yield from ("", f"{hit['source']}, row {hit['row']} ({hit['split']}){_records_of(hit)}")
        yield "  " + _on_one_line(f"{hit['before']}{match}{hit['after']}")
    if more := found["hits"] - len(found["first_hits"]):
        where = f"in {path}" if path else "which -o FILE would list"
        yield from ("", f"And {more:,} more, {where}.")


def _rows(result: Result) -> Iterator[tuple[str, str]]:
    """Of one dataset, or of the totals of several."""
    noun = "conversation" if result.get("per_turn") else "document"
    yield "searched", f"{counted(result['documents'], noun)}, {counted(result['tokens'], 'token')}"
    if "where" in result:
        yield "where", result["where"]
    splits = ", ".join(f"{count:,} in {split}" for split, count in result["hits_by_split"].items())
    yield "hits", f"{counted(result['hits'], noun)} ({result['hits'] / result['documents']:.2%}): {splits}"
    texts = result.get("texts", [])
    for number, text in enumerate(texts[:_TEXTS_SHOWN], 1):
        yield f"text {number}", f"{text['text']!r:.80} is in {text['hits']:,}"
    if len(texts) > _TEXTS_SHOWN:
        yield "", f"and {len(texts) - _TEXTS_SHOWN:,} more, which --json lists"
    if "overlap" in result:
        yield from _test_set_rows(result["overlap"])


def _test_set_rows(overlap: Result) -> Iterator[tuple[str, str]]:
    kinds = " and ".join(sorted({item["kind"] for item in overlap["inputs"]}))
    files = counted(len(overlap["inputs"]), "file")
    yield "test set", f"{files}, read as {kinds}; {counted(overlap['tokens'], 'token')}, in runs of {overlap['ngram']}"
    counts = (
        f"{overlap['records']:,} = {overlap['found']:,} found + {overlap['not_found']:,} not found + "
        f"{overlap['too_short']:,} too short + {overlap['unreadable']:,} unreadable"
    )
    if reasons := overlap["unreadable_reasons"]:
        counts += f" ({by_reason(reasons)})"
    yield "records", counts
    if overlap["short_records"]:
        yield "short", f"{counted(overlap['short_records'], 'record')} had no such run, and had to match whole"
    if overlap["short_texts"]:
        yield "left out", f"{counted(overlap['short_texts'], 'shorter text')} of longer records, such as choices"
    commonest = overlap["commonest"]
    if commonest and commonest["hits"] >= _COMMON:
        yield "commonest", f"{commonest['text']!r:.80} is in {commonest['hits']:,}. If that is no leak, raise --ngram."


def _records_of(hit: Result) -> str:
    if "records" not in hit:
        return ""
    others = len(hit["records"]) - 1 + hit.get("more_records", 0)
    return f": test record {hit['records'][0]}" + (f" and {counted(others, 'other')}" if others else "")


def _on_one_line(text: str) -> str:
    return text.replace("\n", "\\n").replace("\t", "\\t")
