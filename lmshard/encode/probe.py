"""Texts on which tokenizer engines are known, or likely, to disagree."""

_TRICKY = [
    "The quick brown fox doesn't jump; she'LL say it's 'S'MORE', won't she?",
    "1 12 123 1234 12345678901 3.14159 1,000,000 0x1F 2024-01-31 a1b22c333  42   007 ²³½ ٣٤٥ Ⅻ",
    " leading space",
    "trailing spaces   ",
    "\n\nleading newlines\n",
    "tabs\tand\t\tmore \t mixed  \n  \n\n\n indent\r\nCRLF\rCR \x0b\x0c end",
    "def f(x):\n    if x:\n        return {'a': [1, 2]}  # note\n\n\n" + " " * 70 + "pass\n",
    'https://example.com/a_b?c=d&e=%20#f user@example.com C:\\dir\\file.txt <a href="x">&amp;</a>',
    "=" * 200 + "-" * 33 + "a" * 150 + "ab" * 60 + "!" * 20,
    "Ünïcödé café cafe\u0301 A\u030a \u212b ﬁ ｆｕｌｌ İstanbul ß ǅ ſ'ſ",
    "日本語のテキスト、中文文本。한국어 \u1112\u1161\u11ab ไทย हिन्दी العربية עברית Ελληνικά Русский",
    "😀 👩\u200d👩\u200d👧 🇯🇵 ❤\ufe0f 𝔘𝔫𝔦 \U0010ffff \ue000 \ufffd \ufeff",
    "a\u00a0b\u2003c\u3000d\u2028e\u2029f\u0085g\u200bh\u00adi \u1680 \x1c\x1d\x1e\x1f j",
    ".\u180e",
    "a\x04b \x00 \x7f \x1b[0m",
    "▁ ▁word Ġ Ċ <0x41> ##ing",
    "a",
]
# Letters, marks and digits of recent Unicode versions, which an engine with other tables classes wrongly.
_RECENT = "\u088f\ua7ce\u1df6\u1c89\ua7cb\u0870\U00010d40\U00011bc0\U00016ea0\U0001e4f0\U0002ebf0\U000323b0"
_SPREAD = [*range(0xA1, 0x3000, 97), *range(0x3000, 0xD800, 1999), *range(0xF900, 0x20000, 1499)]


def probe_texts(added_tokens: list[str]) -> list[str]:
    # An apostrophe joins a symbol before it but not a letter, which shows a character's class in the ids.
    classes = [f"{c}'s a{c}b 1{c}23 .{c}. {c}\n" for c in [*_RECENT, *map(chr, _SPREAD)]]
    spelled = [
        text
        for token in dict.fromkeys([*added_tokens[:8], *added_tokens[-8:]])
        for text in (token, f"a{token}b {token} c\n{token}{token}\n  {token[:-1]}")
    ]
    return [*_TRICKY, *("".join(classes[at : at + 16]) for at in range(0, len(classes), 16)), *spelled]
