"""This module loads a model's tokenizer so that it gives the same results as transformers."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from rankherd._data.text_files import read_lines
from rankherd._hosts.channel import InputError

_CHARACTERS_AT_FIRST = 1 << 16
# This margin allows for a word that is cut in two, which may have more tokens than the whole word.
_TOKENS_AT_A_CUT = 256
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# If the vocabulary lacks some of these special tokens, transformers adds them in this order.
_USUAL_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# A byte-level vocabulary writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_LEVEL = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(256 + index): bytes([byte])
    for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def _read_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty dict if the file does not exist."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: this is not a JSON object")
    return value


def _text_of(token: str | dict[str, Any]) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _added_token(token: str | dict[str, Any], **defaults: bool) -> Any:
    given = token if isinstance(token, dict) else {}
    flags = {flag: given[flag] for flag in _TOKEN_FLAGS if flag in given}
    return tokenizers.AddedToken(_text_of(token), **(defaults | flags))


def _bytes_of(name: str) -> bytes:
    """Returns the bytes of a token that holds only a part of a character, from the token's name."""
    if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
        return bytes.fromhex(fallback[1])
    return b"".join(_BYTE_LEVEL.get(letter) or letter.encode() for letter in name)


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "tokenizer.json"
        if not path.exists():
            raise InputError(
                f"{folder} has no tokenizer.json; transformers writes one with "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:
            raise InputError(f"{path}: {error}") from error
        # Any truncation or padding in tokenizer.json is turned off, because the job limits lengths.
        self._backend.no_truncation()
        self._backend.no_padding()

        self._settings = _read_object(folder / "tokenizer_config.json")
        # As in transformers, special_tokens_map.json and added_tokens.json are read only if
        # tokenizer_config.json has no added_tokens_decoder.
        self._has_older_files = "added_tokens_decoder" not in self._settings
        if self._has_older_files:
            self._settings.update(_read_object(folder / "special_tokens_map.json"))
        try:
            self._apply_settings()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{folder / 'tokenizer_config.json'}: an entry for a token is malformed: {error!r}"
            ) from error

    def _apply_settings(self) -> None:
        settings = self._settings
        self._backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        named = {
            key: settings[key]
            for key in (*_USUAL_TOKENS, *settings)
            if key.endswith("_token") and isinstance(settings.get(key), str | dict)
        } | (extra if isinstance(extra, dict) else {})
        special = [*named.values(), *(extra if isinstance(extra, list) else [])]
        self.special_tokens = {name: _text_of(token) for name, token in named.items()}
        """The special tokens that have a name, such as `bos_token`."""

        listed = settings.get("added_tokens_decoder", {})
        added = [_added_token(listed[number]) for number in sorted(listed, key=int)]
        if self._has_older_files:
            numbers = _read_object(self._folder / "added_tokens.json")
            texts = set(map(_text_of, special))
            added += [
                _added_token(text, special=text in texts, normalized=text not in texts)
                for text in sorted(numbers, key=numbers.__getitem__)
            ]
        added += [_added_token(token, special=True, normalized=False) for token in special]
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        for token in added:
            if token.content not in known:
                known.add(token.content)
                self._backend.add_tokens([token])

    def chat_templates(self) -> dict[str, str]:
        """Returns the source of each of the model's templates. The usual one is named `default`."""
        files = {p.stem: p for p in self._folder.glob("additional_chat_templates/*.jinja")}
        if (usual := self._folder / "chat_template.jinja").exists():
            files["default"] = usual
        if files:
            return {name: "".join(read_lines(path)) for name, path in files.items()}
        of_processor = _read_object(self._folder / "chat_template.json").get("chat_template")
        own = self._settings.get("chat_template")
        # If the model has a processor, the processor's template is preferred, because the
        # tokenizer's template may handle only text.
        has_processor = (self._folder / "preprocessor_config.json").exists()
        source = (of_processor or own) if has_processor else (own or of_processor)
        if isinstance(source, list):
            return {entry["name"]: entry["template"] for entry in source}
        return source if isinstance(source, dict) else {"default": source} if source else {}

    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def text_of(self, token: int) -> str:
        text: str | None = self._backend.id_to_token(token)
        if text is None:
            raise InputError(
                f"{self._folder}: config.json names token {token}, and the tokenizer lacks it"
            )
        return text

    def encode(self, text: str, templated: bool) -> list[int]:
        """Tokenizes `text`, and adds special tokens unless a chat template produced it.

        A template writes its own special tokens, so adding them again would double the BOS token.
        """
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=not templated)
        return list(encoding.ids)

    def encode_unless_huge(self, text: str, templated: bool, limit: int) -> list[int] | None:
        """Tokenizes `text`, or returns None if a prefix of it has far more than `limit` tokens.

        Tokenizing takes over a hundred bytes of memory for each character, so a text of several
        megabytes must not be tokenized whole.
        """
        size = _CHARACTERS_AT_FIRST + 8 * limit
        while size < len(text):
            if len(self.encode(text[:size], templated)) > 2 * limit + _TOKENS_AT_A_CUT:
                return None
            size *= 2
        return self.encode(text, templated)

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return list(self._backend.decode_batch(sequences, skip_special_tokens=True))

    def special_ids(self) -> set[int]:
        added = self._backend.get_added_tokens_decoder()
        return {number for number, token in added.items() if token.special}

    def has_setting(self, name: str) -> bool:
        return bool(self._settings.get(name))

    def token_texts(self, tokens: Sequence[int] | None = None) -> list[bytes]:
        """Returns the UTF-8 bytes that each token adds to a text, including special tokens.

        By default it does so for the whole vocabulary.
        """
        if tokens is None:
            tokens = range(max(self._backend.get_vocab().values()) + 1)
        # A decoder may drop the space at the start of a text, so each token follows another one.
        before = self.encode("a", templated=True)[-1:]
        skipped = len(self._backend.decode(before, skip_special_tokens=False))
        pairs = [[*before, token] for token in tokens]
        texts = self._backend.decode_batch(pairs, skip_special_tokens=False)
        return [
            _bytes_of(self._backend.id_to_token(token))
            if "\N{REPLACEMENT CHARACTER}" in text
            else text[skipped:].encode()
            for token, text in zip(tokens, texts, strict=True)
        ]

    def stop_tokens(self) -> list[int]:
        """Returns the tokenizer's EOS token, and then any others that the model's configs name."""
        found = [self._backend.token_to_id(self.special_tokens.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            config = _read_object(self._folder / name)
            for section in (config, config.get("text_config")):
                ids = section.get("eos_token_id") if isinstance(section, dict) else None
                found += ids if isinstance(ids, list) else [ids]
        return list(dict.fromkeys(token for token in found if isinstance(token, int)))
