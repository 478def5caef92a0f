"""Prompts and completions to documents, for a tokenizer that has no chat template.

The two are joined as they are and followed by EOS. The completion and the EOS are trained.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lmshard.encode.chat.conversation import Note
from lmshard.encode.chat.flags import label_notes
from lmshard.encode.chat.formats import TrackedRecord, completion_of, refuse_preference_pair, with_missing_context
from lmshard.encode.chat.media import refuse_media_fields
from lmshard.encode.chat.tokens import Aligner
from lmshard.encode.documents import (
    ANSWERS,
    MESSAGE_LISTS,
    Encoded,
    EncoderSettings,
    api_fields_of,
    frame,
    parse_records,
    row_array,
    too_long_events,
)
from lmshard.encode.text import Markers
from lmshard.format.events import BadRecord, Event
from lmshard.format.layout import Array
from lmshard.tokenizer.engine import AuditedEngine, Engine

_GET_TEMPLATE = "Use an instruct model's --tokenizer, or pass --chat-template FILE"
_NEEDS_TEMPLATE = (
    f"this is a conversation, and the tokenizer has no chat template. {_GET_TEMPLATE}. To join two fields as they are, "
    "pass --prompt-field and --completion-field; to read one as plain text, --text-field"
)


class _Pair(NamedTuple):
    prompt: str
    completion: str
    notes: list[Note]


class CompletionEncoder:
    warnings: Sequence[str] = ()

    def __init__(self, tokenizer_json: str, settings: EncoderSettings, fast: bool) -> None:
        assert settings.chat
        self.engine = Engine(tokenizer_json, settings.parse_special, fast)
        self._settings = settings
        self._named = settings.chat.fields
        self._trains_all = settings.chat.train_on == "all"
        self._aligner = Aligner(self.engine)
        special = self.engine.special_tokens
        self._end_markers = Markers(special, settings, set(special.values() if settings.parse_special else ()))

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded:
        rows, pairs, events = parse_records(rows, values, self._parse)
        # As one text, since that is how the model meets them.
        texts = [pair.prompt + pair.completion for pair in pairs]
        flat, hashes = engine.encode(texts, self._settings.seed)
        events += too_long_events(rows, flat)

        kept, documents, masks = [], [], []
        for index, (pair, ids) in enumerate(zip(pairs, np.split(flat.ids, np.cumsum(flat.lengths)[:-1]))):
            if index in flat.too_long:
                continue
            try:
                masks.append(self._mask(pair, ids))
            except BadRecord as error:
                events.append(Event(rows[index], error.reason, error.detail))
                continue
            if len(ids) and ids[0] == self._settings.bos_id:  # which is about to be added
                ids, masks[-1] = ids[1:], masks[-1][1:]
            kept.append(index)
            documents.append(ids)
            events += [Event(rows[index], reason, detail) for reason, detail in pair.notes]
        kept_rows = [rows[index] for index in kept]
        events += self._end_markers.events(kept_rows, [flat.utf8[index] for index in kept])
        settings = self._settings
        all_ids = np.concatenate([flat.ids[:0], *documents])
        lengths = np.array(list(map(len, documents)), np.int64)
        tokens, lengths = frame(all_ids, lengths, settings.dtype, settings.bos_id, settings.eos_id)
        columns = {"first_trained": np.array([mask[1:].argmax() + 1 for mask in masks], np.int64)}
        mask = np.concatenate([np.zeros(0, bool), *masks])
        return Encoded(row_array(kept_rows), tokens, lengths, hashes[kept], mask, columns, events)

    def _parse(self, fields: dict[str, Any]) -> _Pair:
        record = TrackedRecord(fields)
        named = self._named
        refuse_media_fields(fields, "the record", named)
        refuse_preference_pair(record, named)
        prompt = record.take("prompt", named=named.prompt_field)
        if prompt is None:
            is_conversation = record.peek(*MESSAGE_LISTS, "instruction") is not None or api_fields_of(fields)
            if (is_conversation and not named.prompt_field) or named.messages_field:
                raise BadRecord("no_template", _NEEDS_TEMPLATE)
            raise BadRecord("missing_field", "")
        completion = completion_of(record, named, *ANSWERS)
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise BadRecord("no_template", _NEEDS_TEMPLATE)
        if name := next(filter(record.peek, ("system", "tools")), None):
            raise BadRecord("no_template", f"only a chat template can place the record's {name!r}. {_GET_TEMPLATE}")
        notes = label_notes(record.fields, is_prompt_and_completion=True)
        if not completion.strip() and not (self._trains_all and prompt.strip()):
            raise BadRecord("empty_completion", "")
        prompt = with_missing_context(record, prompt, named)
        return _Pair(prompt, completion, notes + record.unused([prompt, completion]))

    def _mask(self, pair: _Pair, ids: Array) -> Array:
        """Of the document with its BOS and EOS. A token that straddles the two fields is trained."""
        before = 0 if self._settings.bos_id is None else 1
        after = 0 if self._settings.eos_id is None else 1
        mask = np.ones(before + len(ids) + after, bool)
        if not self._trains_all:
            text = pair.prompt + pair.completion
            ((first, _),) = self._aligner.align(text, ids, [(len(pair.prompt), len(text))])
            mask[: before + first] = False
        if not mask[1:].any():
            raise BadRecord("empty_completion", "")
        return mask
