"""The patterns and special tokens of well-known rank files, by the SHA-256 of the file."""

from lmshard.encode import patterns
from lmshard.encode.convert.byte_level import GPT2_PATTERN, RankSettings

_END = "<|endoftext|>"


def _numbered(first_id: int, names: list[str]) -> dict[str, int]:
    return {f"<|{name}|>": number for number, name in enumerate(names, first_id)}


def _reserved(purpose: str, start: int, stop: int) -> list[str]:
    return [f"{purpose}reserved_special_token_{number}" for number in range(start, stop)]


def _llama(pattern: str, first_id: int, names: list[str]) -> RankSettings:
    special_tokens = _numbered(first_id, ["begin_of_text", "end_of_text", *names])
    return RankSettings(pattern, special_tokens, bos_token="<|begin_of_text|>", eos_token="<|end_of_text|>")


_LLAMA3_NAMES = [
    *_reserved("", 0, 2),
    *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id"),
    *("python_tag", "image"),
    *_reserved("", 2, 246),
]
_LLAMA4_NAMES = [
    *("fim_prefix", "fim_middle", "fim_suffix", "header_start", "header_end", "eom", "eot", "step"),
    *_reserved("text_post_train_", 0, 6),
    *("python_start", "python_end", "finetune_right_pad"),
    *_reserved("text_post_train_", 8, 69),
    *("image_start", "image_end"),
    *_reserved("vision_", 0, 2),
    *("tile_x_separator", "tile_y_separator"),
    *_reserved("vision_", 2, 6),
    "image",
    *_reserved("vision_", 6, 7),
    "patch",
    *_reserved("vision_", 7, 1048),
    *_reserved("reasoning_", 0, 8),
    *("reasoning_thinking_start", "reasoning_thinking_end"),
    *_reserved("", 0, 904),
]
_QWEN_NAMES = ["endoftext", "im_start", "im_end", *(f"extra_{number}" for number in range(205))]
_CL100K_NAMES = ["endoftext", "fim_prefix", "fim_middle", "fim_suffix"]

_LLAMA3 = _llama(patterns.LLAMA3, 128_000, _LLAMA3_NAMES)
_LLAMA4 = _llama(patterns.O200K, 200_000, _LLAMA4_NAMES)
_QWEN = RankSettings(patterns.QWEN, _numbered(151_643, _QWEN_NAMES), eos_token=_END, nfc=True)
_R50K_AND_P50K = RankSettings(GPT2_PATTERN, {_END: 50_256}, eos_token=_END)
# tiktoken's own pattern differs only in keeping a text's last newline with the spaces after it, which no token joins.
_CL100K = RankSettings(
    patterns.LLAMA3, _numbered(100_257, _CL100K_NAMES) | {"<|endofprompt|>": 100_276}, eos_token=_END
)
_O200K = RankSettings(patterns.O200K, {_END: 199_999, "<|endofprompt|>": 200_018}, eos_token=_END)

KNOWN_RANK_FILES = {
    "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55": _LLAMA3,
    "d0bdbaf59b0762c8c807617e2d8ea51420eb1b1de266df2495be755c8e0ed6ed": _LLAMA4,
    "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186": _QWEN,
    "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930": _R50K_AND_P50K,
    "94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069": _R50K_AND_P50K,
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7": _CL100K,
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d": _O200K,
}
